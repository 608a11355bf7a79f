"""Gives every save of a series its step, and asks where the job needs an order that nothing gives."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import NamedTuple

from emacli.base import limits
from emacli.base.answers import Change
from emacli.base.errors import EmacliError, UndecidedError, UsageError
from emacli.base.spelling import option
from emacli.base.text import listing
from emacli.manifest import POSITION, Clock
from emacli.recognise.counters import FLAG, Timing, distinct_names, name_order, read_counters
from emacli.recognise.explanation import NAME, STATED, STRUCTURE, Exclusion, Explanation
from emacli.recognise.families import glob_for, only_those_like, suffice
from emacli.recognise.members import Member
from emacli.recognise.order import Verdict, in_order, judge, likely_orders
from emacli.recognise.repeats import drop_repeats
from emacli.settings.parse import Settings


class Rival(NamedTuple):
    """Another reading of the series' clock. It matters only to a job whose result it would change."""

    members: list[Member]  # in the order of both timings' steps
    chosen: Timing
    other: Timing


class Timeline(NamedTuple):
    members: list[Member]  # oldest first, each with its step, and without repeats
    clock: Clock
    typed: int | None = None  # the number of inputs, if each gives one save
    rival: Rival | None = None


def with_steps(members: Sequence[Member], steps: Sequence[int | None]) -> list[Member]:
    return [replace(member, step=step) for member, step in zip(members, steps, strict=True)]


def timeline(members: list[Member], settings: Settings, typed: int | None, explanation: Explanation) -> Timeline:
    """`typed` is the number of inputs, if each names one save."""
    reading, rival = settings.reading, None
    if reading.steps and typed:
        _check_typed_order(members, reading.steps)
        members, clock = _given(members, [member.positions[0] for member in members], typed, reading.steps, explanation)
    else:
        if reading.step_from:
            members, clock = _by_rule(members, reading.step_from, explanation)
        else:
            members, clock, _, rival = _by_evidence(members, settings, explanation)
        if reading.steps:
            members, rival = _without_repeats(members, explanation), None
            members, clock = _given(members, list(range(len(members))), len(members), reading.steps, explanation)
        elif typed and settings.method.coefficients:
            _check_typed_order(members, ())
    members = _without_repeats(members, explanation)
    return Timeline(members, replace(clock, shift=1) if members[0].step == 0 else clock, typed, rival)


def _given(
    members: list[Member], positions: list[int], count: int, steps: tuple[int, ...], explanation: Explanation
) -> tuple[list[Member], Clock]:
    if len(steps) != count:
        raise UsageError(f"{option('steps')} has {len(steps)} values for {count} checkpoints")
    clock = Clock("given", "steps")
    explanation.decided("the series", "clock", clock, STATED, "--steps", FLAG)
    return with_steps(members, [steps[position] for position in positions]), clock


def _by_rule(members: list[Member], rule: str, explanation: Explanation) -> tuple[list[Member], Clock]:
    kind, _, pattern = rule.partition(":")
    if kind == "name" and not re.compile(pattern).groups:
        raise UsageError(f"{option('step_from', rule)}: put the step's digits in parentheses, as in 'name:_n(\\d+)'")
    found = (member.stamp.ruled for member in members)
    steps = [int(n) if n is not None and n == int(n) and 0 <= n <= limits.STEP else None for n in found]
    members = with_steps(members, steps)
    members = drop_repeats(members, explanation) if None in steps else members
    lacking = [member for member in members if member.step is None]
    if len(lacking) == len(members) or any(member.found.named for member in lacking):
        raise EmacliError(f"{option('step_from', rule)} finds no whole number for {listing(lacking)}")
    clock, exclusion = Clock("rule", "steps"), Exclusion(f"--step-from {rule} finds no step", STATED, tell="warning")
    explanation.decided("the series", "clock", clock, STATED, f"--step-from {rule}", FLAG)
    return explanation.sift(members, [(member, exclusion) for member in lacking]), clock


