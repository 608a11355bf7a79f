"""Cumulative weight `F(t) = d(t+1) * ... * d(T)`, in time and memory that barely grow with `T`."""

import math

import numpy as np

from emacli.profiles.schedules import Floats, Schedule

# Knots are this far apart, relative to the time so far, and `log F` is taken as linear between them.
# That is exact for a constant decay and for the first 5,000 steps, and within about 1e-7 otherwise.
SPACING = 2e-4


def summing_nodes(first: Floats, count: Floats) -> tuple[Floats, Floats]:
    """Two points whose mean value is the mean over `count` integers from `first`, for any cubic."""
    middle, reach = first + (count - 1) / 2, np.sqrt((count**2 - 1) / 12)
    return middle - reach, middle + reach


def distinct(values: Floats) -> Floats:
    """In ascending order. `np.unique` would import all of `numpy.ma`."""
    values = np.sort(values)
    return values[np.append(True, np.diff(values) > 0)]


class Curve:
    """A schedule that starts at `start`, seen from the last of `times`."""

    def __init__(self, schedule: Schedule, times: Floats, start: float = 0) -> None:
        self.start, self._last_update = start, schedule.last_update
        length = max(times.max() - start, 1)
        exact = np.arange(min(length, 1 / SPACING) + 1)
        spread = np.exp(np.arange(-math.log(SPACING), math.log(length), SPACING)).round()
        marks = np.maximum(schedule.last_update(times) - start, 0)
        knots = distinct(np.concatenate([exact, spread, marks]))
        counts = np.diff(knots)
        self._slopes = -sum(map(schedule.log_decay, summing_nodes(knots[:-1] + 1, counts))) / 2
        self._knots = knots + start
        # Summed from the end, so that the steps that carry the weight lose no precision to a long past.
        self._logs = -np.append(np.cumsum((self._slopes * counts)[::-1])[::-1], 0)

    def log(self, t: Floats) -> Floats:
        return np.interp(self._last_update(t), self._knots, self._logs)

    def mean_shortfall(self, times: Floats) -> Floats:
        """The mean of `1 - F` over steps `times[i] .. times[i+1] - 1`. The times must be knots."""
        counts, slopes = np.diff(self._knots), np.maximum(self._slopes, 1e-300)
        with np.errstate(divide="ignore"):
            series = np.log(np.expm1(-counts * slopes) / (counts * np.expm1(-slopes)))
        below_last = np.where(counts * slopes < 1e-5, -(counts - 1) * slopes / 2, series)
        sums = -counts * np.expm1(self._logs[1:] - slopes + below_last)
        edges = np.searchsorted(self._knots, times)
        return np.add.reduceat(sums[: edges[-1]], edges[:-1]) / np.diff(times)

    def cumulative(self, t: Floats, end: float, origin: float | None) -> Floats:
        """`F` as seen from `end`, and rescaled to be 0 at `origin` if that is given."""
        at_end, at_origin = self.log(np.array([end, end if origin is None else origin]))
        shortfall = -np.expm1(np.minimum(self.log(t) - at_end, 0))
        if at_origin < at_end:
            shortfall /= -math.expm1(at_origin - at_end)
        return np.where(t < self.start, 0, np.maximum(1 - shortfall, 0))
