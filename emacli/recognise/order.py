"""Puts the saves of a series in order, and refuses where the job needs an order that nothing gives."""

import re
from dataclasses import replace
from itertools import groupby

from emacli.base import limits
from emacli.base.errors import EmacliError, UsageError
from emacli.base.text import listing
from emacli.manifest import POSITION, Clock
from emacli.recognise import claims as claims_
from emacli.recognise.claims import Claim
from emacli.recognise.clock import FLAG, Timing, distinct_names, name_order, read_clock
from emacli.recognise.explanation import NAME, STATED, Exclusion, Explanation
from emacli.recognise.members import Member
from emacli.recognise.repeats import drop_repeats
from emacli.recognise.runs import glob_for
from emacli.settings.parse import Settings

Rival = tuple[Claim[Timing], Claim[Timing], dict[Member, int]]  # the clock, the names, and the steps that they give


class Ordering:
    def __init__(self, settings: Settings, explanation: Explanation) -> None:
        self._settings, self._explanation = settings, explanation
        self.rival: Rival | None = None

    def arrange(self, members: list[Member], typed: int | None) -> tuple[list[Member], Clock]:
        """Oldest first, each with its step, and without repeats."""
        reading = self._settings.reading
        if reading.steps and typed:
            self._check_typed_order(members)
            clock = self._given(members, [member.positions[0] for member in members], typed)
        else:
            members, clock = self._ruled(members) if reading.step_from else self._own(members)
            members = self._merged(members)
            if reading.steps:
                clock = self._given(members, list(range(len(members))), len(members))
            elif typed and self._settings.method.coefficients:
                self._check_typed_order(members)
        members = self._merged(members)
        return members, replace(clock, shift=1) if members[0].step == 0 else clock

    def _given(self, members: list[Member], positions: list[int], count: int) -> Clock:
        steps = self._settings.reading.steps or ()
        if len(steps) != count:
            raise UsageError(f"--steps has {len(steps)} values for {count} checkpoints")
        for member, position in zip(members, positions, strict=True):
            member.step = steps[position]
        self.rival = None
        return self._stated(Clock("given", "steps"), "--steps")

    def _stated(self, clock: Clock, evidence: str) -> Clock:
        claims_.record(self._explanation, "the series", "clock", Claim(clock, STATED, evidence), FLAG)
        return clock

    def _ruled(self, members: list[Member]) -> tuple[list[Member], Clock]:
        rule = f"--step-from {self._settings.reading.step_from}"
        kind, _, pattern = (self._settings.reading.step_from or "").partition(":")
        if kind == "name" and not re.compile(pattern).groups:
            raise UsageError(f"{rule}: put the step's digits in parentheses, as in 'name:_n(\\d+)'")
        for member in members:
            step = member.stamp.ruled
            member.step = int(step) if step is not None and step == int(step) and 0 <= step <= limits.STEP else None
        members = drop_repeats(members, self._explanation) if any(m.step is None for m in members) else members
        lacking = [member for member in members if member.step is None]
        if len(lacking) == len(members) or any(member.found.named for member in lacking):
            raise EmacliError(f"{rule} finds no whole number for {listing(lacking)}")
        verdicts = [(member, Exclusion(f"{rule} finds no step", STATED, tell="warning")) for member in lacking]
        return self._explanation.sift(members, verdicts), self._stated(Clock("rule", "steps"), rule)

    def _own(self, members: list[Member]) -> tuple[list[Member], Clock]:
        settings, explanation = self._settings, self._explanation
        chosen, milestones = self._read(members), _milestones(members)
        if None in chosen.answer.steps or chosen.answer.clock.origin == "epoch":
            # `last` and `best` often have no step of their own, or only a coarser one than the rest.
            for member in (member for member in members if member.name.is_alias):
                member.step = None
            members = drop_repeats(members, explanation) if any(m.step is None for m in members) else members
            chosen = self._read(members)
        if any(member.step is not None for member in members) and not settings.reading.steps:
            is_open_ended = settings.selection.to_step is None
            stepless = [member for member in members if member.step is None and member.found.run]
            finals = [m for m in stepless if is_open_ended and m not in milestones and _is_final(m, members)]
            strays = [member for member in stepless if member not in finals]
            _check_one_unit(members, strays)
            members = explanation.sift(
                members, [(m, Exclusion("it has no step", NAME, tell="warning")) for m in strays]
            )
            chosen = self._read(members) if strays else chosen
        if None in chosen.answer.steps:
            return self._by_position(members), POSITION
        claims_.record(explanation, "the series", "clock", chosen, FLAG)
        if settings.reading.steps_per_epoch and chosen.answer.clock.origin != "epoch":
            explanation.notes.note(f"--steps-per-epoch has no effect, as the clock is {chosen}")
        return members, chosen.answer.clock

    def _read(self, members: list[Member]) -> Claim[Timing]:
        chosen, rival = read_clock([member.stamp for member in members], self._settings.reading.steps_per_epoch)
        for member, step in zip(members, chosen.answer.steps, strict=True):
            member.step = step
        pairs = zip(members, rival.answer.steps, strict=True) if rival else ()
        self.rival = (chosen, rival, {member: step for member, step in pairs if step is not None}) if rival else None
        return chosen

    def _by_position(self, members: list[Member]) -> list[Member]:
        """No clock covers every save. Keep the order given, unless it is known or likely to be accidental."""
        settings = self._settings
        unknown = [member for member in members if member.step is None]
        known = [member.step for member in members if member.step is not None]
        is_typed = all(member.found.named for member in members)
        is_deliberate = is_typed and not members[0].found.expanded and known == sorted(known)
        finals = [member for member in unknown if known and _is_final(member, members)]
        is_ordered = len(members) == 1 or len(finals) == len(unknown) == 1 or is_deliberate
        if not is_ordered and not is_typed and settings.is_by_hand:
            raise EmacliError(f"nothing gives the order of {listing(unknown)}, so name the files one by one")
        counts_steps = settings.method.is_timed and settings.method.per != "checkpoint"
        if not settings.reading.steps and settings.needs_order and (not is_ordered or (counts_steps and known)):
            raise EmacliError(
                f"no step is recorded or named for {listing(unknown)}. Say where it is with --step-from, give every "
                "input's step with --steps, or name the files oldest first and add --per checkpoint"
            )
        if finals or known != sorted(known):
            members = sorted(members, key=lambda m: (m in finals, -1 if m.step is None else m.step))
        elif settings.needs_order and _rises_otherwise(members):
            self._explanation.notes.warn("the inputs are taken in the order given, but their names suggest another")
        for position, member in enumerate(members, 1):
            member.step = position
        self.rival = None
        claim = Claim(POSITION, STATED if is_deliberate else NAME, "no clock covers every save")
        claims_.record(self._explanation, "the series", "clock", claim, FLAG)
        return members

    def _check_typed_order(self, members: list[Member]) -> None:
        """A list follows the command line, but the shell's alphabetical order is nobody's intention."""
        typed = sorted(members, key=lambda member: member.positions[0])
        steps = [step for step in read_clock([m.stamp for m in typed], None).chosen.answer.steps if step is not None]
        stated = self._settings.reading.steps or ()
        is_shuffled = steps != sorted(steps) or (not steps and _rises_otherwise(typed))
        if typed[0].found.expanded and is_shuffled and list(stated) == sorted(stated):
            raise EmacliError(
                f"the inputs are in alphabetical order, as the shell's * gives them, and not in the order of their "
                f"steps: {listing(typed, 4)}. Quote the pattern, and --steps or --coefficients will go oldest first"
            )

    def _merged(self, members: list[Member]) -> list[Member]:
        ordered = sorted(members, key=lambda member: member.step or 0)
        same_steps = (list(same) for _, same in groupby(ordered, key=lambda member: member.step))
        return [member for same in same_steps for member in drop_repeats(same, self._explanation)]


