"""Coefficients that make a weighted sum of checkpoints follow a target profile."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from emacli.base.threads import one_blas_thread
from emacli.profiles.curves import Curve, summing_nodes
from emacli.profiles.samples import Samples
from emacli.profiles.schedules import Floats, Schedule
from emacli.profiles.simplex import nearest_mixture

ROUNDING = {"bfloat16": 2**-9, "float16": 2**-12, "float32": 2**-25}  # typical relative errors
BLOCK_ROWS = 2048
RANK_TOLERANCE = 1e-7  # directions that the curves tell apart less than this would only amplify rounding


@dataclass(frozen=True)
class Fit:
    coefficients: Floats
    error: float  # how far the achieved curve is from the target, where the final weights alone score 1
    coverage: float  # the share of the profile that falls within the inputs' span
    times: Floats
    requested: Floats
    achieved: Floats


def amplified_rounding(coefficients: Floats, dtypes: Collection[str]) -> tuple[str, float] | None:
    """The coarsest of the inputs' types and the factor on its rounding, if that is enough to matter."""
    gain, coarsest = float(np.linalg.norm(coefficients)), next((own for own in ROUNDING if own in dtypes), "float32")
    return (coarsest, gain) if gain > 2.5 and gain * ROUNDING[coarsest] > 1e-3 else None


