"""Lists of `--last`, `--profile` and `--coefficients`. Each combination is a job with settings of its own."""

import math
from itertools import product
from typing import Any, NamedTuple

from emacli.base import limits
from emacli.base.errors import UsageError
from emacli.base.spelling import option
from emacli.settings.options import as_text, coefficient_lists, numbers, whole_numbers
from emacli.settings.parse import Settings, parse_settings
from emacli.settings.records import Given


class Variant(NamedTuple):
    settings: Settings
    swept: dict[str, str]  # its value of each option that has several

    def labels(self) -> list[str]:
        """What stands for `{}` in each of its outputs."""
        method = self.settings.method
        if not self.swept:
            return [setting.label or method.name for setting in method.settings]
        values = [setting.label if len(method.settings) > 1 else "" for setting in method.settings]
        is_alone = len(self.swept) == 1 and not any(values)
        own = [f"last{text}" if name == "last" and not is_alone else text for name, text in self.swept.items()]
        return ["-".join(filter(None, [value, *own])) for value in values]


def variants(given: Given) -> list[Variant]:
    axes: dict[str, list[Any]] = {}
    if "profile" in given:
        axes["profile"] = [name.strip() for name in as_text(given["profile"]).split(",")]
    if "coefficients" in given:
        axes["coefficients"] = coefficient_lists(given["coefficients"])
    if "last" in given:
        axes["last"] = whole_numbers("last", given["last"], 1)
    if (count := math.prod(map(len, axes.values()))) > limits.OUTPUTS:
        raise UsageError(f"{' and '.join(map(option, axes))}: {count:,} settings, over the limit of {limits.OUTPUTS}")
    choices = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    return [
        Variant(
            parse_settings({**given, **choice}),
            {name: _text(name, value) for name, value in choice.items() if len(axes[name]) > 1},
        )
        for choice in choices
    ]


def _text(name: str, value: Any) -> str:
    return ",".join(f"{number:.15g}" for number in numbers(name, value)) if name == "coefficients" else str(value)
