"""Coefficients that make a weighted sum of checkpoints follow a target profile."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from emacli.base.threads import one_blas_thread
from emacli.profiles.curves import Curve, distinct, summing_nodes
from emacli.profiles.inputs import Inputs, Stored
from emacli.profiles.paper import algorithm_3
from emacli.profiles.schedules import Floats, Schedule
from emacli.profiles.simplex import nearest_mixture
from emacli.profiles.stages import LeastSquares

POOR_FIT = 0.25  # a fit error above this gets a warning
ROUNDING = {"bfloat16": 2**-9, "float16": 2**-12, "float32": 2**-25}  # typical relative errors
FEWEST_CELLS = 8  # of a gap between inputs
RANK_TOLERANCE = 1e-7  # directions that the curves tell apart less than this would only amplify rounding


@dataclass(frozen=True)
class Fit:
    """How well it fits is worked out on demand, since for raw weights that takes longer than finding it."""

    coefficients: Floats
    coverage: float  # the share of the profile that falls within the inputs' span
    problem: "Problem"
    target: Callable[[Floats], Floats]  # its cumulative weight, at any steps
    first: float  # the step from which the curves are shown

    @cached_property
    def error(self) -> float:
        """How far the achieved curve is from the target, where the final weights alone score 1."""
        return self.problem.error(self.coefficients, self.target)

    @cached_property
    def times(self) -> Floats:
        return np.linspace(self.first, self.problem.end, 241)

    @property
    def requested(self) -> Floats:
        return self.target(self.times)

    @property
    def achieved(self) -> Floats:
        return self.problem.achieved(self.coefficients, self.times)


def amplified_rounding(coefficients: Floats, dtypes: Collection[str]) -> tuple[str, float] | None:
    """The coarsest of the inputs' types and the factor on its rounding, if that is enough to matter."""
    gain, coarsest = float(np.linalg.norm(coefficients)), next((own for own in ROUNDING if own in dtypes), "float32")
    return (coarsest, gain) if gain > 2.5 and gain * ROUNDING[coarsest] > 1e-3 else None


