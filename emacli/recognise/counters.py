"""What the recorded counters and the names say about the saves' steps, all on one kind of clock."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple, TypeVar

from emacli.base.text import listing
from emacli.manifest import POSITION, Clock
from emacli.recognise.explanation import NAME, SIGNATURE, STATED, STRUCTURE, Basis
from emacli.recognise.filenames import Name, on_one_scale, read_name
from emacli.storage.places import Place

T = TypeVar("T", int, float)
Steps = list[int | None]
Epochs = list[float | None]
FLAG = "--step-from or --steps"
FEW = 5  # bare numbers that are this close count epochs or saves, as nobody saves every few steps
IMPLIED = ("optimizer's", "ema's", "nested ")  # how the keys begin of counters that a trainer does not keep as its step


@dataclass(frozen=True)
class Stamp:
    """All that one save says about its time."""

    place: Place
    steps: dict[str, float] = field(default_factory=dict)  # by where they are recorded, the most trusted first
    epoch: float | None = None
    unit: str = "steps"
    basis: Basis = STRUCTURE
    is_typed: bool = False
    ruled: float | None = None  # what --step-from finds


class Timing(NamedTuple):
    """One witness's account of a series."""

    clock: Clock
    steps: Steps  # None where the clock does not cover a save
    basis: Basis
    evidence: str
    is_confirmed: bool = False  # the record and the names agree
    is_bare: bool = False  # numbers in the names that nothing labels as a step, an epoch or a date
    is_implied: bool = False  # an optimizer's or an EMA's count


def read_counters(stamps: Sequence[Stamp], steps_per_epoch: int | None) -> tuple[Timing, Timing | None]:
    """The best clock, and that of the names if it is another.

    Of the clocks that cover the most saves, steps come before epochs, and epochs before a bare order.
    """
    names = on_one_scale(distinct_names([stamp.place for stamp in stamps]))
    recorded, keys = _recorded(stamps, names)
    counters = _sorted_out(recorded, names, [stamp.epoch for stamp in stamps], steps_per_epoch)
    recorded, named = counters.recorded, _either(counters.labelled, counters.bare)
    agree = all(abs(a - b) <= 1 for a, b in _pairs(recorded, named))
    is_confirmed = agree and len(_pairs(recorded, named)) > len(stamps) / 2
    is_bare, is_implied = set(counters.labelled) == {None}, all(key.startswith(IMPLIED) for key in keys)

    basis = next((stamp.basis for stamp in stamps if stamp.steps), STRUCTURE)
    evidence = f"{listing(keys, 2)}: {_shown(recorded)}"
    by_record = Timing(Clock("recorded", stamps[0].unit), recorded, basis, evidence, is_confirmed, False, is_implied)
    numbers = sorted({step for step in named if step is not None})
    unit = "numbers" if is_bare and any(0 < b - a <= FEW for a, b in pairwise(numbers)) else "steps"
    filled, evidence = _either(recorded, named) if agree else named, f"the names give {_shown(named)}"
    by_name = Timing(Clock("name", unit), filled, NAME, evidence, is_confirmed, is_bare)
    has_epochs = any(stamp.epoch is not None for stamp in stamps)
    by_epoch = _by_epoch(counters.epochs, counters.within, steps_per_epoch, STRUCTURE if has_epochs else NAME)

    timings = [by_record, by_name, by_epoch]
    if is_implied and (not is_bare or steps_per_epoch):  # what the trainer or the user calls a step comes first
        timings = [by_name, by_epoch, by_record] if steps_per_epoch else [by_name, by_record, by_epoch]
    has_dates = any(name.date for name in names)
    if has_dates or not all(stamp.is_typed for stamp in stamps):
        evidence = "dates or rising numbers in the names"
        timings.append(Timing(POSITION, name_order(names), NAME, evidence, is_bare=not has_dates))
    best = min(timings, key=lambda timing: timing.steps.count(None))
    if ranks := _across_restarts(best.steps, names):
        return Timing(POSITION, ranks, NAME, "the count starts again at a later stage or date"), None
    if best is by_record and not agree and not _across_restarts(named, names):
        return best, by_name
    if best is by_record and is_implied and None not in by_epoch.steps:
        return best, by_epoch
    return best, None


