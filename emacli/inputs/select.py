"""Chooses the saves of a series that go into the average."""

import math
from itertools import pairwise
from statistics import median

from emacli.base.errors import EmacliError, UsageError
from emacli.base.notes import Notes
from emacli.base.text import listing
from emacli.inputs.reader import Reader
from emacli.manifest import Clock
from emacli.recognise.members import Member
from emacli.recognise.words import direction
from emacli.settings.options import flag
from emacli.settings.records import Selection

LONG_GAP = 3  # times the usual one


def select(members: list[Member], clock: Clock, selection: Selection, reader: Reader, notes: Notes) -> list[Member]:
    if selection.by_step and clock.origin == "position":
        raise EmacliError(f"{flag(selection.by_step[0])} needs steps, but the checkpoints give none. Add --steps")
    low, high = max(selection.start_step or 0, selection.from_step or 0), selection.to_step
    kept = [member for member in members if low <= _step(member) and (high is None or _step(member) <= high)]
    if not kept:
        span = f"{members[0].step:,} to {members[-1].step:,}"
        raise EmacliError(f"no checkpoint lies in the steps asked for; the series runs from {span}")
    if high is not None and _step(kept[-1]) != high:
        notes.note(f"there is no checkpoint at step {high:,}, so the average ends at {kept[-1].step:,}")
    if selection.every:
        steps = [_step(kept[-1])]
        for member in reversed(kept):
            if _step(member) <= steps[-1] - selection.every:
                steps.append(_step(member))
        kept = _at(kept, steps)
    if selection.last:
        # The profiles stored at one step make one checkpoint, even when each has its own file.
        has_profiles = bool(kept[0].traits.sigma_rels or reader.settings.method.stored)
        steps = sorted(set(map(_step, kept)))
        _check_enough("last", selection.last, len(steps) if has_profiles else len(kept), "")
        kept = _at(kept, steps[-selection.last :]) if has_profiles else kept[-selection.last :]
        _warn_of_an_old_best(kept, notes)
    return _best(kept, selection, reader, notes) if selection.best else kept


def _step(member: Member) -> int:
    return member.step or 0


def _at(members: list[Member], steps: list[int]) -> list[Member]:
    wanted = set(steps)
    return [member for member in members if member.step in wanted]


def _check_enough(option: str, count: int, present: int, which: str) -> None:
    if count > present:
        raise EmacliError(
            f"{flag(option)} {count}: only {present} of {count} checkpoints are there{which}. Ask for fewer"
        )


def _warn_of_an_old_best(members: list[Member], notes: Notes) -> None:
    """Rotation keeps the best save however old it is."""
    gaps = [b - a for a, b in pairwise(sorted(set(map(_step, members))))]
    if len(gaps) > 1 and gaps[0] > LONG_GAP * median(gaps[1:]) and gaps[0] > max(gaps[1:]):
        notes.warn(
            f"{members[0]} is {gaps[0]:,} older than the next, where the others are {median(gaps[1:]):,.0f} apart. "
            "If rotation kept it as the best, leave it out with a smaller --last"
        )


def _best(members: list[Member], selection: Selection, reader: Reader, notes: Notes) -> list[Member]:
    count, metric = selection.best or 0, reader.settings.reading.metric or ""
    lower = direction(metric) if selection.minimize is None else selection.minimize
    if lower is None:
        raise UsageError(f"say which way {metric} is better, with --minimize or --maximize")
    scored = [member for member in members if member.metric is not None and math.isfinite(member.metric)]
    if not scored:
        newest = reader.description(members[-1])
        known = listing(newest.facts.likely_metrics(newest.metric_sections), 12) or "none"
        raise EmacliError(f"no checkpoint records or names the metric '{metric}'. Metrics in {members[-1]}: {known}")
    _check_enough("best", count, len(scored), f" with {metric}")
    if len(scored) < len(members):
        notes.note(f"left out checkpoints without {metric}: {listing(m for m in members if m not in scored)}")
    best = set(sorted(scored, key=lambda member: (member.metric or 0) * (-1 if lower else 1))[-count:])  # ties: newer
    notes.note(f"chose the {count} with the {'lowest' if lower else 'highest'} {metric} of {len(scored)}")
    return [member for member in members if member in best]
