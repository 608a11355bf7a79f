"""The CPU kernel."""

import numpy as np
from numpy.typing import NDArray

from emacli.engine import codegen
from emacli.engine.codegen import LANES
from emacli.engine.kernel import Arithmetic, Read, Sizes, Stat
from emacli.gather import Bytes
from emacli.profiles.schedules import Floats

PADDING = 8 * LANES + 64  # also keeps rows from mapping to the same cache sets


def _buffer(rows: int, size: int) -> Bytes:
    stride = -(-size // 64) * 64 + PADDING
    memory = np.empty(rows * stride + 64, np.uint8)
    skip = -memory.ctypes.data % 64
    return memory[skip : skip + rows * stride].reshape(rows, stride)


class CpuKernel:
    def __init__(self, sizes: Sizes) -> None:
        self.slabs = _buffer(sizes.outputs, sizes.slab)
        self._rows = _buffer(1 + sizes.rows, sizes.block)
        self._sums = _buffer(sizes.outputs, sizes.block)

    def average(self, arithmetic: Arithmetic, read: Read, bounds: NDArray[np.int64], at: int) -> tuple[Floats, Floats]:
        *dtypes, reference = arithmetic.dtypes
        precision, weights, outputs, count = arithmetic.precision, arithmetic.weights, len(self.slabs), int(bounds[-1])
        rows, refs, sums = list(self._rows), self._rows.ctypes.data, self._sums.ctypes.data
        row_stride, sum_stride = self._rows.strides[0], self._sums.strides[0]
        distances = np.zeros((len(dtypes), LANES), weights.dtype)
        weights_at, distances_at = weights.ctypes.data, distances.ctypes.data

        read(len(dtypes), rows[0])
        if not dtypes:
            self._sums[:, : (count + LANES) * precision.size] = 0
        first = 0
        for index, dtype in enumerate(dtypes):
            waiting = 1 + index - first
            read(index, rows[waiting])
            if waiting == len(rows) - 1 or index + 1 == len(dtypes) or dtypes[index + 1] is not dtype:
                codegen.fold(dtype, reference, precision, waiting, outputs)(
                    *(count, refs + row_stride, row_stride, refs),
                    *(weights_at + first * outputs * precision.size, sums, sum_stride),
                    *(distances_at + first * LANES * precision.size, first),
                )
                first = index + 1

        stats = np.empty((outputs, len(bounds) - 1, len(Stat), LANES), weights.dtype)
        finish = codegen.finish(reference, arithmetic.dtype, precision)
        totals, slabs, bounds_at, stats_at = (a.ctypes.data for a in (arithmetic.totals, self.slabs, bounds, stats))
        for k in range(outputs):
            finish(
                *(refs, sums + k * sum_stride, totals + k * precision.size, slabs + k * self.slabs.strides[0] + at),
                *(bounds_at, len(bounds) - 1, stats_at + k * stats.strides[0]),
            )
        return stats.sum(axis=3, dtype=np.float64), distances.sum(axis=1, dtype=np.float64)
