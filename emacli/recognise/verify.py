"""Tests the guesses about a series against its values. A check refuses only on a gross contradiction."""

from itertools import pairwise

import numpy as np

from emacli.base.answers import Change
from emacli.base.errors import EmacliError
from emacli.base.spelling import option
from emacli.profiles.schedules import Floats
from emacli.recognise import values, witnesses
from emacli.recognise.explanation import STRUCTURE, Explanation
from emacli.recognise.members import Member
from emacli.recognise.order import is_alphabetical, may_be_copies

MOST_SAVES, SAVES_BEFORE = 32, 3  # the newest of the selection, and those just before it
RELATED, UNRELATED = 0.8, 0.15  # correlations; weights from another start have 0, give or take 0.03
DETOUR = 4  # a save is this many times farther from both its neighbours than they are from each other
SWAPPED = 1.15  # a true EMA stays below 1
NO_CHECK = Change("as it is, without checking the values", {"no_check": True})


def _or_skip() -> str:
    return f"If that is intended, add {option('no_check', True)}"


def check_one_run(series: list[Member], selected: list[Member], is_stated: bool, explanation: Explanation) -> None:
    """If the user has stated the steps, the files' times are no objection."""
    start, end = series.index(selected[0]), series.index(selected[-1]) + 1
    members = [m for m in series[max(0, start - SAVES_BEFORE) : end][-MOST_SAVES:] if m.terms]
    if len(members) < 3:
        return
    rows = values.path([member.terms[-1].table for member in members])
    if rows is None:
        return
    steps, likeness = np.diff([member.step or 0 for member in members]), witnesses.correlations(rows[:-1], rows[1:])
    hops, skips = (np.linalg.norm(rows[gap:] - rows[:-gap], axis=1) for gap in (1, 2))
    if not is_stated:
        _check_not_overwritten(members, hops)
    detours = np.flatnonzero(np.minimum(hops[:-1], hops[1:]) > DETOUR * skips) + 1

    for at in detours.tolist():  # one alone may be a loss spike, or a restart of the learning rate
        is_alien = max(likeness[at - 1], likeness[at]) < UNRELATED
        if members[at] in selected and (is_alien or at + 1 in detours or at - 1 in detours):
            raise EmacliError(
                f"{members[at]}: its weights are far from those of {members[at - 1]} and {members[at + 1]}, which are "
                f"close to each other, so these are two runs under one naming. Name one run's files. {_or_skip()}",
                NO_CHECK,
            )
    for at in np.flatnonzero(likeness < UNRELATED).tolist():
        # Training moves fastest at first, so only an earlier gap of about this length is a yardstick.
        is_abrupt = ((likeness[:at] > RELATED) & (4 * steps[:at] >= steps[at])).any() or _ends_a_run(
            likeness, at, steps
        )
        # After a jump in the learning rate the next gap is fast too, though not as wide as that to a stranger.
        is_faster = at + 1 < len(likeness) and UNRELATED < likeness[at + 1] < RELATED < likeness[:at].min(initial=1)
        is_faster = is_faster and steps[at + 1] <= 4 * steps[at]
        if is_abrupt and not is_faster and at not in detours and at + 1 not in detours:
            raise EmacliError(
                f"{members[at + 1]}: its weights are unrelated to those of {members[at]} (correlation "
                f"{likeness[at]:.2f}), though the saves before are alike. It is from another run: leave it out. "
                + _or_skip(),
                Change(f"the saves up to {members[at]}", {"to_step": members[at].step}),
                NO_CHECK,
            )
    evidence = f"in a sample of {rows.shape[1]:,} trained values, each save follows from the one before"
    explanation.decided("the series", "number of runs", "1", STRUCTURE, evidence, "--no-check")


def _check_not_overwritten(members: list[Member], hops: Floats) -> None:
    """A second attempt that stopped sooner leaves the first one's later saves in place, and they look the newest."""
    times = [member.written for member in members]
    falls = [at for at, (earlier, later) in enumerate(pairwise(times)) if earlier > later]
    if len(falls) != 1 or falls[0] < 1 or times[-1] >= times[0] or may_be_copies(members):
        return
    (at,), by_time = falls, [member.place.path for member in sorted(members, key=lambda member: member.written)]
    if hops[at] > 1.5 * max([hops[at - 1], *hops[at + 1 : at + 2]]) and not is_alphabetical(by_time):
        raise EmacliError(
            f"{members[at + 1]} was written before {members[at]}, and its weights do not follow from that save. It "
            f"is left over from an earlier attempt. {_or_skip()}",
            Change(f"the later attempt, which ends at {members[at]}", {"to_step": members[at].step}),
            NO_CHECK,
        )


def _ends_a_run(likeness: Floats, at: int, steps: Floats) -> bool:
    """Whether a random walk at the pace of the previous gaps would have stayed related, however long this gap is."""
    if at >= SAVES_BEFORE and (recent := likeness[at - SAVES_BEFORE : at]).min() > RELATED:
        # Several gaps give the pace well enough to need less of a margin. Correlations multiply along a walk.
        span = steps[at - SAVES_BEFORE : at].sum()
        if span > 0 and recent.prod() ** (steps[at] / span) > 2 * UNRELATED:
            return True
    return at > 0 and steps[at - 1] > 0 and (1 - likeness[at - 1]) * steps[at] / steps[at - 1] < 1 - RELATED


def check_not_swapped(series: list[Member], selected: list[Member], explanation: Explanation) -> None:
    """An EMA lags, so it lies nearer to the previous raw weights than the raw weights lie to the previous EMA."""
    members = [member for member in series[: series.index(selected[-1]) + 1] if member.pair][-8:]
    pairs = [member.pair for member in members if member.pair]
    if len(pairs) < 2:
        return
    names = values.moving_names(pairs[-1].first, pairs[-1].second)
    rows = values.trained([table for pair in pairs for table in (pair.first, pair.second)], names)
    if rows is None:
        return
    ratios = witnesses.lag(rows[0::2], rows[1::2])
    raw_at, ema_at = pairs[-1].locations
    if np.median(ratios) > SWAPPED and ratios.min() > (1 if len(ratios) > 1 else 1.5):
        raise EmacliError(
            f"{members[-1]}: {ema_at} is named as the EMA, but by their values it runs ahead of {raw_at}, so the "
            f"trainer swapped them. Take the EMA with {option('source', '.' + raw_at)}, and the raw weights with "
            f"{option('source', '.' + ema_at)}. {_or_skip()}",
            Change(f"the weights that lag, at {raw_at}", {"source": "." + raw_at}),
            Change(f"the weights that run ahead, at {ema_at}", {"source": "." + ema_at}),
        )
    if np.median(ratios) < 0.95:
        evidence = f"its values lag those of {raw_at} (ratio {np.median(ratios):.2f})"
        explanation.decided("the series", "ema set", ema_at, STRUCTURE, evidence, "--no-check")
