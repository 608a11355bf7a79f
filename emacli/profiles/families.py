"""Finds the schedule that explains a stored average's values."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from emacli.profiles.measure import Evidence
from emacli.profiles.schedules import WARMUPS, Schedule, stored_schedule, warmup_of

USUAL_DECAY = 0.9999  # the cap of nearly every ramp, which a short run never reaches
INTERVALS = (1, 2, 3, 4, 5, 8, 10, 16, 20, 25, 32, 40, 50, 64, 100, 128, 200, 250, 500, 1000)
# What a candidate's loss must gain on that of a known schedule. They keep a plain answer unless the values object.
COST_OF_A_GUESS, COST_OF_A_RAMP, COST_OF_A_CAP = 6, 3, 3
CONSTANT = Schedule(debiased=False)


def likeliest(evidence: Evidence | None, known: Sequence[Schedule]) -> Schedule:
    """The first, unless the values clearly prefer another."""
    if evidence is None:
        return known[0]
    allowed = [schedule for schedule in known if not evidence.contradicts(schedule)] or known[:1]
    return min(allowed, key=lambda schedule: evidence.loss(schedule) + COST_OF_A_GUESS * (schedule != known[0]))


def with_best_interval(evidence: Evidence, schedule: Schedule) -> Schedule:
    return min((replace(schedule, every=every) for every in INTERVALS), key=evidence.loss)


def measured(evidence: Evidence, known: Sequence[Schedule] = (), shapes: Sequence[Schedule] = ()) -> Schedule:
    """A known schedule, or one of `shapes` with a fitted decay, or else each gap's own decay.

    Without `shapes`, a constant, a power function and each trainer's ramp are tried.
    """
    candidates = [(0, schedule) for schedule in known] + [*_fitted(evidence, shapes)]
    _, best = min(candidates, key=lambda pair: evidence.loss(pair[1]) + pair[0])
    misses = np.abs(evidence.misses(best)[0])
    if np.mean(misses > 4) <= 0.2 and not evidence.contradicts(best):
        return best
    # A share near 1 says only that the average is short.
    rates = -np.log1p(-evidence.estimate.clip(max=0.99)) / (evidence.ends - evidence.begins)
    return replace(CONSTANT, by_gap=tuple(zip(evidence.ends.tolist(), map(_rounded, rates), strict=True)))


def _fitted(evidence: Evidence, shapes: Sequence[Schedule]) -> Iterator[tuple[int, Schedule]]:
    ramps = [*map(warmup_of, WARMUPS), warmup_of("timm", power=0.75), warmup_of("ema-pytorch", every=1)]
    for shape in shapes or (CONSTANT, Schedule(), *(stored_schedule(CONSTANT, ramp) for ramp in ramps)):
        cost = COST_OF_A_GUESS + COST_OF_A_RAMP * (shape != CONSTANT)
        if shape.warmup:
            yield cost, replace(shape, rate=-math.log(USUAL_DECAY))

        def capped(momentum: float, shape: Schedule = shape) -> Schedule:
            return replace(shape, rate=-math.log1p(-momentum))

        yield cost + COST_OF_A_CAP * bool(shape.warmup), _search(evidence, capped, 1e-11, 0.5)
    if not shapes:
        power = _search(evidence, lambda exponent: replace(CONSTANT, gamma=exponent - 1), 1e-3, 1e4)
        yield COST_OF_A_GUESS + COST_OF_A_RAMP + COST_OF_A_CAP, power


def _search(evidence: Evidence, family: Callable[[float], Schedule], low: float, high: float) -> Schedule:
    """On finer and finer grids, to three digits. The loss may be flat or have several dips."""
    for count in (40, 9, 9, 9, 9):
        grid = [_rounded(value) for value in np.geomspace(low, high, count)]
        at = int(np.argmin([evidence.loss(family(value)) for value in grid]))
        low, high = grid[max(at - 1, 0)], grid[min(at + 1, count - 1)]
    return family(grid[at])


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
