"""Finds the schedule that explains a stored average's values."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from emacli.profiles.measure import Evidence
from emacli.profiles.schedules import Schedule, stored_schedule, warmup_of

USUAL_DECAY = 0.9999  # the cap of nearly every ramp, which a short run never reaches
RAMPS = (
    "diffusers",
    "timm",
    "ema-pytorch",
    "mmengine",
    "ultralytics",
)  # latent-diffusion's is diffusers', a step ahead
INTERVALS = (1, 2, 3, 4, 5, 8, 10, 16, 20, 25, 32, 40, 50, 64, 100, 128, 200, 250, 500, 1000)
# What each choice adds to a candidate's loss. They keep the plain answer unless the values object.
COST_OF_A_GUESS, COST_OF_A_DIGIT, COST_OF_A_RARITY = 6, 2, 3
# A lag, as a share of the gap. Below it the values cannot tell, and to guess too short is far worse than too long.
SHORTEST = 0.1
CONSTANT = Schedule(debiased=False)


def likeliest(evidence: Evidence | None, known: Sequence[Schedule]) -> Schedule:
    """The first, unless the values clearly prefer another."""
    if evidence is None:
        return known[0]
    allowed = [schedule for schedule in known if not evidence.contradicts(schedule)] or known[:1]
    return min(allowed, key=lambda schedule: evidence.loss(schedule) + COST_OF_A_GUESS * (schedule != known[0]))


def with_best_interval(evidence: Evidence, schedule: Schedule) -> Schedule:
    spaced = [replace(schedule, every=every) for every in INTERVALS]
    return min(spaced, key=lambda own: evidence.loss(own) + COST_OF_A_RARITY * (own.every not in (1, 10, 100)))


def measured(evidence: Evidence, known: Sequence[Schedule] = (), shapes: Sequence[Schedule] = ()) -> Schedule:
    """A known schedule, or one of `shapes` with a fitted decay, or else each gap's own decay.

    Without `shapes`, a constant, a power function and each trainer's ramp are tried.
    """
    candidates = [(0, own) for own in known] + [(COST_OF_A_GUESS + c, own) for c, own in _fitted(evidence, shapes)]
    _, best = min(candidates, key=lambda pair: evidence.loss(pair[1]) + pair[0])
    misses = np.abs(evidence.misses(best)[0])
    if np.mean(misses > 4) <= 0.2 and not evidence.contradicts(best):
        return best
    # A share near 1 says only that the average is short.
    rates = -np.log1p(-evidence.estimate.clip(max=0.99)) / (evidence.ends - evidence.begins)
    return replace(CONSTANT, by_gap=tuple(zip(evidence.ends.tolist(), map(_rounded, rates), strict=True)))


def is_rough(evidence: Evidence, schedule: Schedule) -> bool:
    """Whether the average is so short, for the gaps, that the values say little about it."""
    return _lag(evidence, schedule) < 3 * SHORTEST


def _lag(evidence: Evidence, schedule: Schedule) -> float:
    return 1 - float(evidence.expected(schedule)[1].min())


def _fitted(evidence: Evidence, shapes: Sequence[Schedule]) -> Iterator[tuple[int, Schedule]]:
    """Candidates and their costs. People choose round decays, and 0.99899 for 0.999 can triple the error."""
    usual = [CONSTANT, *(stored_schedule(CONSTANT, warmup_of(name)) for name in RAMPS)]
    changed = (warmup_of("timm", power=0.75), warmup_of("ema-pytorch", every=1))
    rare = [] if shapes else [replace(CONSTANT, debiased=True), *(stored_schedule(CONSTANT, own) for own in changed)]
    for shape in [*(shapes or usual), *rare]:
        cost = COST_OF_A_RARITY * (shape in rare)
        if shape.warmup:
            yield cost - 1, replace(shape, rate=-math.log(USUAL_DECAY))
            cost += COST_OF_A_RARITY

        def capped(momentum: float, shape: Schedule = shape) -> Schedule:
            return replace(shape, rate=-math.log1p(-momentum))

        yield from ((cost + own, capped(momentum)) for own, momentum in _search(evidence, capped, 1e-11, 0.5))

    def power(exponent: float) -> Schedule:
        return replace(CONSTANT, gamma=exponent - 1)

    for cost, exponent in () if shapes else _search(evidence, power, 1e-3, 1e4):
        yield 2 * COST_OF_A_RARITY + cost, power(exponent)


def _search(
    evidence: Evidence, family: Callable[[float], Schedule], low: float, high: float
) -> list[tuple[int, float]]:
    """The best value to one, two and three digits, with their costs. The loss may be flat or have several dips."""

    def loss(value: float) -> float:
        return evidence.loss(family(value)) if _lag(evidence, family(value)) >= SHORTEST else math.inf

    for count in (30, 7, 7, 7, 7, 7):
        grid = np.geomspace(low, high, count).tolist()
        at = int(np.argmin(list(map(loss, grid))))
        low, high = grid[max(at - 1, 0)], grid[min(at + 1, count - 1)]
    return [(COST_OF_A_DIGIT * (digits - 1), _rounded(grid[at], digits)) for digits in (1, 2, 3)]


def _rounded(value: float, digits: int = 3) -> float:
    return float(f"{value:.{digits}g}")