def _across_restarts(steps: Steps, names: list[Name]) -> Steps | None:
    """Each save's rank, if a later stage or date has a lower count. Such a count gives an order, but is no clock."""
    for eras in ([name.stage for name in names], [name.date for name in names]):
        if any(a[1] > b[1] for a, b in pairwise(sorted(_pairs(eras, steps)))):
            pairs = zip(eras, steps, strict=True)
            return _ranks([None if era is None or step is None else (era, step) for era, step in pairs])
    return None


def _shown(numbers: Sequence[float | None]) -> str:
    return listing((f"{number:,.10g}" for number in numbers if number is not None), 6)


def _recorded(stamps: Sequence[Stamp], names: list[Name]) -> tuple[Steps, list[str]]:
    """A number that stays the same while another counter moves is a setting, such as the run's planned length."""

    def is_constant(key: str) -> bool:
        own = [(stamp, name) for stamp, name in zip(stamps, names, strict=True) if key in stamp.steps]
        if len({stamp.steps[key] for stamp, _ in own}) > 1 or own[0][0].basis in (SIGNATURE, STATED):
            return False
        others = {(*stamp.steps.values(), stamp.epoch) for stamp, _ in own}
        return len(others) > 1 or len({name.counters for _, name in own if name.counters}) > 1

    constant = set(filter(is_constant, {key for stamp in stamps for key in stamp.steps}))
    keys = [next((key for key in stamp.steps if key not in constant), None) for stamp in stamps]
    steps = [None if key is None else int(stamp.steps[key]) for stamp, key in zip(stamps, keys, strict=True)]
    return steps, list(dict.fromkeys(filter(None, keys)))


@dataclass(frozen=True)
class _Counters:
    recorded: Steps
    labelled: Steps
    bare: Steps
    epochs: Epochs
    within: Steps  # counts inside an epoch


def _sorted_out(recorded: Steps, names: list[Name], own_epochs: Epochs, steps_per_epoch: int | None) -> _Counters:
    """Tell steps from epochs, and from counters that start again in each epoch."""
    nothing: Steps = [None] * len(names)
    named_epochs = [name.epoch for name in names]
    labelled, bare = [name.step for name in names], _varying(_integers(names))
    found = _Counters(recorded, labelled, bare, _epochs(own_epochs, named_epochs), nothing)
    if len(set(labelled)) == 1 and (len(set(bare)) > 1 or len(set(found.epochs)) > 1):
        found = replace(found, labelled=nothing)  # the same label in every name is a setting
    # A bare number is an epoch if it tracks the recorded epoch, or if the user says how long an epoch is.
    if _tracks(bare, found.epochs) or (steps_per_epoch and set(found.epochs) == {None}):
        found = replace(
            found, epochs=_epochs(found.epochs, [None if n is None else float(n) for n in bare]), bare=nothing
        )
    if len(set(named_epochs) - {None}) > 1 or _restarts(found.bare, found.epochs):
        found = replace(found, within=found.bare, bare=nothing)
    if _restarts(found.labelled, found.epochs):
        found = replace(found, within=found.labelled, labelled=nothing)
    if _restarts(found.recorded, found.epochs):
        found = replace(found, within=found.recorded, recorded=nothing)
    if _restarts(found.bare, [name.date for name in names]):  # a time of day
        found = replace(found, bare=nothing)
    return found


def _epochs(recorded: Epochs, named: Epochs) -> Epochs:
    """Names fill the gaps in the record, by the offset at which the two run. A record that stands still is ignored."""
    pairs = _pairs(recorded, named)
    if len({a for a, _ in pairs}) == 1 < len({b for _, b in pairs}):
        return named
    offsets = {a - b for a, b in pairs}
    offset = offsets.pop() if len(offsets) == 1 else 0
    return _either(recorded, [None if epoch is None else epoch + offset for epoch in named])


