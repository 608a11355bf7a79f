"""Cuts a job into stretches of tensors, and each stretch into slabs.

Readers and open files are prepared a stretch at a time, so their number does not grow with the model.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np

from emacli.engine.arithmetic import Arithmetic, Stat
from emacli.engine.columns import Column, Windows, irregular_entries
from emacli.engine.file_order import Cut, Preloaded, cut_by_bands, neighbours
from emacli.plan.jobs import Job
from emacli.plan.tensors import Entry
from emacli.storage.checksums import Ledger
from emacli.storage.descriptors import Descriptors
from emacli.tensors import floats
from emacli.tensors.gather import Bytes
from emacli.tensors.preload import Preload, returnable
from emacli.tensors.records import Shape, Sharded
from emacli.tensors.table import Indices

SMALLEST_SLABS = 1 << 20  # bytes, over all outputs
MOST_CELLS = 1 << 16  # a stretch's tensors, times the inputs and statistics of each
MOST_BYTES = 1 << 30  # of a stretch's output
FIRST_BYTES = 32 << 20  # where finding the pieces of tensors takes time, stretches start small and double


class Share(NamedTuple):
    """The elements that one process computes of each of a job's tensors."""

    lows: Indices
    highs: Indices


class Part(NamedTuple):
    """What a slab holds of one tensor, in elements."""

    index: int  # type: ignore[assignment]  # of the entry in the plan
    entry: Entry
    walk: Shape | None  # the order of dimensions in which the elements come
    start: int  # in the tensor
    at: int  # in the slab
    length: int


