"""Cuts a job into tasks, each one slab of the output, and prepares its readers and arithmetic."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator

import numpy as np

from emacli.dtypes import FLOAT32, FLOAT64, DType
from emacli.engine.columns import Column, irregular_entries
from emacli.engine.kernel import SMALLEST_SLABS, Arithmetic, Sizes
from emacli.plan.jobs import Job
from emacli.plan.tensors import Entry
from emacli.records import Shape, Sharded
from emacli.storage.checksums import Ledger

MOST_TENSORS = 2048  # in one task, which bounds the memory of their statistics


class Work:
    """A job, with its tensors laid end to end. Positions count elements."""

    def __init__(
        self, job: Job, entries: list[Entry], supported: Collection[DType], sizes: Sizes, ledger: Ledger
    ) -> None:
        self.job = job
        self.entries = [entries[index] for index in job.entries]
        self.parts = job.dtype.size // job.dtype.real.size  # a complex number is summed as two real ones
        self.arithmetic = None if job.coefficients is None else _arithmetic(job, supported)
        element = self.arithmetic.dtype.size * self.parts if self.arithmetic else job.dtype.size
        self.capacity = max(1, sizes.slab // element)
        self._longest_row = SMALLEST_SLABS // sizes.outputs  # not the real slab: all ranks must walk a tensor alike
        self.offsets = np.cumsum([0, *(math.prod(entry.shape) for entry in self.entries)], dtype=np.int64)
        self.starts: list[int] = self.offsets.tolist()
        self.walks = [entry.order and self._walk(position, entry) for position, entry in enumerate(self.entries)]
        odd = {table.layout: rows for table, rows in zip(job.tables, job.rows, strict=True)}
        odd = {layout: irregular_entries(layout, rows, self.walks) for layout, rows in odd.items()}
        self.columns = [
            Column(table, rows, dtype, self.offsets, self.walks, odd[table.layout], ledger)
            for table, rows, dtype in zip(job.tables, job.rows, job.dtypes, strict=True)
        ]

    def _walk(self, position: int, entry: Entry) -> Shape | None:
        """Summing in the order of storage means transposing once, for the output, and not once per input."""
        pairs = zip(self.job.tables, self.job.rows, strict=True)
        flat = any(
            isinstance(t := table.special[rows[position]], Sharded) and t.flat for table, rows in pairs if table.special
        )
        fits = entry.row_length * max(entry.dtype.size, 4 * self.parts) <= self._longest_row
        return entry.order if entry.keep_order or (fits and not flat) else None

    def is_transposed(self, position: int) -> bool:
        return self.walks[position] is not None and not self.entries[position].keep_order

    def boundary(self, at: int) -> int:
        """The last place up to `at` where the job can be cut. Only whole rows can be transposed back."""
        position = bisect_left(self.starts, at) - 1
        if at and self.is_transposed(position):
            at -= (at - self.starts[position]) % self.entries[position].row_length
        return at

    def tasks(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        while start < end:
            crowded = self.starts[min(bisect_right(self.starts, start) + MOST_TENSORS, len(self.entries))]
            stop = self.boundary(min(start + self.capacity, crowded, end))
            position = bisect_left(self.starts, stop) - 1
            if self.is_transposed(position) and start < self.starts[position] and stop < self.starts[position + 1]:
                stop = self.starts[position]  # a tensor that fits in one slab is transposed in one go
            yield start, stop
            start = stop

    def overlapping(self, start: int, stop: int) -> range:
        return range(bisect_right(self.starts, start) - 1, bisect_left(self.starts, stop))


def _arithmetic(job: Job, supported: Collection[DType]) -> Arithmetic:
    assert job.coefficients is not None
    *dtypes, dtype = (d.real if d.real in supported else FLOAT32 for d in (*job.dtypes, job.dtype))
    precision = FLOAT64 if FLOAT64 in (*dtypes, dtype) else FLOAT32
    totals = job.coefficients.sum(axis=1)
    totals[np.abs(totals - 1) < 1e-9] = 1  # so that a constant stays exactly itself
    weights = np.ascontiguousarray(job.coefficients[:, :-1].T, precision.numpy)
    return Arithmetic(dtypes, dtype, precision, weights, totals.astype(precision.numpy))
