"""Builds the ordered series."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

from emacli.conventions.filenames import ALIAS, run_name
from emacli.errors import EmacliError, UsageError
from emacli.formats.files import TENSOR_PARALLEL, stem
from emacli.notes import Notes
from emacli.options import (
    TIME_OPTIONS,
    AverageOptions,
    has_stored_profile,
    has_time_profile,
    whole_numbers,
)
from emacli.series.bystanders import without_bystanders
from emacli.series.clock import POSITION, Clock, name_order, set_steps
from emacli.series.discover import Found, discover
from emacli.series.repeats import drop_repeats
from emacli.series.saves import Input, Library, Save
from emacli.storage.places import Place
from emacli.text import listing

NEEDS_ORDER = (*TIME_OPTIONS, "profile", "last")


@dataclass
class Series:
    saves: list[Save]  # oldest first
    clock: Clock
    library: Library
    typed: int | None = None  # how many paths were given, if each names one checkpoint

    @property
    def inputs(self) -> list[Input]:
        return [input for save in self.saves for input in save.inputs]


def load_series(paths: Sequence[str | Place], options: AverageOptions, notes: Notes) -> Series:
    found = discover(paths, notes)
    library = Library(options, notes)
    return order_series(library.read(found), found, library, options, notes)


def order_series(
    saves: list[Save], found: list[Found], library: Library, options: AverageOptions, notes: Notes
) -> Series:
    typed = len(found) if all(item.named for item in found) else None
    saves = without_bystanders(saves, library, options, notes)
    if "steps" in options and typed:
        clock = _given_clock(saves, [save.positions[0] for save in saves], typed, options)
    else:
        saves, clock = _own_clock(saves, options, notes)
        saves = _merge_steps(saves, notes)
        if "steps" in options:
            clock = _given_clock(saves, list(range(len(saves))), len(saves), options)
    saves = _merge_steps(saves, notes)
    for input in (input for save in saves for input in save.inputs):
        if clock.origin == "given" or not clock.counts_steps or (input.own_step or 0) > (input.save.step or 0):
            input.own_step = None
    if saves[0].step == 0:
        clock = replace(clock, shift=1)
    _check_one_run(saves, options)
    return Series(saves, clock, library, typed)


def _given_clock(saves: list[Save], positions: list[int], count: int, options: AverageOptions) -> Clock:
    steps = whole_numbers("steps", options["steps"], 0)
    if len(steps) != count:
        raise UsageError(f"--steps has {len(steps)} values for {count} checkpoints")
    for save, position in zip(saves, positions, strict=True):
        save.step = steps[position]
    return Clock("given", "steps")


def _own_clock(saves: list[Save], options: AverageOptions, notes: Notes) -> tuple[list[Save], Clock]:
    def best_reading() -> tuple[Clock, bool]:
        return set_steps(saves, options.get("steps_per_epoch")), all(save.step is not None for save in saves)

    clock, complete = best_reading()
    if not complete:  # `last` and `best` often have no step of their own
        saves = drop_repeats(saves, notes)
        clock, complete = best_reading()
    if not complete and any(save.step is not None for save in saves):
        strays = [
            s for s in saves if s.step is None and s.found.run and ("to_step" in options or not _is_final(s, saves))
        ]
        if strays and "steps" not in options:
            notes.warn(f"left out files with no step: {listing(strays)}")
            saves = [save for save in saves if save not in strays]
            clock, complete = best_reading()
    if complete:
        if "steps_per_epoch" in options and clock.origin != "epoch":
            notes.note(f"--steps-per-epoch has no effect, as the clock is {clock}")
        return saves, clock
    saves = _by_position(saves, options, notes)
    for position, save in enumerate(saves, 1):
        save.step = position
    return saves, POSITION


def _is_final(save: Save, saves: list[Save]) -> bool:
    """Whether a name without a number marks the end of the run: `last`, `final`, or kohya's bare name."""
    name = stem(save.place.name)
    alias = ALIAS.search(name)
    is_stem = all(other.place.name.startswith(name) for other in saves if other.step is not None)
    return alias[0].lower() != "best" if alias else is_stem


