"""What the values of a stored average say about its decay, and whether a schedule agrees with them.

Over the gap between two saves, `ema[i] = a * ema[i-1] + b * raw[i-1] + (1-a-b) * raw[i]` and noise. For weights that
drift like a random walk, `a` is the product of the decays over the gap, and `a + b` is the mean of `F` over it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emacli.profiles.schedules import Floats, Schedule

GROSS, GROSS_FROM_LITTLE = 1.35, 1.7  # factors on a gap's renewed share; the second for few gaps or no raw weights
MOST_PULL = 0.9  # from here on the weights only jitter, and any short average looks like a long one
CELLS = 16  # of a gap, in each of which the decay is taken as constant


class Sample(NamedTuple):
    """One tensor's values at a save."""

    average: Floats
    raw: Floats  # or another average, where no raw weights were saved
    rounding: float  # the squared error that storing both has added, over all values


class Reading(NamedTuple):
    renewed: float  # 1 - a
    error: float  # of that, from noise and rounding
    caught_up: float  # 1 - a - b
    pull: float  # of the weights back to their old average, from 0 to 1. It shrinks `renewed` by at most that share


@dataclass(frozen=True)
class Evidence:
    """A reading for each of some gaps, oldest first."""

    begins: Floats
    ends: Floats
    renewed: Floats
    error: Floats
    caught_up: Floats
    pull: Floats
    has_raw: bool

    @property
    def estimate(self) -> Floats:
        """Of each gap's renewed share. In real runs, about half of the bias that the pull allows is there."""
        return np.clip(self.renewed / np.sqrt(1 - self.pull), 1e-12, 1)

    def expected(self, schedule: Schedule) -> tuple[Floats, Floats]:
        """`renewed` and `caught_up`, if the schedule is true."""
        edges = np.linspace(schedule.last_update(self.begins), schedule.last_update(self.ends), CELLS + 1)
        drops = -schedule.log_decay((edges[1:] + edges[:-1] + 1) / 2) * np.diff(edges, axis=0)
        if schedule.debiased:
            totals = -np.expm1(schedule.log_decay(edges + 1) * edges)
            drops += np.diff(np.log(totals.clip(1e-300)), axis=0)
        drops = drops.clip(1e-300)
        after = np.cumsum(drops[::-1], axis=0)[::-1] - drops
        return -np.expm1(-drops.sum(axis=0)), 1 - np.mean(np.exp(-after) * -np.expm1(-drops) / drops, axis=0)

    def contradicts(self, schedule: Schedule) -> bool:
        """Whether most gaps, or the newest four, are grossly off after allowing for all that can bias them."""
        expected, gross = (
            self.expected(schedule)[0],
            GROSS if self.has_raw and len(self.ends) > 2 else GROSS_FROM_LITTLE,
        )
        least = np.minimum(self.renewed, 1) - 3 * self.error
        most = np.where(self.pull < MOST_PULL, (self.renewed + 3 * self.error) / (1 - self.pull), 1)
        is_off = (expected * gross < least) | (expected > most * gross)
        return bool(is_off.mean() > 0.5 or is_off[-4:].all())

    def misses(self, schedule: Schedule) -> tuple[Floats, Floats]:
        """How far each gap's two readings are from the schedule, in units of what real runs scatter by."""
        renewed, caught_up = (share.clip(1e-12) for share in self.expected(schedule))
        scatter = (0.02 if self.has_raw else 0.06) + 0.08 * self.estimate**4  # a short average sees the path's bends
        doubt = scatter + self.error / self.estimate - np.log1p(-self.pull) / 3
        seen = self.caught_up.clip(1e-12) / (1 - self.pull) ** 0.4
        return np.log(renewed / self.estimate) / doubt, np.log(caught_up / seen) / (
            doubt + (0.2 if self.has_raw else 9)
        )

    def loss(self, schedule: Schedule) -> float:
        """A squared distance that one odd gap, such as a restart, cannot dominate."""
        return float(sum(4 * np.log1p(miss**2 / 4).sum() for miss in self.misses(schedule)))


def read_gap(before: Sample, after: Sample, later_raw: Floats | None) -> Reading | None:
    """None if the values cannot tell: the old average must lie off the line between the raw weights."""
    if _dot(after.average - after.raw, after.average - after.raw) == 0:
        return Reading(1, 0, 1, 0)  # it is still a plain copy
    move, lead = after.raw - before.raw, before.raw - before.average
    off_line = _without(lead, move)
    size, rounding = _dot(off_line, off_line), before.rounding + after.rounding
    if size <= 4 * rounding or _dot(move, move) <= 4 * rounding:
        return None
    change = after.average - before.average
    renewed = _dot(change, off_line) / size
    rest = change - renewed * lead
    noise = _without(rest, move)
    # Rounding blurs the lead, and also the move, so that some of the move's effect is taken for the lead's.
    blur = rounding / size * (1 + abs(_dot(change, move) * _dot(lead, move)) / _dot(move, move) ** 2) / 3
    error = math.sqrt(_dot(noise, noise) / size / np.count_nonzero(move)) + blur
    # The same fit with raw weights in the new average's place would give 0 for a random walk.
    towards = -lead if later_raw is None else _without(-lead, later_raw - before.raw)
    pull = _dot(move, towards) / max(_dot(towards, towards), 1e-300)
    return Reading(renewed, error, _dot(rest, move) / _dot(move, move), min(max(pull, 0), MOST_PULL))


def combine(gaps: Sequence[tuple[float, float, list[Reading]]], has_raw: bool) -> Evidence | None:
    """Each gap has a reading per tensor. The median ignores a buffer that follows other rules."""
    rows = []
    for begin, end, readings in gaps:
        if readings:
            renewed, error, caught_up, pull = np.median(readings, axis=0)
            rows.append((begin, end, renewed, error, caught_up, pull))
    if not rows:
        return None
    begins, ends, renewed, error, caught_up, pull = np.array(rows, np.float64).T
    return Evidence(begins, ends, renewed, error, caught_up, pull, has_raw)


def _dot(a: Floats, b: Floats) -> float:
    return float((a * b).sum())  # BLAS would sum in another order with each thread count


def _without(values: Floats, direction: Floats) -> Floats:
    return values - direction * (_dot(values, direction) / max(_dot(direction, direction), 1e-300))
