"""The one interface between the stream and the arithmetic.

For each output k, with `ref` the last input, a kernel computes

    round(total[k] * ref + sum_i weights[i, k] * (x_i - ref))

in that order, with separate multiplies and adds. Equal values have a difference of 0, even infinite ones, so they come
out bit-identical. Nothing depends on how the elements are cut into blocks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from emacli.dtypes import DType
from emacli.gather import Bytes
from emacli.profiles.schedules import Floats

SENTINEL = 1e15  # larger values are masks, not weights, and are left out of the norms
SMALLEST_SLABS = 1 << 20  # bytes, over all outputs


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


@dataclass(frozen=True, eq=False)
class Arithmetic:
    dtypes: list[DType]  # of the inputs; real types that the kernel supports
    dtype: DType  # of the outputs
    precision: DType  # of the sum
    weights: NDArray[Any]  # inputs but the last, by outputs
    totals: NDArray[Any]


@dataclass(frozen=True)
class Sizes:
    outputs: int
    block: int  # bytes that one call sums of each input, in the precision of the sum
    slab: int  # bytes of each output that are written at once
    rows: int  # inputs that are read ahead of the arithmetic


Read = Callable[[int, Bytes], None]  # fills a buffer with the current block of one input


class Kernel(Protocol):
    """Belongs to one thread, and owns the buffers that it reads into."""

    slabs: Bytes  # outputs by bytes

    def average(self, arithmetic: Arithmetic, read: Read, bounds: NDArray[np.int64], at: int) -> tuple[Floats, Floats]:
        """Sum `bounds[-1]` values into the slabs from byte `at`.

        `bounds` starts at 0 and cuts the block into tensors. Returns the statistics (outputs by tensors by `Stat`) and
        each input's squared distance to the last.
        """
        ...