def _by_evidence(members: list[Member], settings: Settings, explanation: Explanation) -> Timeline:
    per_epoch = settings.reading.steps_per_epoch
    counted = read_counters([member.stamp for member in members], per_epoch)[0]
    if None in counted.steps or counted.clock.origin == "epoch":
        # `last` and `best` often have no step of their own, or only a coarser one than the rest.
        steps = [None if member.name.is_alias else step for member, step in zip(members, counted.steps, strict=True)]
        members = drop_repeats(with_steps(members, steps), explanation) if None in steps else members
    finals, members = [m for m in members if m.is_final], [m for m in members if not m.is_final]
    is_deliberate = all(member.found.named for member in members) and not members[0].found.expanded
    uses_values = settings.reading.check and settings.is_about_time
    verdict = judge(members, per_epoch, uses_values and not (is_deliberate and set(counted.steps) == {None}))
    timing = verdict.timing
    if finals or None in timing.steps:
        _check_no_rival(members, verdict, settings)
        stepped = with_steps(members, timing.steps) + with_steps(finals, [None] * len(finals))
        return Timeline(_by_position(stepped, is_deliberate, settings, explanation), POSITION)
    explanation.decided("the series", "clock", timing.clock, timing.basis, timing.evidence, FLAG)
    if timing.clock.origin == "position" and timing.basis != NAME:
        explanation.notes.note(
            f"no step is known, so the saves are taken in {timing.evidence}, which the values bear out"
        )
    if per_epoch and timing.clock.origin != "epoch":
        explanation.notes.note(f"--steps-per-epoch has no effect, as the clock is {timing.clock}")
    members = with_steps(members, timing.steps)
    return Timeline(members, timing.clock, None, verdict.rival and Rival(members, timing, verdict.rival))


def _check_no_rival(members: list[Member], verdict: Verdict, settings: Settings) -> None:
    if verdict.rival and None not in verdict.timing.steps and settings.needs_order:
        check_rival(Rival(members, verdict.timing, verdict.rival), members, settings, Explanation())


def _by_position(
    members: list[Member], is_deliberate: bool, settings: Settings, explanation: Explanation
) -> list[Member]:
    """No clock covers every save. Keep the order given, unless it is known or likely to be accidental."""
    known = [member for member in members if member.step is not None]
    unknown = [member for member in members if member.step is None]
    steps = [member.step or 0 for member in known]
    _check_one_unit(known, unknown)
    finals = [member for member in unknown if member.is_final or (known and is_named_as_final(member, known))]
    is_deliberate = is_deliberate and steps == sorted(steps)
    is_ordered = len(members) == 1 or len(finals) == len(unknown) == 1 or is_deliberate
    if not is_ordered and settings.is_by_hand and not all(member.found.named for member in members):
        raise EmacliError(f"nothing gives the order of {listing(unknown)}, so name the files one by one")
    if not settings.reading.steps and settings.needs_order and (not is_ordered or (counts_steps(settings) and known)):
        raise _no_step(members, finals, settings)
    if finals or steps != sorted(steps):
        members = sorted(members, key=lambda m: (m in finals, -1 if m.step is None else m.step))
    elif settings.needs_order and _rises_otherwise(members):
        explanation.notes.warn("the inputs are taken in the order given, but their names suggest another")
    explanation.decided(
        "the series", "clock", POSITION, STATED if is_deliberate else NAME, "no clock covers every save", FLAG
    )
    return with_steps(members, range(1, len(members) + 1))


def counts_steps(settings: Settings) -> bool:
    return settings.method.is_timed and settings.method.per != "checkpoint"


def is_named_as_final(member: Member, series: Sequence[Member]) -> bool:
    """Whether a name without a number marks the end of the run: `last`, `final`, or kohya's bare name."""
    if member.name.is_alias:
        return not member.name.has("best")
    return all(other.place.name.startswith(member.name.text) for other in series)


def _no_step(members: list[Member], finals: list[Member], settings: Settings) -> EmacliError:
    known = sorted((member for member in members if member.step is not None), key=lambda member: member.step or 0)
    unknown = [member for member in members if member.step is None]
    changes = [only_those_like(known[-1], known)] if len(known) > len(unknown) and suffice(known, settings) else []
    if len(finals) == len(unknown) == 1:
        changes += in_this_order(known + finals, f"{finals[0]} as the newest", settings)
    else:
        for timing in likely_orders(members):
            ordered = in_order(members, timing)
            changes += in_this_order(ordered, f"{timing.evidence}, ending at {ordered[-1]}", settings)
    return EmacliError(
        f"no step is recorded or named for {listing(unknown)}. Say where it is with {option('step_from')}, give every "
        f"input's step with {option('steps')}, or name the files oldest first and add {option('per', 'checkpoint')}",
        *changes,
    )