def _by_position(saves: list[Save], options: AverageOptions, notes: Notes) -> list[Save]:
    """No clock covers every checkpoint. Keep the order given, unless it is known or likely to be accidental."""
    unknown = [save for save in saves if save.step is None]
    known = [save.step for save in saves if save.step is not None]
    typed = all(save.found.named for save in saves)
    timed = has_time_profile(options) and options.get("per") != "checkpoint"
    finals = [save for save in unknown if known and _is_final(save, saves)]
    ordered = len(saves) == 1 or len(finals) == len(unknown) == 1 or (typed and known == sorted(known))
    if finals or known != sorted(known):
        saves = sorted(saves, key=lambda save: (save in finals, -1 if save.step is None else save.step))
    elif (ranks := [rank for rank in name_order(saves) if rank]) != sorted(ranks):
        notes.warn("the inputs are taken in the order given, but the numbers in their names suggest another")
    needs_order = any(name in options for name in NEEDS_ORDER)
    if not ordered and not typed and ("steps" in options or "coefficients" in options):
        raise EmacliError(f"nothing gives the order of {listing(unknown)}, so name the files one by one")
    if "steps" not in options and needs_order and (not ordered or (timed and known)):
        raise EmacliError(
            f"no step is recorded or named for {listing(unknown)}. Give every input's step with --steps, "
            "or name the files oldest first and add --per checkpoint"
        )
    return saves


def _merge_steps(saves: list[Save], notes: Notes) -> list[Save]:
    ordered = sorted(saves, key=lambda save: save.step or 0)
    return [
        save for _, same in groupby(ordered, key=lambda save: save.step) for save in drop_repeats(list(same), notes)
    ]


def _check_one_run(saves: list[Save], options: AverageOptions) -> None:
    timed = has_time_profile(options)
    stored = has_stored_profile(options)
    ranks: dict[str, Save] = {}
    for save in saves:  # equal replicas have already been merged
        rankless, count = re.subn(r"(?<![a-z])(rank|tp)[-_]?0*[01](?!\d)", "", str(save))
        if count and (other := ranks.setdefault(rankless, save)) is not save:
            raise EmacliError(f"{other} and {save} are {TENSOR_PARALLEL}")
    for a, b in pairwise(saves):
        # Several profiles of one run share each step; the plan checks that they really differ in profile.
        profiles = timed and (stored or a.hints.sigma_rels or a.inputs[0].index != b.inputs[0].index)
        if a.step == b.step and (timed or a.found.run or b.found.run) and not profiles:
            raise EmacliError(two_runs(a, b))
    runs: dict[str, list[Save]] = {}
    for save in saves:
        if save.found.run and not ALIAS.search(save.place.name) and any(c.isdigit() for c in save.place.name):
            runs.setdefault(run_name(save.place.name), []).append(save)
    for first, second in pairwise(runs.values()):
        overlap = (first[-1].step or 0) > (second[0].step or 0)
        if first[0].found.run is second[0].found.run and (overlap or min(len(first), len(second)) > 1):
            raise EmacliError(
                f"{first[0].found.run}: it mixes two runs: {listing(first, 3)}; and {listing(second, 3)}. "
                "Name one run's files, for instance with a pattern"
            )


def two_runs(a: Save, b: Save) -> str:
    if a.inputs[0].is_average and b.inputs[0].is_average:
        return (
            f"{a} and {b} hold different averages at step {a.step}. Name one run's files, or give a target such as "
            "--sigma-rel and their profiles with --stored-sigma-rel or --stored-decay"
        )
    return (
        f"{a} and {b} hold different weights at step {a.step}, so they are from two runs. Name one run's files. "
        "For a soup, name the files one by one and use the plain mean or --coefficients"
    )
