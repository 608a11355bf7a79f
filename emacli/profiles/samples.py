"""A weighted mean of the weights at a few steps, which is what a recorder keeps of an interval."""

from dataclasses import dataclass

import numpy as np

from emacli.profiles.schedules import Floats


@dataclass(frozen=True, eq=False)
class Samples:
    steps: Floats  # ascending
    weights: Floats  # they sum to 1

    def cumulative(self, t: Floats) -> Floats:
        return np.append(0, np.cumsum(self.weights))[np.searchsorted(self.steps, t, "right")]