def cut(job: Job, share: Share, outputs: int, preloaded: Preloaded) -> Iterator[Cut]:
    wanted = np.flatnonzero(share.highs > share.lows)
    whole = Cut(wanted, share.lows[wanted], share.highs[wanted])
    most_tensors = max(1, MOST_CELLS // (len(job.tables) + outputs * len(Stat)))
    for group in neighbours(job, whole) if preloaded else [whole]:
        is_preloaded = np.array([position in preloaded for position in group.positions.tolist()], bool)
        yield from _cut_by_tensors(job, group.part(np.flatnonzero(~is_preloaded)), most_tensors)
        for bands in cut_by_bands(group.part(np.flatnonzero(is_preloaded)), preloaded):
            yield from (bands.part(slice(at, at + most_tensors)) for at in range(0, len(bands.positions), most_tensors))


def _cut_by_tensors(job: Job, whole: Cut, most_tensors: int) -> Iterator[Cut]:
    ends = np.cumsum(whole.highs - whole.lows) * job.dtype.size
    first, size = 0, FIRST_BYTES if any(table.special for table in job.tables) else MOST_BYTES
    while first < len(ends):
        filled = int(np.searchsorted(ends, size + (ends[first - 1] if first else 0))) + 1
        last = min(filled, first + most_tensors)
        yield whole.part(slice(first, last))
        first, size = last, min(2 * size, MOST_BYTES)


class Stretch:
    """Parts of some of a job's tensors, laid end to end. Positions count elements."""

    def __init__(
        self,
        job: Job,
        arithmetic: Arithmetic | None,
        entries: list[Entry],
        covered: Cut,
        preloaded: Preloaded,
        outputs: int,
        ledger: Ledger,
    ) -> None:
        positions, lows, highs = covered
        self.job, self.arithmetic = job, arithmetic
        self.indices: list[int] = [job.entries[position] for position in positions.tolist()]
        self.entries = [entries[index] for index in self.indices]
        self.rows = [rows[positions] for rows in job.rows]
        self.offsets = np.append(0, np.cumsum(highs - lows))
        self.starts: list[int] = self.offsets.tolist()
        # A tensor may come again where the positions start over. No slab holds it twice, so none goes past there.
        self._barriers = [*self.offsets[1:-1][np.diff(positions) <= 0].tolist(), self.starts[-1]]
        self.mostly_through_python = True
        self._element_size = arithmetic.dtype.size * arithmetic.reals if arithmetic else job.dtype.size
        self._skips, self._indices = lows, np.array(self.indices)
        self._longest_row = SMALLEST_SLABS // outputs  # not the real slab: all ranks must walk a tensor alike
        self._walks = [entry.order and self._walk(position, entry) for position, entry in enumerate(self.entries)]
        self._is_row_major = np.array([not walk for walk in self._walks])

        windows = Windows(self.offsets, lows, self._walks)
        layouts = {table.layout: rows for table, rows in zip(job.tables, self.rows, strict=True)}
        irregular = {layout: irregular_entries(layout, rows, self._walks) for layout, rows in layouts.items()}
        small = [preloaded[position] for position in positions.tolist() if position in preloaded]  # all or none
        width = -(-self.starts[-1] * max(dtype.size for dtype in job.dtypes) // 64) * 64
        memory = returnable(width * len(job.tables)) if small else np.empty(0, np.uint8)
        self.columns = [
            Column(
                table, rows, windows, irregular[table.layout], ledger, [own[n] for own in small], memory[n * width :]
            )
            for n, (table, rows) in enumerate(zip(job.tables, self.rows, strict=True))
        ]
        self.preload = Preload(want for column in self.columns for want in column.wants())

    def reweighed(self, job: Job, arithmetic: Arithmetic | None, read: Sequence[int]) -> "Stretch":
        """The same elements, for a job that sums only the inputs in `read`."""
        stretch = copy(self)
        stretch.job, stretch.arithmetic = job, arithmetic
        stretch.rows, stretch.columns = [self.rows[index] for index in read], [self.columns[index] for index in read]
        return stretch

    def _walk(self, position: int, entry: Entry) -> Shape | None:
        """Summing in the order of storage means transposing once, for the output, and not once per input."""
        pairs = zip(self.job.tables, self.rows, strict=True)
        flat = any(
            isinstance(t := table.special[rows[position]], Sharded) and t.flat for table, rows in pairs if table.special
        )
        fits = entry.row_length * max(entry.dtype.size, 4 if entry.dtype.kind != "complex" else 8) <= self._longest_row
        return entry.order if entry.keep_order or (fits and not flat) else None

    def open_handles(self, descriptors: Descriptors, with_crcs: bool) -> None:
        """For generated code, which reads only the types that it also sums."""
        if self.arithmetic:
            kinds = zip(self.columns, self.job.dtypes, self.arithmetic.dtypes, strict=True)
            direct = sum(column.open_handles(descriptors, with_crcs) for column, own, read in kinds if own.real is read)
            self.mostly_through_python = direct < 0.9 * self.starts[-1] * len(self.columns)

    def close(self, descriptors: Descriptors) -> None:
        for column in self.columns:
            if self.arithmetic:
                column.close_handles(descriptors)
        self.columns = []  # an idle thread may keep the stretch, and must not keep what was read for it

    def read(self, index: int, start: int, stop: int, out: Bytes) -> None:
        """One input's elements, in the type that the kernel sums."""
        self.columns[index].read(start, stop, out)
        stored = self.job.dtypes[index]
        if self.arithmetic and self.arithmetic.dtypes[index] is not stored.real:
            values = floats.decode(out[: (stop - start) * stored.size], stored.real)
            out[: 4 * len(values)].view(np.float32)[:] = values.astype(np.float32)

    def slab_end(self, start: int, size: int) -> int:
        """For at most `size` bytes of the result, or one row: only whole rows can be transposed back."""
        stop = min(start + max(1, size // self._element_size), self._barriers[bisect_right(self._barriers, start)])
        position = bisect_left(self.starts, stop) - 1
        first, entry = self.starts[position], self.entries[position]
        if not self._walks[position] or entry.keep_order or stop == self.starts[position + 1]:
            return stop
        if start < first:  # a tensor that fits in one slab is transposed in one go
            return first
        return max(start + entry.row_length, stop - (stop - first) % entry.row_length)

    def overlapping(self, start: int, stop: int) -> range:
        return range(bisect_right(self.starts, start) - 1, bisect_left(self.starts, stop))

    def ranges(self, start: int, stop: int) -> tuple[Indices, Indices, Indices, Indices, np.ndarray]:
        """Of all `parts` at once: `index`, `start`, `at` and `length`, and whether they come in row-major order."""
        tensors = self.overlapping(start, stop)
        which = slice(tensors.start, tensors.stop)
        bounds = self.offsets[tensors.start : tensors.stop + 1].copy()
        bounds[0], bounds[-1] = start, stop
        lows = bounds[:-1]
        starts = self._skips[which] + lows - self.offsets[which]
        return self._indices[which], starts, lows - start, bounds[1:] - lows, self._is_row_major[which]

    def parts(self, start: int, stop: int) -> Iterator[Part]:
        starts = self.starts
        for position in self.overlapping(start, stop):
            low, high = max(starts[position], start), min(starts[position + 1], stop)
            within = self._skips.item(position) + low - starts[position]
            yield Part(
                self.indices[position], self.entries[position], self._walks[position], within, low - start, high - low
            )