def in_this_order(members: list[Member], meaning: str, settings: Settings) -> list[Change]:
    """Nothing, if the job needs more than an order."""
    if settings.selection.by_step or settings.method.stored:
        return []
    options: dict[str, object] = {"steps": f"1:{len(members)}:1"}
    if settings.method.is_timed:
        options["per"] = "checkpoint"
        meaning += ", counting checkpoints and not steps"
    return [Change(meaning, options, [member.place.path for member in members])]


def check_rival(rival: Rival, chosen: list[Member], settings: Settings, explanation: Explanation) -> None:
    """Ask, if the other reading would put the chosen saves in another order, or choose others."""
    members, timing, other = rival
    paths = {member.place.path for member in chosen}
    both = zip(timing.steps, other.steps, members, strict=True)
    rows = [(step or 0, second, member) for step, second, member in both if second is not None]
    earliest = min((second for _, second, member in rows if member.place.path in paths), default=None)
    involved = sorted(row[:2] for row in rows if earliest is not None and row[1] >= earliest)
    if any(a[1] > b[1] and a[0] != b[0] for a, b in pairwise(involved)):
        raise UndecidedError(
            f"the series: the clock may be {_described(timing)} or {_described(other)}. "
            f"Settle it with {option('step_from')} or {option('steps')}",
            *(change for reading in (timing, other) for change in _by_this_clock(members, reading, settings)),
        )
    if settings.method.is_timed and other.clock.origin == "name" and not other.is_bare and timing.basis == STRUCTURE:
        explanation.notes.warn(
            f"the clock is {timing.clock} ({timing.evidence}), but {other.evidence}. {FLAG} overrides"
        )


def _described(timing: Timing) -> str:
    return timing.evidence if timing.clock.origin == "position" else f"{timing.clock} ({timing.evidence})"


def _by_this_clock(members: list[Member], timing: Timing, settings: Settings) -> list[Change]:
    if None in timing.steps or len(set(timing.steps)) < len(members):
        return []
    ordered = in_order(members, timing)
    if timing.clock.origin == "position":
        ways = [ordered, ordered[::-1]] if timing.evidence.endswith("values") else [ordered]
        return [c for way in ways for c in in_this_order(way, f"{timing.evidence}, ending at {way[-1]}", settings)]
    steps = ",".join(map(str, sorted(step or 0 for step in timing.steps)))
    return [Change(str(timing.clock), {"steps": steps}, [member.place.path for member in ordered])]


def _check_typed_order(members: list[Member], stated: tuple[int, ...]) -> None:
    """A list follows the command line, but the shell's alphabetical order is nobody's intention."""
    typed = sorted(members, key=lambda member: member.positions[0])
    if not typed[0].found.expanded or list(stated) != sorted(stated):
        return
    timing, rival = judge(typed)
    steps = [step for step in timing.steps if step is not None]
    is_vouched_for = rival is not None and in_order(typed, rival) == typed
    if not is_vouched_for and (steps != sorted(steps) or (not steps and _rises_otherwise(typed))):
        raise EmacliError(
            f"the inputs are in alphabetical order, as the shell's * gives them, and not in the order of their steps: "
            f"{listing(typed, 4)}. Quote the pattern, and {option('steps')} or {option('coefficients')} will go "
            "oldest first",
            *[Change("oldest first", inputs=[glob_for(typed[0])])] * (len(steps) == len(typed)),
        )


def _without_repeats(members: list[Member], explanation: Explanation) -> list[Member]:
    ordered = sorted(members, key=lambda member: member.step or 0)
    same_steps = (list(same) for _, same in groupby(ordered, key=lambda member: member.step))
    return [member for same in same_steps for member in drop_repeats(same, explanation)]


def _check_one_unit(known: list[Member], unknown: list[Member]) -> None:
    """`epoch_N` beside `step_N` is two series, and nothing says which is meant or how they interleave."""
    counted = [m for m in unknown if m.found.run and m.name.is_labelled and not m.name.is_alias]
    timed = [member for member in known if member.name.is_labelled]
    if len(counted) > 1 and timed:
        raise EmacliError(
            f"{listing(timed, 2)} and {listing(counted, 2)} are not on one clock. Name one family of files",
            only_those_like(timed[0], timed),
            only_those_like(counted[0], counted),
        )


def _rises_otherwise(members: list[Member]) -> bool:
    ranks = [rank for rank in name_order(distinct_names([member.place for member in members])) if rank]
    return ranks != sorted(ranks)
