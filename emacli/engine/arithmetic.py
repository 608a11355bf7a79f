"""What every kernel computes. For each output k, with `ref` the last input:

    round(total[k] * ref + sum_i weights[i, k] * (x_i - ref))

in that order, with separate multiplies and adds. Equal values have a difference of 0, even infinite ones, so they come
out bit-identical. Nothing depends on how the elements are cut into blocks.
"""

from collections.abc import Collection
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emacli.plan.jobs import Job
from emacli.plan.plan import Plan
from emacli.profiles.schedules import Floats
from emacli.tensors.dtypes import FLOAT32, FLOAT64, DType

SENTINEL = 1e15  # larger values are masks, not weights, and are left out of the norms


class Stat(IntEnum):
    """Per tensor and output. The first four are sums of squares, and the rest are counts."""

    NEWEST = 0
    RESULT = 1
    DISTANCE = 2  # from the newest input to the result
    INTENDED = 3  # the same, before rounding
    MOVED = 4  # values that the average changes
    CHANGED = 5  # those that still differ after rounding
    NON_FINITE = 6  # in the newest input
    INVALID = 7  # results that are NaN or infinite, except an infinity that all inputs share
    OVERFLOW = 8  # results that only rounding made infinite


@dataclass(frozen=True)
class Tally:
    """What a run learns on the way. Tallies of parts of a run add up."""

    stats: Floats  # entries by outputs by `Stat`
    distances: Floats  # squared, from each input that was read to the last

    @staticmethod
    def zeros(plan: Plan) -> "Tally":
        inputs = max((len(job.tables) for job in plan.jobs if job.averaged), default=1)
        return Tally(np.zeros((len(plan.entries), plan.outputs, len(Stat))), np.zeros(inputs - 1))

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.stats + other.stats, self.distances + other.distances)


@dataclass(frozen=True, eq=False)
class Arithmetic:
    dtypes: list[DType]  # of the inputs; real types that the kernel supports
    dtype: DType  # of the outputs
    precision: DType  # of the sum
    reals: int  # per element: a complex number is summed as two
    weights: NDArray[Any]  # inputs but the last, by outputs
    totals: NDArray[Any]


def arithmetic_of(job: Job, supported: Collection[DType]) -> Arithmetic | None:
    """None for a plain copy. Types that the kernel lacks pass through it as float32."""
    if job.coefficients is None:
        return None
    *dtypes, dtype = (d.real if d.real in supported else FLOAT32 for d in (*job.dtypes, job.dtype))
    precision = FLOAT64 if FLOAT64 in (*dtypes, dtype) else FLOAT32
    totals = job.coefficients.sum(axis=1)
    totals[np.abs(totals - 1) < 1e-9] = 1  # so that a constant stays exactly itself
    weights = np.ascontiguousarray(job.coefficients[:, :-1].T, precision.numpy)
    reals = job.dtype.size // job.dtype.real.size
    return Arithmetic(dtypes, dtype, precision, reals, weights, totals.astype(precision.numpy))
