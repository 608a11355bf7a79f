"""One input as an adapter: its modules, their ranks and scales, and how it differs from another."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

from emacli.base.answers import Change
from emacli.base.errors import EmacliError
from emacli.base.spelling import option
from emacli.manifest import Snapshot
from emacli.plan.lora.names import Module, find_modules
from emacli.tensors.records import Weight, number

PEFT_PREFIX = "base_model.model."
SCALING = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "alpha")  # the last is LoHa's and LoKr's
Config = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Adapter:
    input: Snapshot
    modules: dict[str, Module]

    def __str__(self) -> str:
        return str(self.input)

    @property
    def configs(self) -> dict[str, Config]:
        """By the prefix of the names that each describes."""
        return self.input.adapter.get("configs", {})

    def tensor(self, name: str) -> Weight:
        table = self.input.table
        return table.tensor(table.layout.rows[name])

    def part(self, key: str, role: str) -> Weight:
        return self.tensor(self.modules[key].parts[role])

    def rank(self, key: str) -> int:
        layout = self.input.table.layout
        return layout.shapes[layout.rows[self.modules[key].parts["down"]]][0]

    @cached_property
    def alphas(self) -> dict[str, float | None]:
        """Those stored as tensors."""
        return {key: number(self.tensor(module.alpha)) for key, module in self.modules.items() if module.alpha}

    def scale(self, key: str) -> float | None:
        """What its loader multiplies `B @ A` by, if that is recorded."""
        rank, module = self.rank(key), self.modules[key]
        if module.alpha:
            if (alpha := self.alphas[key]) is None:
                raise EmacliError(f"{self}: '{module.alpha}' is not one finite number. Leave that adapter out")
            return (alpha or rank) / rank  # to kohya, 0 means unscaled
        prefix = next((prefix for prefix in self.configs if module.path.startswith(prefix)), None)
        if prefix is None:
            return None
        config, path = self.configs[prefix], path_in_model(module, prefix)
        stated, alpha = (self._setting(config, *names, path) for names in (("r", "rank"), ("lora_alpha", "alpha")))
        if stated not in (None, rank):
            raise EmacliError(
                f"{self}: its config gives '{path}' rank {stated:g}, but the factors have rank {rank}, so their "
                "scale is unknown. Put the config that it was trained with beside it"
            )
        return None if alpha is None else alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)

    def _setting(self, config: Config, default: str, kind: str, path: str) -> float | None:
        """As in PEFT, the first pattern that matches the end of the path wins."""
        try:
            patterns = config.get(f"{kind}_pattern", {}).items()
            matches = (value for pattern, value in patterns if re.match(rf"(.*\.)?({pattern})$", path))
            return number(next(matches, config.get(default)))
        except (re.error, AttributeError) as error:
            raise EmacliError(f"{self}: its config's {kind}_pattern is not valid ({error}). Correct it") from None


def path_in_model(module: Module, prefix: str) -> str:
    return module.path.removeprefix(prefix).removeprefix(PEFT_PREFIX)


def adapters_of(inputs: Sequence[Snapshot]) -> list[Adapter]:
    modules = {layout: find_modules(layout.names) for layout in {input.table.layout for input in inputs}}
    return [Adapter(input, modules[input.table.layout]) for input in inputs]


def differing_setting(input: Snapshot, newest: Snapshot) -> str | None:
    """How two configs disagree on ranks or scales, if they do."""
    for prefix, config in input.adapter.get("configs", {}).items():
        wanted = newest.adapter.get("configs", {}).get(prefix, {})
        for name in SCALING:
            if name in config and name in wanted and config[name] != wanted[name]:
                return f"{input} has {prefix}{name} = {config[name]}, but {newest} has {wanted[name]}"
    return None


def differing_form(adapter: Adapter, newest: Adapter) -> str | None:
    """Why two adapters' factors cannot be added one by one, if they cannot."""
    if adapter.input.table.layout is not newest.input.table.layout:
        if alone := sorted(adapter.modules.keys() ^ newest.modules.keys()):
            return f"only one of {adapter} and {newest} adapts '{alone[0]}'"
        for key, module in newest.modules.items():
            own = adapter.modules[key]
            if own.parts != module.parts or own.alpha != module.alpha:
                return f"{adapter} and {newest} hold different tensors for '{key}'"
            if any(adapter.part(key, role).shape != newest.part(key, role).shape for role in module.parts):
                return f"{adapter} and {newest} differ in the rank of '{key}'"
    if adapter.alphas != newest.alphas:
        return f"{adapter} and {newest} differ in alpha"
    return differing_setting(adapter.input, newest.input)


def check_same_base(inputs: Sequence[Snapshot]) -> None:
    distinct = {str(input.adapter.get("base")): input for input in inputs}
    for a, b in combinations(distinct.values(), 2):
        ours, theirs = a.adapter.get("base", {}), b.adapter.get("base", {})
        key = next((key for key in ours if key in theirs), None)  # the surest comes first
        if key and not _is_same_place(ours[key], theirs[key]):
            first, second = (" ".join(base.values()) for base in (ours, theirs))
            raise EmacliError(
                f"{a} adapts {first}, but {b} adapts {second}, and an update fits only its own base model. If these "
                f"are the same weights, add {option('no_check', True)}",
                Change("they adapt the same weights", {"no_check": True}),
            )


def _is_same_place(a: str, b: str) -> bool:
    """`org/base` and a download of it in `models/org/base` count as one."""
    ours, theirs = ([part for part in re.split(r"[/\\]", name) if part not in ("", ".")][::-1] for name in (a, b))
    return all(own == other for own, other in zip(ours, theirs, strict=False))
