"""Matches the rows of a training log to the saves, for `--metrics`.

A loop may count from 0 in its log and from 1 in its saves, or the reverse. So a shift of one either way is tried too,
and every match that the numbers do not rule out is returned. The caller asks only if they choose different saves.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from emacli.base.errors import EmacliError
from emacli.base.text import listing
from emacli.formats.logs import Entry, read_log
from emacli.manifest import Clock
from emacli.recognise.members import Member
from emacli.recognise.words import WORDS
from emacli.storage.locate import locate

Counters = dict[Member, float]
Column = dict[float, list[float]]  # the scores that were logged at each step or epoch


class Numbering(NamedTuple):
    """A number that a log may know the saves by."""

    units: tuple[str, ...]  # "step" or "epoch", or both for a number without a label
    counters: Counters


class Match(NamedTuple):
    meaning: str  # as in "the log's epoch 4 is run/epoch_5.pt"
    scores: dict[Member, float]


def match_log(path: str, metric: str, members: list[Member], clock: Clock) -> list[Match]:
    """At least one."""
    place = locate(path)
    entries = read_log(place, metric, [*WORDS["step_key"], *WORDS["step"]], [*WORDS["epoch_key"], *WORDS["epoch"]])
    columns: dict[str, Column] = {"step": {}, "epoch": {}}
    for entry in entries:
        for unit, column in columns.items():
            if (counter := getattr(entry, unit)) is not None:
                column.setdefault(counter, []).extend([] if entry.score is None else [entry.score])

    def most_hits(unit: str, counters: Counters) -> int:
        if unit == "step" and _contradict_epochs(entries, counters):
            return 0
        return max(_hits(columns[unit], counters, shift) for shift in (0, -1, 1))

    numberings = list(_numberings(members, clock, has_steps=bool(columns["step"])))
    units, counters = max(numberings, key=lambda found: max(most_hits(unit, found.counters) for unit in found.units))
    hits = {unit: most_hits(unit, counters) for unit in units}
    if not any(hits.values()):
        logged = {unit: [n for n, scores in column.items() if scores] for unit, column in columns.items()}
        saved = {"/".join(found.units): [*found.counters.values()] for found in numberings[::-1] if found.counters}
        raise EmacliError(
            f"{place}: none of its rows with {metric} is at a checkpoint. "
            f"They are at {_shown(logged)}, and the checkpoints at {_shown(saved)}"
        )
    return [
        match
        for unit in units
        if hits[unit] == max(hits.values())
        for shift in _shifts(unit, columns[unit], counters)
        for match in _matches(unit, columns[unit], counters, shift)
    ]


def _shown(numbers: dict[str, list[float]]) -> str:
    known = [f"{unit} {listing((f'{n:.15g}' for n in values), 3)}" for unit, values in numbers.items() if values]
    return " or ".join(known) or "no known step or epoch"


def _numberings(members: list[Member], clock: Clock, has_steps: bool) -> Iterator[Numbering]:
    """The most exact first."""

    def known(numbers: list[float | None]) -> Counters:
        return {member: number for member, number in zip(members, numbers, strict=True) if number is not None}

    def distinct(numbers: list[float | None]) -> Counters:
        """Saves within one epoch cannot be told apart by it."""
        uses = Counter(numbers)
        return known([number if uses[number] == 1 else None for number in numbers])

    names, on_clock = [member.name for member in members], known([member.step for member in members])
    is_unlabelled = clock.origin == "name" and not any(name.is_labelled for name in names)
    if clock.counts_steps and not is_unlabelled:
        yield Numbering(("step",), on_clock)
    yield Numbering(("step",), known([name.step for name in names]))
    # A save that is named by its step may be from the middle of an epoch, and then that epoch's score is not its own.
    if not has_steps or all(name.step is None for name in names):
        yield Numbering(("epoch",), distinct([name.epoch for name in names]))
        yield Numbering(("epoch",), distinct([member.stamp.epoch for member in members]))
        yield Numbering(("epoch",), on_clock if clock.unit == "epochs" else {})
    bare = distinct([name.integers[0] if len(name.counters) == len(name.integers) == 1 else None for name in names])
    yield Numbering(("epoch", "step"), on_clock if is_unlabelled else bare)


def _contradict_epochs(entries: list[Entry], steps: Counters) -> bool:
    """A log that counts micro-batches has rows at the saves' steps too, but in earlier epochs."""
    logged = {entry.step: entry.epoch for entry in entries if entry.epoch is not None}
    pairs = [(logged.get(step), member.stamp.epoch or member.name.epoch) for member, step in steps.items()]
    return any(abs(ours - theirs) > 1 for theirs, ours in pairs if theirs is not None and ours is not None)


def _hits(column: Column, counters: Counters, shift: int) -> int:
    return sum(bool(column.get(number + shift)) for number in counters.values())


def _shifts(unit: str, column: Column, counters: Counters) -> list[int]:
    """What may have to be added to a save's number to give its row's. Each test narrows them, if any passes it."""
    hits = {shift: _hits(column, counters, shift) for shift in (0, -1, 1)}
    shifts = [shift for shift in hits if 2 * hits[shift] > max(hits.values())]
    saved, logged = sorted(set(counters.values())), sorted(number for number in column if column[number])

    log_starts = [int(first)] if (first := min(column)) in (0, 1) else [0, 1]
    gap = math.gcd(*(int(number - saved[0]) for number in saved))
    if len(saved) > 2 and gap > 2 and (saved[0] + 1) % gap == 0:  # 99, 199, 299
        possible = set(log_starts)
    elif saved[0] == 0:  # after the first epoch, or before it
        possible = {0, *log_starts}
    else:
        possible = {start - save_start for start in log_starts for save_start in ([1] if unit == "step" else [0, 1])}
    shifts = [shift for shift in shifts if shift in possible] or shifts

    # By the count of rows, with or without a score: a `nan` says nothing about the numbering.
    rows = {shift: sum(number + shift in column for number in saved) for shift in shifts}
    shifts = [shift for shift in shifts if rows[shift] == max(rows.values())]

    def ends_with_the_log(shift: int) -> bool:
        matched = [number + shift for number in saved if number + shift >= logged[0]]
        return matched == logged[-len(matched) :]

    return list(filter(ends_with_the_log, shifts)) or shifts


def _matches(unit: str, column: Column, counters: Counters, shift: int) -> Iterator[Match]:
    rows = {member: scores for member, number in counters.items() if (scores := column.get(number + shift))}
    example = list(rows)[-1]
    meaning = f"the log's {unit} {counters[example] + shift:.15g} is {example}"
    if all(scores[0] == scores[-1] for scores in rows.values()):
        yield Match(meaning, {member: scores[0] for member, scores in rows.items()})
        return
    # A job that was resumed logs a step again, but so does a log with a row for each data split.
    for which, at in (("last", -1), ("first", 0)):
        yield Match(f"{meaning}, by the {which} of each {unit}'s rows", {m: scores[at] for m, scores in rows.items()})
