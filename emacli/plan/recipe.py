"""How an output was made, as recorded in it. There is no absolute path and no time of day."""

import os
import re
from typing import Any

from emacli.options import AverageOptions, as_text
from emacli.plan.coefficients import Weighing
from emacli.plan.method import MODIFIERS, Method
from emacli.series.clock import Clock
from emacli.storage.locate import is_url
from emacli.text import shared_folders
from emacli.version import __version__

RECIPE_FORMAT = 1
RECORDED_OPTIONS = (
    *MODIFIERS,
    *("per", "start_step", "steps_per_epoch", "source", "module", "frozen", "copy", "buffers", "missing", "dtype"),
    *("keys", "ema_suffix", "ema_module", "keep_prefix", "bundle"),
)


def recorded_options(options: AverageOptions) -> dict[str, Any]:
    given: dict[str, Any] = dict(options)
    return {name: given[name] is True or as_text(given[name]) for name in RECORDED_OPTIONS if name in given}


def recipes(method: Method, weighing: Weighing, clock: Clock, options: AverageOptions) -> list[dict[str, Any]]:
    """One per output. Inputs are named from the folder that they share."""
    paths = [str(input.save) for input in weighing.inputs]
    parts = [re.split(r"[/\\]", path if is_url(path) else os.path.abspath(path)) for path in paths]
    shared = shared_folders(parts)
    return [
        {
            "format": RECIPE_FORMAT,
            "emacli": __version__,
            "method": method.name,
            "value": setting.value,
            "options": recorded_options(options),
            "clock": clock.unit,
            "inputs": [
                {"name": "/".join(own[shared:][-3:]), "set": input.name, "step": input.step, "coefficient": coefficient}
                for own, input, coefficient in zip(parts, weighing.inputs, row, strict=True)
            ],
        }
        for setting, row in zip(method.settings, weighing.coefficients.tolist(), strict=True)
    ]
