"""Gives every checkpoint of a series its step, all on one kind of clock."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

from emacli.conventions import filenames
from emacli.records import lookup
from emacli.series.saves import Save

T = TypeVar("T", int, float)
Steps = list[int | None]
Epochs = list[float | None]
_DATE = re.compile(r"20\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d{4}|\d{6})?")


@dataclass(frozen=True)
class Clock:
    origin: str  # given, recorded, name, epoch or position
    unit: str  # steps, images, epochs, numbers or checkpoints
    shift: int = 0  # 1 for a series that counts from 0

    @property
    def counts_steps(self) -> bool:
        return self.unit in ("steps", "images")

    def __str__(self) -> str:
        words = {
            "given": "steps given by --steps",
            "recorded": f"{self.unit} recorded in the checkpoints",
            "name": f"{self.unit} in the file names",
            "epoch": "epochs" + (", times --steps-per-epoch" if self.counts_steps else ""),
            "position": "position in the series",
        }
        return words[self.origin] + (", shifted by 1 as they start at 0" if self.shift else "")


POSITION = Clock("position", "checkpoints")


def set_steps(saves: list[Save], steps_per_epoch: int | None) -> Clock:
    """Use the best of the clocks that cover the most checkpoints. The others get no step."""
    clock, steps = min(_readings(saves, steps_per_epoch), key=lambda reading: reading[1].count(None))
    for save, step in zip(saves, steps, strict=True):
        save.step = step
    return clock


def _readings(saves: list[Save], steps_per_epoch: int | None) -> list[tuple[Clock, Steps]]:
    """What each clock says, best first."""
    names = _distinct_names(saves)
    recorded: Steps = [_recorded(save) for save in saves]
    labelled: Steps = [filenames.labelled_step(name) for name in names]
    bare = _varying(_counters(names))
    named_epochs: Epochs = [filenames.labelled_epoch(name) for name in names]
    epochs = _either([save.epoch for save in saves], named_epochs)
    nothing: Steps = [None] * len(saves)
    if len(set(labelled)) == 1 and len(set(bare)) > 1:
        labelled = nothing  # the same label in every name is a setting
    # A bare number is an epoch if it tracks the recorded epoch, or if the user says how long an epoch is.
    if _tracks(bare, epochs) or (steps_per_epoch and set(epochs) == {None}):
        epochs, bare = _either(epochs, [None if n is None else float(n) for n in bare]), nothing

    # A count that does not grow with the epoch, or a second number beside a varying epoch, counts within the epoch.
    within = nothing
    if len(set(named_epochs)) > 1 or _restarts(bare, epochs):
        within, bare = bare, nothing
    if _restarts(labelled, epochs):
        within, labelled = labelled, nothing
    if _restarts(recorded, epochs):
        within, recorded = recorded, nothing

    named = _either(labelled, bare)
    numbers = sorted({step for step in named if step is not None})
    counts_saves = set(labelled) == {None} and any(b - a == 1 for a, b in pairwise(numbers))
    agree = all(abs(a - b) <= 1 for a, b in _pairs(recorded, named))
    by_name = (Clock("name", "numbers" if counts_saves else "steps"), _either(recorded, named) if agree else named)
    if set(labelled) == {None} and numbers and all(_DATE.fullmatch(str(number)) for number in numbers):
        by_name = (POSITION, _ranks(named))
    clocks = [(Clock("recorded", saves[0].hints.unit), recorded), by_name, _by_epoch(epochs, within, steps_per_epoch)]
    # A folder or pattern has no order of its own to fall back on.
    return clocks if all(save.found.named for save in saves) else [*clocks, (POSITION, name_order(saves))]


def _by_epoch(epochs: Epochs, within: Steps, steps_per_epoch: int | None) -> tuple[Clock, Steps]:
    pairs = set(_pairs(epochs, within))
    if len({epoch for epoch, _ in pairs}) == len(pairs):  # one save per epoch
        within = [None] * len(epochs)
    if steps_per_epoch:
        shift = 0 in epochs and not any(within) and all(epoch is None or epoch == int(epoch) for epoch in epochs)
        return Clock("epoch", "steps"), [
            None if epoch is None else round((epoch + shift) * steps_per_epoch) + (step or 0)
            for epoch, step in zip(epochs, within, strict=True)
        ]
    if any(within) or any(epoch and epoch != int(epoch) for epoch in epochs):
        return POSITION, _ranks([None if e is None else (e, w or 0) for e, w in zip(epochs, within, strict=True)])
    return Clock("epoch", "epochs"), [None if epoch is None else int(epoch) for epoch in epochs]


def name_order(saves: list[Save]) -> Steps:
    """Each name's rank, where several numbers vary but still give an order: a date, or counters that all rise."""
    numbers = [tuple(row) or None for row in _counters(_distinct_names(saves))]
    rows = sorted(row for row in numbers if row)
    alike = len(set(rows)) == len(rows) and len(set(map(len, rows))) == 1
    rising = alike and all(list(column) == sorted(column) for column in zip(*rows, strict=True))
    return _ranks(numbers) if rising or (alike and rows[0][0] >= 2000) else [None] * len(saves)