class Problem:
    """Inputs at ascending `times`: raw weights (None), averages with a known schedule, or means of samples."""

    def __init__(self, times: Sequence[float], stored: Sequence[Stored], start: float = 0) -> None:
        self.times, self.stored, self.start = np.asarray(times, np.float64), stored, start
        self.end = times[-1]
        self._all_raw = not any(stored)

    @cached_property
    def _inputs(self) -> Inputs:
        return Inputs(self.times, self.stored)

    @property
    def _nodes(self) -> Floats:
        return self._quadrature[0]

    @property
    def _weights(self) -> Floats:
        return self._quadrature[1]

    def solve(self, targets: Sequence[Schedule], paper: bool = False, noise: float = 0) -> list[Fit]:
        """Each target's result is the same, to the bit, whichever others come with it.

        `noise` is each input's squared error, in steps of a random walk. It holds the coefficients down.
        """
        if self._all_raw or len(self.times) == 1:
            return [self._fit(target, paper) for target in targets]
        with one_blas_thread():
            closest = None if paper else self._least_squares(noise)
            return [self._fit(target, paper, closest) for target in targets]

    def mixtures(self, targets: Sequence[Schedule]) -> Floats:
        """For each target, the closest coefficients of which none is negative. This is dense, so for few inputs."""
        scale, rows = np.sqrt(self._weights)[:, None], []
        shortfalls = self._inputs.shortfalls(range(len(self.times)), self._nodes)
        with one_blas_thread():
            for target in targets:
                origin = self.start if target.debiased else None
                wanted = Curve(target, self.times, self.start).cumulative(self._nodes, self.end, origin)
                rows.append(nearest_mixture((shortfalls - (1 - wanted)[:, None]) * scale))
        return np.array(rows)

    def squared_size(self, coefficients: Floats) -> float:
        """Of a sum whose coefficients add up to 0, in steps of a random walk."""
        return float(np.sum(self._weights * self.achieved(coefficients, self._nodes) ** 2))

    def achieved(self, coefficients: Floats, t: Floats) -> Floats:
        return self._inputs.achieved(coefficients, t)

    def error(self, coefficients: Floats, target: Callable[[Floats], Floats]) -> float:
        wanted = target(self._nodes)
        miss = np.sum(self._weights * (self.achieved(coefficients, self._nodes) - wanted) ** 2)
        return min(math.sqrt(miss / max(np.sum(self._weights * wanted**2), 1e-300)), 1e6) if miss > 1e-20 else 0.0

    def _fit(self, target: Schedule, paper: bool, closest: Callable[[Floats], Floats] | None = None) -> Fit:
        curve, first = Curve(target, self.times, self.start), self.start
        if self._all_raw and len(self.times) > 1:
            first = max(first, 2 * self.times[0] - self.times[1])  # one gap before the first input
        seeded = paper and self._all_raw
        origin = first if target.debiased and not seeded else None
        wanted = partial(curve.cumulative, end=self.end, origin=origin)
        if len(self.times) == 1:
            coefficients = np.ones(1)
        elif self._all_raw:
            coefficients = self._raw(curve, origin, paper)
        elif closest:
            coefficients = closest(wanted(self._nodes))
        else:
            coefficients = algorithm_3(self.times, [own for own in self.stored if isinstance(own, Schedule)], target)
        coverage = -math.expm1(curve.log(np.array([first]))[0])
        return Fit(coefficients, coverage, self, wanted, min(first, self.times[0]))

    def _raw(self, curve: Curve, origin: float | None, paper: bool) -> Floats:
        """The weights between two checkpoints are taken to lie on the line between them; the paper's jump."""
        shortfall = -np.expm1(curve.log(self.times[:-1])) if paper else curve.mean_shortfall(self.times)
        if origin is not None:
            shortfall /= -math.expm1(curve.log(np.array([origin]))[0])
        return np.maximum(-np.diff(np.concatenate([[1], shortfall, [0]])), 0)

    def _least_squares(self, noise: float) -> Callable[[Floats], Floats]:
        """From a target's cumulative curve to the coefficients that sum to 1 and come closest to it.

        The unknowns are the changes from the newest input alone. Inputs whose curves coincide share their weight.
        """
        count, scale = len(self.times), np.sqrt(self._weights)
        newest = np.eye(1, count, count - 1)[0]
        alone = self.achieved(newest, self._nodes)
        # About the top singular value, or the size of one curve: the cutoff must stay above the QR's own rounding.
        largest = math.sqrt(max(self.squared_size(1 - count * newest) / count, self.end, 1))
        stages = self._inputs.stages(self._nodes, scale)
        factors = LeastSquares(stages, RANK_TOLERANCE * largest, noise, sums_to_zero=True)

        def closest(wanted: Floats) -> Floats:
            older = factors.solve((alone - wanted) * scale, -newest)[:-1]
            return np.append(older, 1 - older.sum())

        return closest

    @cached_property
    def _quadrature(self) -> tuple[Floats, Floats]:
        """Points and weights that stand in for a sum over every step. Curves are steepest just before an input."""
        times = distinct(np.append([0, self.start], self.times))
        begins, ends = times[:-1], times[1:]
        cells = int(np.clip(3000 // len(times), FEWEST_CELLS, 200))
        edges = [times, self._inputs.steps, self.end - np.geomspace(1, max(self.end, 1), 600)]
        edges.append(np.linspace(begins, ends, cells).ravel())
        if self._inputs.schedules:
            rates = np.array([-schedule.log_decay(ends) for schedule in self._inputs.schedules])
            steep = (ends - begins) * rates.max(axis=0) > 1
            far = np.minimum((ends - begins)[steep], 16 / np.maximum(rates.min(axis=0)[steep], 1e-300))
            near = np.minimum(0.5 / rates.max(axis=0)[steep], far)
            edges.append((ends[steep] - np.geomspace(near, far, cells)).ravel())
        cuts = distinct(np.maximum(np.concatenate(edges).round(), 0))
        counts = np.diff(cuts)
        return np.stack(summing_nodes(cuts[:-1], counts), axis=1).ravel(), np.repeat(counts / 2, 2)
