"""Gives every checkpoint of a series its step, all on one kind of clock."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from emacli.conventions import filenames
from emacli.records import lookup
from emacli.series.saves import Save

Steps = list[int | None]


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


def set_steps(saves: list[Save], steps_per_epoch: int | None) -> Clock:
    """Use the best of the clocks that cover the most checkpoints. The others get no step."""
    clock, steps = min(_readings(saves, steps_per_epoch), key=lambda reading: reading[1].count(None))
    for save, step in zip(saves, steps, strict=True):
        save.step = step
    return clock


def _readings(saves: list[Save], steps_per_epoch: int | None) -> list[tuple[Clock, Steps]]:
    """What each clock says, best first. A clock may lack some of the checkpoints."""
    names = _distinct_names(saves)
    recorded: Steps = [_recorded(save) for save in saves]
    labelled: Steps = [filenames.labelled_step(name) for name in names]
    bare = _varying([filenames.bare_integers(name) for name in names])
    epochs: Steps = [None if save.epoch is None else int(save.epoch) for save in saves]
    if None in epochs:
        epochs = [filenames.labelled_epoch(name) if e is None else e for name, e in zip(names, epochs, strict=True)]
    if _restarts(recorded, epochs):
        recorded = [None] * len(saves)
    if len(set(labelled)) == 1 and len(set(bare)) > 1:
        labelled = [None] * len(saves)  # the same label in every name is a setting

    # A bare number is an epoch if it tracks the recorded epoch, or if the user says how long an epoch is.
    if _tracks(bare, epochs) or (steps_per_epoch and set(epochs) == {None}):
        epochs, bare = _either(epochs, bare), [None] * len(saves)
    named = _either(labelled, bare)
    numbers = sorted({step for step in named if step is not None})
    counts_saves = set(labelled) == {None} and any(b - a == 1 for a, b in pairwise(numbers))
    agree = all(abs(a - b) <= 1 for a, b in zip(recorded, named, strict=True) if a is not None and b is not None)
    unit = saves[0].hints.unit
    clocks = [
        (Clock("recorded", unit), recorded),
        (Clock("name", "numbers" if counts_saves else "steps"), _either(recorded, named) if agree else named),
        (Clock("epoch", "epochs"), epochs),
    ]
    if steps_per_epoch:
        shift = 0 in epochs
        clocks[2] = (Clock("epoch", "steps"), [None if e is None else (e + shift) * steps_per_epoch for e in epochs])
    return clocks


def ordinal_numbers(saves: list[Save]) -> list[list[int]] | None:
    """The integers in each name, if several vary but together they still give an order, as in a date."""
    numbers = [filenames.bare_integers(name) for name in _distinct_names(saves)]
    distinct = len({tuple(row) for row in numbers}) == len(numbers)
    return numbers if distinct and len(set(map(len, numbers))) == 1 else None


def _recorded(save: Save) -> int | None:
    """An extraction or conversion keeps the step of its one input."""
    inputs = lookup(save.recipe, "inputs")
    if save.recorded_step is None and isinstance(inputs, list) and len(inputs) == 1:
        step = lookup(inputs, 0, "step")
        return step if type(step) is int and lookup(save.recipe, "clock") in ("steps", "images") else None
    return save.recorded_step


def _distinct_names(saves: list[Save]) -> list[str]:
    """Each name, or its folder's where the files are all called the same, as in `checkpoint-100/model.bin`."""
    names = [save.place.name for save in saves]
    folders = [os.path.basename(os.path.dirname(save.place.path.rstrip("/"))) for save in saves]
    unnumbered = not any(map(filenames.bare_integers, names)) and set(map(filenames.labelled_step, names)) == {None}
    if len(set(folders)) > 1 and (unnumbered or len(set(names)) == 1):
        return [f"{folder} {name}" for folder, name in zip(folders, names, strict=True)]
    return names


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


def _pairs(first: Steps, second: Steps) -> list[tuple[int, int]]:
    return [(a, b) for a, b in zip(first, second, strict=True) if a is not None and b is not None]


def _restarts(steps: Steps, epochs: Steps) -> bool:
    """Whether a recorded `step` fails to grow with the epoch, and so counts within it."""
    return any(a[0] < b[0] and a[1] >= b[1] for a, b in pairwise(sorted(_pairs(epochs, steps))))


def _tracks(numbers: Steps, epochs: Steps) -> bool:
    return {a - b for a, b in _pairs(numbers, epochs)} in ({0}, {1}, {-1})


def _either(first: Sequence[int | None], second: Sequence[int | None]) -> Steps:
    return [b if a is None else a for a, b in zip(first, second, strict=True)]