def _recorded(save: Save) -> int | None:
    """An extraction or conversion keeps the step of its one input."""
    inputs = lookup(save.recipe, "inputs")
    if save.recorded_step is None and isinstance(inputs, list) and len(inputs) == 1:
        step = lookup(inputs, 0, "step")
        return step if type(step) is int and lookup(save.recipe, "clock") in ("steps", "images") else None
    return save.recorded_step


def _distinct_names(saves: list[Save]) -> list[str]:
    """Each name, with its folder's where the files are all called the same, as in `checkpoint-100/model.bin`."""
    names = [save.place.name for save in saves]
    folders = [os.path.basename(os.path.dirname(save.place.path.rstrip("/"))) for save in saves]
    unnumbered = not any(map(filenames.bare_integers, names)) and set(map(filenames.labelled_step, names)) == {None}
    if len(set(folders)) > 1 and (unnumbered or len(set(names)) == 1):
        return [f"{folder} {name}" for folder, name in zip(folders, names, strict=True)]
    return names


def _counters(names: list[str]) -> list[list[int]]:
    """Each name's unlabelled integers. Beside a run, the digits of a lone `vgg16` or `best_91` are not a step."""
    runs = list(map(filenames.run_name, names))
    sizes = Counter(runs)

    def is_bystander(name: str, run: str) -> bool:
        alone = sizes[run] == 1 < max(sizes.values())
        return alone and (not filenames.has_counter(name) or "best" in run)

    return [[] if is_bystander(*pair) else filenames.bare_integers(pair[0]) for pair in zip(names, runs, strict=True)]


def _varying(rows: list[list[int]]) -> Steps:
    """The one integer that differs from name to name."""
    numbered = [row for row in rows if row]
    if len(numbered) == 1:
        return [row[-1] if row else None for row in rows]
    if len(set(map(len, numbered))) == 1:
        columns = [index for index, column in enumerate(zip(*numbered, strict=True)) if len(set(column)) > 1]
        return [row[columns[0]] if row and len(columns) == 1 else None for row in rows]
    common = set.intersection(*map(set, numbered)) if numbered else set()
    rests = [[value for value in row if value not in common] for row in rows]
    return [rest[0] if len(rest) == 1 else None for rest in rests]


def _ranks(keys: Sequence[int | tuple[float, ...] | None]) -> Steps:
    ranks = {key: rank for rank, key in enumerate(sorted({key for key in keys if key is not None}), 1)}
    return [None if key is None else ranks[key] for key in keys]


def _pairs(first: Sequence[float | None], second: Sequence[float | None]) -> list[tuple[float, float]]:
    return [(a, b) for a, b in zip(first, second, strict=True) if a is not None and b is not None]


def _restarts(steps: Steps, epochs: Epochs) -> bool:
    return any(a[0] < b[0] and a[1] >= b[1] for a, b in pairwise(sorted(_pairs(epochs, steps))))


def _tracks(numbers: Steps, epochs: Epochs) -> bool:
    return {a - b for a, b in _pairs(numbers, epochs)} in ({0}, {1}, {-1})


def _either(first: Sequence[T | None], second: Sequence[T | None]) -> list[T | None]:
    return [b if a is None else a for a, b in zip(first, second, strict=True)]
