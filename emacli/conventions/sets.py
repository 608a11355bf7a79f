"""A weight set: the tensors that one model loads."""

import re
from dataclasses import dataclass, field
from typing import Any

from emacli.conventions.groups import Group, group_at, is_unreadable
from emacli.conventions.names import (
    unwrapped,
)
from emacli.errors import EmacliError
from emacli.records import Checkpoint, Unreadable, Weight, entries, number

NOT_STARTED = "the EMA has not started: the trainer had made no update when it saved"
STEP_COUNTERS = ("optimization_step", "num_updates", "updates", "current_step", "step")


@dataclass(eq=False)
class WeightSet:
    name: str  # `raw`, `ema`, `ema2`, or else its location
    location: str
    tensors: dict[str, Weight]  # everything that the model loads, by the model's names
    group: Group  # the state dict that those names come from
    wrapped: dict[str, str] = field(default_factory=dict)  # those names with their wrapper prefixes
    stored: dict[str, str] | None = None  # of an average: the tensors that it holds itself, and their stored names
    twins: set[str] = field(default_factory=set)
    shadows: str | None = None  # of an average: the location of its raw weights
    swapped: bool = False
    facts: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # why it cannot be used

    @property
    def is_average(self) -> bool:
        return self.stored is not None

    @property
    def index(self) -> int:
        """0 for `ema`, 1 for `ema2`, and so on."""
        return int(self.name[3:]) - 1 if re.fullmatch(r"ema[1-9]\d*", self.name) else 0

    def fact(self, *names: str) -> float | None:
        return next((value for name in names if (value := number(self.facts.get(name))) is not None), None)


def plain_set(where: str, group: Group) -> WeightSet:
    """A group's tensors as they are, less wrapper prefixes."""
    weights = WeightSet(group.location, group.location, group.tensors, group)
    names = unwrapped(group.tensors)
    if names != list(group.tensors):
        weights.tensors = dict(zip(names, group.tensors.values(), strict=True))
        weights.wrapped = dict(zip(names, group.tensors, strict=True))
        if len(weights.tensors) < len(names):
            raise EmacliError(f"{where}: two tensors have the same name once wrapper prefixes are dropped")
    for name, value in group.others.items():
        if is_unreadable(value):
            kind = value.kind if isinstance(value, Unreadable) else "quantized or per-rank tensor"
            weights.problem = f"'{name}' is not one dense array ({kind}). Save the model's full, dense state dict"
    return weights


def set_at(checkpoint: Checkpoint, path: str) -> WeightSet | None:
    """The tensors at a dotted path, as they are stored. The path may end inside the tensors' own names."""
    where, node, keys, rest = checkpoint.place.path, checkpoint.tree, [], path
    while rest:
        children = dict(enumerate(node)) if type(node) in (list, tuple) else entries(node)
        found = [key for key in children if f"{rest}.".startswith(f"{key}.") and key != ""]
        if not found or "_modules" in children:
            break
        keys.append(key := max(found, key=lambda key: len(str(key))))
        node, rest = children[key], rest[len(str(key)) + 1 :]
    group = group_at(where, node, tuple(keys), deep=True)
    if rest:
        below = {n[len(rest) + 1 :]: t for n, t in group.tensors.items() if n.startswith(rest + ".")}
        group = Group((*keys, rest), below)
    return plain_set(where, group) if group.tensors and not group.nameless else None