def _check_one_unit(members: list[Member], strays: list[Member]) -> None:
    """`epoch_N` beside `step_N` is two series, and nothing says which is meant or how they interleave."""
    counted = [member for member in strays if member.name.is_labelled and not member.name.is_alias]
    timed = [member for member in members if member.step is not None and member.name.is_labelled]
    if len(counted) > 1 and timed:
        raise EmacliError(
            f"{listing(timed, 2)} and {listing(counted, 2)} are not on one clock. "
            f"Name one family of files: {glob_for(timed[0])} or {glob_for(counted[0])}"
        )


def _rises_otherwise(members: list[Member]) -> bool:
    ranks = [rank for rank in name_order(distinct_names([member.place for member in members])) if rank]
    return ranks != sorted(ranks)


def _milestones(members: list[Member]) -> list[Member]:
    """Beside a plain `latest`, a name with a word of its own, such as `last_warmup`, marks the end of a stage only."""
    known = {word for member in members if not member.name.is_alias for word in member.name.words}
    lasts = [member for member in members if member.name.has("newest")]
    qualified = [member for member in lasts if set(member.name.own_words) - known]
    return qualified if len(qualified) < len(lasts) else []


def _is_final(member: Member, members: list[Member]) -> bool:
    """Whether a name without a number marks the end of the run: `last`, `final`, or kohya's bare name."""
    if member.name.is_alias:
        return not member.name.has("best")
    return all(other.place.name.startswith(member.name.text) for other in members if other.step is not None)