def _by_epoch(epochs: Epochs, within: Steps, steps_per_epoch: int | None, basis: Basis) -> Timing:
    evidence = f"epochs {_shown(epochs)}"
    pairs = set(_pairs(epochs, within))
    if len({epoch for epoch, _ in pairs}) == len(pairs):  # one save per epoch
        within = [None] * len(epochs)
    is_whole = not any(within) and all(epoch is None or epoch == int(epoch) for epoch in epochs)
    if steps_per_epoch:
        shift = 1 if 0 in epochs and is_whole else 0
        steps = [
            None if epoch is None else round((epoch + shift) * steps_per_epoch) + (step or 0)
            for epoch, step in zip(epochs, within, strict=True)
        ]
        return Timing(Clock("epoch", "steps"), steps, basis, evidence)
    if is_whole:
        return Timing(
            Clock("epoch", "epochs"), [None if epoch is None else int(epoch) for epoch in epochs], basis, evidence
        )
    ranks = _ranks([None if e is None else (e, w or 0) for e, w in zip(epochs, within, strict=True)])
    return Timing(POSITION, ranks, basis, evidence, is_bare=any(within))


def name_order(names: list[Name]) -> Steps:
    """Each name's rank, where no one number is the step but there is an order: dates, or counters that all rise."""
    if len({name.date for name in names if name.date}) > 1:
        keys = [None if name.date is None else (name.date, *name.counters) for name in names]
    else:
        keys = [tuple(row) or None for row in _integers(names)]
        rows = sorted(row for row in keys if row)
        if len(set(map(len, rows))) != 1 or any(list(column) != sorted(column) for column in zip(*rows, strict=True)):
            return [None] * len(names)
        if _may_span_new_year(rows):
            return [None] * len(names)
    known = [key for key in keys if key]
    return _ranks(keys) if len(set(known)) == len(known) else [None] * len(names)


def _may_span_new_year(rows: Sequence[tuple[float, ...]]) -> bool:
    """`01-01` sorts before `12-31`, but may be the day after."""
    return any(
        {*months} <= {*range(1, 13)} and {*days} <= {*range(1, 32)} and any(b - a > 6 for a, b in pairwise(months))
        for months, days in pairwise(zip(*rows, strict=True))
    )


def distinct_names(places: Sequence[Place]) -> list[Name]:
    """Each name, or that of the nearest folder that differs, as in `checkpoint-100/model.bin`."""
    names = [read_name(place.name) for place in places]
    if len({name.text for name in names}) > 1 and any(name.counters for name in names):
        return names
    folders = [os.path.dirname(place.path.rstrip("/")).split("/")[::-1] for place in places]
    differing = next((level for level in zip(*folders, strict=False) if len(set(level)) > 1), None)
    return (
        [read_name(f"{own} {place.name}") for own, place in zip(differing, places, strict=True)] if differing else names
    )


def _integers(names: list[Name]) -> list[list[int]]:
    """Each name's unlabelled integers. Beside a run, the digits of a lone `vgg16` or `best_91` are not a step."""
    kinds = [(name.family, name.has("best")) for name in names]
    sizes = Counter(kinds)
    return [
        [] if sizes[kind] == 1 < max(sizes.values()) and (not name.stands_apart or name.has("best")) else name.integers
        for name, kind in zip(names, kinds, strict=True)
    ]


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


def _ranks(keys: Sequence[tuple[float, ...] | None]) -> Steps:
    ranks = {key: rank for rank, key in enumerate(sorted({key for key in keys if key is not None}), 1)}
    return [None if key is None else ranks[key] for key in keys]


def _pairs(first: Sequence[float | None], second: Sequence[float | None]) -> list[tuple[float, float]]:
    return [(a, b) for a, b in zip(first, second, strict=True) if a is not None and b is not None]


def _restarts(steps: Steps, epochs: Sequence[float | None]) -> bool:
    return any(a[0] < b[0] and a[1] >= b[1] for a, b in pairwise(sorted(_pairs(epochs, steps))))


def _tracks(numbers: Steps, epochs: Epochs) -> bool:
    return {a - b for a, b in _pairs(numbers, epochs)} in ({0}, {1}, {-1})


def _either(first: Sequence[T | None], second: Sequence[T | None]) -> list[T | None]:
    return [b if a is None else a for a, b in zip(first, second, strict=True)]
