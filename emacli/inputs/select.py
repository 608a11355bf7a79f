"""Chooses the saves of a series that go into the average."""

import math
from itertools import pairwise
from statistics import median

from emacli.base.answers import MOST_ANSWERS, Change
from emacli.base.errors import EmacliError, UndecidedError, UsageError
from emacli.base.notes import Notes
from emacli.base.spelling import option
from emacli.base.text import listing
from emacli.inputs.reader import Reader
from emacli.inputs.scores import match_log
from emacli.manifest import Clock
from emacli.recognise.members import Member
from emacli.recognise.words import direction
from emacli.settings.records import Selection
from emacli.storage.urls import public

LONG_GAP = 3  # times the usual one


def select(members: list[Member], clock: Clock, selection: Selection, reader: Reader, notes: Notes) -> list[Member]:
    if selection.by_step and clock.origin == "position":
        raise EmacliError(
            f"{option(selection.by_step[0])} needs steps, but the checkpoints give none. Add {option('steps')}"
        )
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
    if not selection.best:
        return kept
    metric = reader.settings.reading.metric or ""
    if selection.metrics:
        return _best_by_log(kept, members, clock, selection, reader, notes)
    scores = {member: member.metric for member in kept if member.metric is not None and math.isfinite(member.metric)}
    if not scores:
        newest = reader.description(kept[-1])
        known = listing(newest.facts.likely_metrics(newest.metric_sections), 12) or "none"
        raise EmacliError(
            f"no checkpoint records or names the metric '{metric}'. "
            f"Metrics in {kept[-1]}: {known}. If a log has the scores, name it with {option('metrics')}"
        )
    return _best(kept, scores, selection, metric, notes)


def _step(member: Member) -> int:
    return member.step or 0


def _at(members: list[Member], steps: list[int]) -> list[Member]:
    wanted = set(steps)
    return [member for member in members if member.step in wanted]


def _check_enough(name: str, count: int, present: int, which: str) -> None:
    if count > present:
        raise EmacliError(
            f"{option(name, count)}: only {present} of {count} checkpoints are there{which}. Ask for fewer",
            *([Change(f"all {present}{which}", {name: present})] if present else []),
        )


def _warn_of_an_old_best(members: list[Member], notes: Notes) -> None:
    """Rotation keeps the best save however old it is."""
    gaps = [b - a for a, b in pairwise(sorted(set(map(_step, members))))]
    if len(gaps) > 1 and gaps[0] > LONG_GAP * median(gaps[1:]) and gaps[0] > max(gaps[1:]):
        notes.warn(
            f"{members[0]} is {gaps[0]:,} older than the next, where the others are {median(gaps[1:]):,.0f} apart. "
            "If rotation kept it as the best, leave it out with a smaller --last"
        )


def _best_by_log(
    kept: list[Member], series: list[Member], clock: Clock, selection: Selection, reader: Reader, notes: Notes
) -> list[Member]:
    """The whole series is matched to the log, as that says more about how each of them counts."""
    reading = reader.settings.reading
    metric, log = reading.metric or "", selection.metrics or ""
    matches = match_log(log, metric, series, clock)
    choices = {match.meaning: _best(kept, match.scores, selection, metric, Notes()) for match in matches}
    if len(set(map(tuple, choices.values()))) > 1:
        dropped = dict.fromkeys(("best", "metric", "metrics", "last", "every"))
        changes = [
            Change(
                f"if {meaning}",
                dropped | ({"steps": ",".join(str(member.step) for member in chosen)} if reading.steps else {}),
                inputs=[member.place.path for member in chosen],
            )
            for meaning, chosen in choices.items()
        ]
        raise UndecidedError(
            f"{public(log)}: the best {selection.best} depend on how its rows match the checkpoints, as either may "
            f"count from 0 or 1, and rows may repeat. Either {'; or '.join(choices)}. Name the checkpoints to use",
            *changes[:MOST_ANSWERS],
        )
    notes.note(f"took {metric} from {public(log)}, where {matches[0].meaning}")
    reader.logged_scores = matches[0].scores
    return _best(kept, matches[0].scores, selection, metric, notes)


def _best(
    members: list[Member], scores: dict[Member, float], selection: Selection, metric: str, notes: Notes
) -> list[Member]:
    count, scored = selection.best or 0, [member for member in members if member in scores]
    lower = direction(metric) if selection.minimize is None else selection.minimize
    if lower is None:
        raise UsageError(f"say {_which_way(metric)}", *_both_ways(metric))
    # Ignite keeps the highest scores, so its users negate their loss. But a likelihood loss may be negative as it is.
    if lower and selection.minimize is None and max(scores.values()) < 0:
        raise UndecidedError(
            f"{metric} is always negative, so it may have been negated. Say {_which_way(metric)}", *_both_ways(metric)
        )
    _check_enough("best", count, len(scored), f" with {metric}")
    if len(scored) < len(members):
        notes.note(f"left out checkpoints without {metric}: {listing(m for m in members if m not in scores)}")
    best = set(sorted(scored, key=lambda member: -scores[member] if lower else scores[member])[-count:])  # ties: newer
    notes.note(f"chose the {count} with the {'lowest' if lower else 'highest'} {metric} of {len(scored)}")
    return [member for member in members if member in best]


def _which_way(metric: str) -> str:
    return f"which way {metric} is better, with {option('minimize', True)} or {option('maximize', True)}"


def _both_ways(metric: str) -> tuple[Change, Change]:
    return Change(f"the lowest {metric}", {"minimize": True}), Change(f"the highest {metric}", {"maximize": True})
