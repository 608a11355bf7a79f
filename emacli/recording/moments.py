"""The arithmetic of one interval, apart from the tensors.

Three running means are kept. The first is of the samples. Every few samples, the other two each take in the first, in
proportion to the count so far and to its square. That weighs the samples by a falling line and by a parabola, at
half the cost of three means of the samples, and the interval can end at any step.
"""

from dataclasses import dataclass, field

import numpy as np

from emacli.profiles.schedules import Floats

FOLDS = 12  # in a whole interval, about


@dataclass
class Moments:
    """The weights of the samples in each stored term, with the mean added back. Each list sums to 1."""

    terms: dict[str, Floats]
    slope: float  # of the parabola; the curvature is what is left without it


@dataclass
class Interval:
    first: int  # step
    stride: int  # samples between two folds
    steps: list[int] = field(default_factory=list)

    def add(self, step: int) -> list[float]:
        """The share that the newcomer gets in each mean that takes one in now."""
        self.steps.append(step)
        count = len(self.steps)
        if count % self.stride:
            return [1 / count]
        folds = count // self.stride
        return [1 / count, 2 / (folds + 1), 6 * folds / ((folds + 1) * (2 * folds + 1))]

    def moments(self) -> Moments:
        count = len(self.steps)
        mean, counts = np.full(count, 1 / count), np.arange(1.0, count + 1)
        if count <= self.stride:
            return Moments({"mean": mean}, 0)
        is_fold = counts % self.stride == 0
        line, parabola = (np.cumsum((is_fold * counts**power)[::-1])[::-1] for power in (0, 1))
        line, parabola = line / line.sum() - mean, parabola / parabola.sum() - mean
        slope = float(parabola @ line / (line @ line))
        terms = {"mean": mean, "trend": mean - line}
        if count > 2 * self.stride:
            terms["curvature"] = mean + parabola - slope * line
        return Moments(terms, slope)