class Problem:
    """Inputs at ascending `times`: raw weights (None), averages with a known schedule, or means of samples."""

    def __init__(self, times: Sequence[float], stored: Sequence[Schedule | Samples | None], start: float = 0) -> None:
        self.times, self.stored, self.start = np.asarray(times, np.float64), stored, start
        self.end = times[-1]
        self._curves = {own: Curve(own, times) for own in set(stored) if isinstance(own, Schedule)}
        self._sampled = {index: own for index, own in enumerate(stored) if isinstance(own, Samples)}
        self._all_raw = not any(stored)
        self._nodes, self._weights = self._samples()

    def solve(self, targets: Sequence[Schedule], paper: bool = False, noise: float = 0) -> list[Fit]:
        """Each target's result is the same, to the bit, whichever others come with it.

        `noise` is each input's squared error, in steps of a random walk. It holds the coefficients down.
        """
        curves = [Curve(target, list(self.times), self.start) for target in targets]
        first = self.start
        if self._all_raw and len(self.times) > 1:
            first = max(first, 2 * self.times[0] - self.times[1])  # one gap before the first input
        seeded = paper and self._all_raw
        origins = [first if target.debiased and not seeded else None for target in targets]
        wanted = [curve.cumulative(self._nodes, self.end, c) for curve, c in zip(curves, origins, strict=True)]
        if len(self.times) == 1:
            solutions = [np.ones(1) for _ in targets]
        elif self._all_raw:
            solutions = [self._raw(curve, c, paper) for curve, c in zip(curves, origins, strict=True)]
        else:
            with one_blas_thread():
                solutions = [self._algorithm_3(t) for t in targets] if paper else self._least_squares(wanted, noise)
        fits = []
        for curve, origin, target, coefficients in zip(curves, origins, wanted, solutions, strict=True):
            miss = np.sum(self._weights * (self.achieved(coefficients, self._nodes) - target) ** 2)
            error = math.sqrt(miss / max(np.sum(self._weights * target**2), 1e-300)) if miss > 1e-20 else 0.0
            shown = np.linspace(min(first, self.times[0]), self.end, 241)
            coverage = -math.expm1(curve.log(np.array([first]))[0])
            requested = curve.cumulative(shown, self.end, origin)
            fits.append(
                Fit(coefficients, min(error, 1e6), coverage, shown, requested, self.achieved(coefficients, shown))
            )
        return fits

    def mixtures(self, targets: Sequence[Schedule]) -> Floats:
        """For each target, the closest coefficients of which none is negative."""
        columns, scale, rows = self._columns(self._nodes), np.sqrt(self._weights)[:, None], []
        with one_blas_thread():
            for target in targets:
                origin = self.start if target.debiased else None
                wanted = Curve(target, list(self.times), self.start).cumulative(self._nodes, self.end, origin)
                rows.append(nearest_mixture((columns - wanted[:, None]) * scale))
        return np.array(rows)

    def squared_size(self, coefficients: Floats) -> float:
        """Of a sum whose coefficients add up to 0, in steps of a random walk."""
        return float(np.sum(self._weights * self.achieved(coefficients, self._nodes) ** 2))

    def achieved(self, coefficients: Floats, t: Floats) -> Floats:
        if self._all_raw:
            return np.append(0, np.cumsum(coefficients))[np.searchsorted(self.times, t, "right")]
        blocks = range(0, len(t), BLOCK_ROWS)
        return np.concatenate([np.zeros(0), *(self._columns(t[at : at + BLOCK_ROWS]) @ coefficients for at in blocks)])

    def _raw(self, curve: Curve, origin: float | None, paper: bool) -> Floats:
        """The weights between two checkpoints are taken to lie on the line between them; the paper's jump."""
        shortfall = -np.expm1(curve.log(self.times[:-1])) if paper else curve.mean_shortfall(self.times)
        if origin is not None:
            shortfall /= -math.expm1(curve.log(np.array([origin]))[0])
        return np.maximum(-np.diff(np.concatenate([[1], shortfall, [0]])), 0)

    def _columns(self, t: Floats) -> Floats:
        """Each input's own cumulative weight at times `t`."""
        columns = (t[:, None] >= self.times).astype(np.float64)
        for schedule, curve in self._curves.items():
            mine = [i for i, stored in enumerate(self.stored) if stored == schedule]
            ends = curve.log(self.times[mine])
            shortfall = -np.expm1(np.minimum(curve.log(t)[:, None] - ends, 0))
            if schedule.debiased:
                shortfall /= -np.expm1(curve.log(np.zeros(1)) - ends)
            columns[:, mine] = 1 - shortfall
        for index, samples in self._sampled.items():
            columns[:, index] = samples.cumulative(t)
        return columns

    def _samples(self) -> tuple[Floats, Floats]:
        """Points and weights that stand in for a sum over every step. Curves are steepest just before an input."""
        ends = np.array(sorted({0, self.start, *self.times}))
        cells = int(np.clip(3000 // len(ends), 3, 200))
        edges = [ends, self.end - np.geomspace(1, max(self.end, 1), 600)]
        edges += [samples.steps for samples in self._sampled.values()]
        for begin, end in pairwise(ends):
            edges.append(np.linspace(begin, end, cells))
            rates = [-schedule.log_decay(np.array([end]))[0] for schedule in self._curves]
            if rates and (end - begin) * max(rates) > 1:
                far = min(end - begin, 16 / max(min(rates), 1e-300))
                edges.append(end - np.geomspace(min(0.5 / max(rates), far), far, cells))
        cuts = np.sort(np.maximum(np.concatenate(edges).round(), 0))
        cuts = cuts[np.append(True, np.diff(cuts) > 0)]
        counts = np.diff(cuts)
        return np.stack(summing_nodes(cuts[:-1], counts), axis=1).ravel(), np.repeat(counts / 2, 2)

    def _least_squares(self, wanted: list[Floats], noise: float) -> list[Floats]:
        """Minimise the squared gap between the cumulative curves, with coefficients that sum to 1.

        The newest input is subtracted from the rest to meet that constraint. QR runs over blocks of rows to bound
        memory, and the normal equations are avoided since dense snapshots make them ill-conditioned.
        """
        triangle = np.zeros((0, len(self.times) - 1))
        projected = [np.zeros(0) for _ in wanted]
        for at in range(0, len(self._nodes), BLOCK_ROWS):
            rows = slice(at, at + BLOCK_ROWS)
            scale, columns = np.sqrt(self._weights[rows]), self._columns(self._nodes[rows])
            newest = columns[:, -1]
            basis, triangle = np.linalg.qr(np.vstack([triangle, (columns[:, :-1] - newest[:, None]) * scale[:, None]]))
            projected = [
                np.append(done, (target[rows] - newest) * scale) @ basis
                for done, target in zip(projected, wanted, strict=True)
            ]
        if noise:  # a row for each coefficient, of which the newest is 1 less the others
            count, size = len(self.times) - 1, math.sqrt(noise)
            basis, triangle = np.linalg.qr(np.vstack([triangle, size * np.eye(count), np.full(count, size)]))
            projected = [np.concatenate([done, np.zeros(count), [size]]) @ basis for done in projected]
        left, singular, right = np.linalg.svd(triangle, full_matrices=False)
        inverse = np.divide(1, singular, out=np.zeros_like(singular), where=singular > RANK_TOLERANCE * singular[0])
        older = [(target @ left * inverse) @ right for target in projected]
        return [np.append(coefficients, 1 - coefficients.sum()) for coefficients in older]

    def _algorithm_3(self, target: Schedule) -> Floats:
        """Karras et al., Algorithm 3: match the densities of power functions. Normalised, as in EDM2."""
        times = np.append(self.times, self.end)
        schedules = [own for own in (*self.stored, target) if isinstance(own, Schedule)]
        gammas = np.array([((own.gamma or 0) + 1) / own.every - 1 for own in schedules], np.float64)
        ratio = np.minimum.outer(times, times) / np.maximum.outer(times, times)
        exponent = np.where(np.less.outer(times, times), gammas[None, :], gammas[:, None])
        products = np.outer(gammas + 1, gammas + 1) * ratio**exponent
        products /= (np.add.outer(gammas, gammas) + 1) * np.maximum.outer(times, times)
        solution: Floats = np.linalg.lstsq(products[:-1, :-1], products[:-1, -1], rcond=1e-15)[0]
        return solution / solution.sum()
