"""The inputs' own cumulative curves, in forms that cost the same for each input however many there are.

A curve is handled as its shortfall `1 - F`, which is 0 from the input's time on. Before any time `T`, the shortfall of
every later input is a constant plus a multiple of the one that its schedule has at `T`.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from emacli.profiles.curves import Curve
from emacli.profiles.samples import Samples
from emacli.profiles.schedules import Floats, Schedule
from emacli.profiles.stages import UNKNOWNS, Stage

Stored = Schedule | Samples | None
TOTAL, CONSTANT, MULTIPLES = 0, 1, 2  # places in the state; a multiple for each schedule


class _Average(NamedTuple):
    """Its shortfall is `-gain * expm1(curve.log(t) - log)`."""

    schedule: int
    log: float
    gain: float = 1.0


class Inputs:
    def __init__(self, times: Floats, stored: Sequence[Stored]) -> None:
        self._times = times
        self._means = {index: own for index, own in enumerate(stored) if isinstance(own, Samples)}
        self._raw = [index for index, own in enumerate(stored) if own is None]
        self._members: dict[Schedule, list[int]] = {}
        for index, own in enumerate(stored):
            if isinstance(own, Schedule):
                self._members.setdefault(own, []).append(index)
        self.schedules = list(self._members)
        self._curves = [Curve(schedule, times) for schedule in self.schedules]
        self._averages: dict[int, _Average] = {}
        for number, (schedule, curve) in enumerate(zip(self.schedules, self._curves, strict=True)):
            members = self._members[schedule]
            logs = curve.log(times[members])
            totals = -np.expm1(curve.log(np.zeros(1)) - logs)
            gains = 1 / np.where(schedule.debiased & (totals > 0), totals, 1)
            for index, log, gain in zip(members, logs.tolist(), gains.tolist(), strict=True):
                self._averages[index] = _Average(number, log, gain)

        # Raw weights and samples are points: each has a step, the input that it belongs to, and a share of that.
        means = self._means.values()
        steps = np.concatenate([times[self._raw], *(own.steps for own in means)])
        counts = [1] * len(self._raw) + [len(own.steps) for own in means]
        order = np.argsort(steps, kind="stable")
        self.steps = steps[order]
        self._owners = np.repeat(np.array([*self._raw, *self._means], int), counts)[order]
        self._shares = np.concatenate([np.ones(len(self._raw)), *(own.weights for own in means)])[order]

    def achieved(self, coefficients: Floats, t: Floats) -> Floats:
        """The cumulative curve of a weighted sum."""
        passed = np.append(0, np.cumsum(self._shares * coefficients[self._owners]))
        achieved: Floats = passed[np.searchsorted(self.steps, t, "right")]
        for members, curve in zip(self._members.values(), self._curves, strict=True):
            _, logs, gains = np.array([self._averages[index] for index in members]).T
            shortfall = _summed_shortfall(coefficients[members] * gains, logs, curve.log(t))
            achieved += coefficients[members].sum() - shortfall
        return achieved

    def shortfalls(self, chosen: range, t: Floats) -> Floats:
        """A column for each of the chosen inputs."""
        logs, columns = [curve.log(t) for curve in self._curves], np.empty((len(chosen), len(t)))
        for row, index in enumerate(chosen):
            if average := self._averages.get(index):
                columns[row] = _shortfall(average, logs[average.schedule])
            elif index in self._means:
                columns[row] = 1 - self._means[index].cumulative(t)
            else:
                columns[row] = t < self._times[index]
        return columns.T

    def stages(self, nodes: Floats, scale: Floats) -> Iterator[Stage]:
        """The shortfalls at ascending `nodes`, each row times its `scale`."""
        begin, first_row = 0.0, 0
        for chosen, end in self._groups():
            rows = slice(first_row, int(np.searchsorted(nodes, end)))
            columns = self.shortfalls(chosen, nodes[rows])
            handover = self._seen_before(begin, [self._averages.get(index) for index in chosen])
            if chosen.stop < len(self._times):
                on_rows, on_handover = self._later(begin, end, nodes[rows])
                columns, handover = np.hstack([columns, on_rows]), np.hstack([handover, on_handover])
            yield Stage(len(chosen), columns * scale[rows, None], handover)
            begin, first_row = end, rows.stop

    def _later(self, begin: float, end: float, t: Floats) -> tuple[Floats, Floats]:
        """What the state at `end` adds to the shortfall at `t`, and to the state at `begin`.

        Its constant acts like raw weights at `end`, and its multiples like averages there, apart from the total.
        """
        averages = [_Average(number, float(curve.log(np.array(end)))) for number, curve in enumerate(self._curves)]
        shortfalls = [_shortfall(own, curve.log(t)) for own, curve in zip(averages, self._curves, strict=True)]
        handover = np.eye(MULTIPLES + len(averages))
        handover[CONSTANT:, CONSTANT:] = self._seen_before(begin, [None, *averages])[CONSTANT:]
        return np.column_stack([np.zeros(len(t)), np.ones(len(t)), *shortfalls]), handover

    def _seen_before(self, time: float, averages: Sequence[_Average | None]) -> Floats:
        """What each of some later inputs adds to the state at `time`. None is an input made of points."""
        logs = [float(curve.log(np.array(time))) for curve in self._curves]
        state = np.zeros((MULTIPLES + len(logs), len(averages)))
        state[TOTAL] = state[CONSTANT] = 1
        for column, average in enumerate(averages):
            if average:
                drop = logs[average.schedule] - average.log
                state[CONSTANT, column] = -average.gain * np.expm1(drop)
                state[MULTIPLES + average.schedule, column] = average.gain * np.exp(drop)
        return state

    def _groups(self) -> Iterator[tuple[range, float]]:
        """The inputs of each stage, and the time at which it ends. No input's samples lie on both sides of that."""
        begins, ends = self._times.copy(), self._times.copy()
        for index, own in self._means.items():
            begins[index], ends[index] = own.steps[0], own.steps[-1]
        begins, ends = np.minimum.accumulate(begins[::-1])[::-1], np.maximum.accumulate(ends)
        first = 0
        for stop in (np.flatnonzero(ends[:-1] <= begins[1:]) + 1).tolist():
            if stop - first >= UNKNOWNS:
                yield range(first, stop), float(ends[stop - 1])
                first = stop
        yield range(first, len(ends)), float(max(ends[-1], self._times[-1]))


def _shortfall(average: _Average, logs: Floats) -> Floats:
    return -average.gain * np.expm1(np.minimum(logs - average.log, 0))


def _summed_shortfall(weights: Floats, ends: Floats, logs: Floats) -> Floats:
    """Of one schedule's averages. `ends` are its curve's logs at their times, and `logs` at the times asked for."""
    drops = np.diff(ends)
    multiples, decays = weights.tolist(), np.exp(-drops).tolist()
    for index in reversed(range(len(decays))):
        multiples[index] += decays[index] * multiples[index + 1]
    constants = np.append(np.cumsum((-np.expm1(-drops) * multiples[1:])[::-1])[::-1], 0)
    following = np.searchsorted(ends[:-1], logs)
    shortfall: Floats = -np.expm1(np.minimum(logs - ends[following], 0))
    return constants[following] + np.array(multiples)[following] * shortfall
