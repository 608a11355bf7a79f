"""One thread's loop body: fill a slab of each output, block by block, and write it."""

import threading
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from emacli.engine import floats
from emacli.engine.kernel import Kernel, Sizes, Stat
from emacli.engine.tasks import Work
from emacli.engine.transpose import Spills, transpose
from emacli.errors import EmacliError
from emacli.gather import Bytes
from emacli.outputs.layout import OutputLayout
from emacli.profiles.schedules import Floats
from emacli.storage.checksums import contribution
from emacli.storage.sinks import Sinks


@dataclass
class Tally:
    """What a run learns on the way. Tallies of parts of a run add up."""

    stats: Floats  # outputs by entries by `Stat`
    distances: Floats  # squared, from each input that was read to the last
    crcs: NDArray[np.int64]  # outputs by entries

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.stats + other.stats, self.distances + other.distances, self.crcs ^ other.crcs)


@dataclass
class Shared:
    layouts: list[OutputLayout]
    paths: list[list[Path]]  # of each output's files
    sinks: Sinks
    spills: Spills
    tally: Tally
    strict: bool
    bytes_read: int = 0
    stop: threading.Event = field(default_factory=threading.Event)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Worker:
    def __init__(self, kernel: Kernel, sizes: Sizes, shared: Shared) -> None:
        self._kernel, self._sizes, self._shared = kernel, sizes, shared

    def run(self, work: Work, start: int, stop: int) -> None:
        job, slabs = work.job, self._kernel.slabs
        if work.arithmetic is None:
            work.columns[0].read(start, stop, slabs[0])
            self._count(work, stop - start)
            results = [slabs[0]] * len(slabs)
        else:
            step = max(1, self._sizes.block // (work.arithmetic.precision.size * work.parts))
            for begin in range(start, stop, step):
                if self._shared.stop.is_set():
                    return
                self._average(work, begin, min(stop, begin + step), begin - start)
            results = list(slabs)
            if work.arithmetic.dtype is not job.dtype.real:
                results = [self._narrowed(work, start, stop, slab) for slab in slabs]
        for output, result in enumerate(results[: len(self._shared.layouts)]):
            self._write(work, start, stop, output, result)

    def _count(self, work: Work, elements: int) -> None:
        with self._shared.lock:
            self._shared.bytes_read += elements * sum(dtype.size for dtype in work.job.dtypes)

    def _average(self, work: Work, start: int, stop: int, done: int) -> None:
        job, arithmetic, shared = work.job, work.arithmetic, self._shared
        assert arithmetic

        def read(index: int, out: Bytes) -> None:
            work.columns[index].read(start, stop, out)
            if arithmetic.dtypes[index] is not job.dtypes[index].real:
                values = floats.decode(out[: (stop - start) * job.dtypes[index].size], job.dtypes[index].real)
                out[: 4 * len(values)].view(np.float32)[:] = values.astype(np.float32)

        span = work.overlapping(start, stop)
        bounds = (work.offsets[span.start : span.stop + 1] - start) * work.parts
        bounds[0], bounds[-1] = 0, (stop - start) * work.parts
        stats, distances = self._kernel.average(arithmetic, read, bounds, done * work.parts * arithmetic.dtype.size)
        faults = stats[:, :, Stat.INVALID if job.averaged else Stat.OVERFLOW]
        if shared.strict and faults.any():
            raise _explain(work, span[int(np.flatnonzero(faults.any(axis=0))[0])], start, stop)
        self._count(work, stop - start)
        if job.averaged:
            with shared.lock:
                shared.tally.stats[:, job.entries[span.start : span.stop]] += stats
                shared.tally.distances += distances

    def _narrowed(self, work: Work, start: int, stop: int, slab: Bytes) -> Bytes:
        values = slab[: 4 * (stop - start) * work.parts].view(np.float32)
        data = floats.encode(values, work.job.dtype.real)
        overflows = np.flatnonzero(np.isfinite(values) & ~np.isfinite(floats.decode(data, work.job.dtype.real)))
        if len(overflows):
            at = start + int(overflows[0]) // work.parts
            raise _explain(work, work.overlapping(at, at + 1)[0], at, at + 1)
        return data

    def _write(self, work: Work, start: int, stop: int, output: int, slab: Bytes) -> None:
        """Tensors that are neighbours in the file go out in one call."""
        shared, layout, size = self._shared, self._shared.layouts[output], work.job.dtype.size
        paths, view = shared.paths[output], slab.data
        file, offset, begin, end = 0, 0, 0, 0  # the write that is being extended
        crcs = []
        for position in work.overlapping(start, stop):
            index, first, last = work.job.entries[position], work.starts[position], work.starts[position + 1]
            low, high = max(first, start), min(last, stop)
            at, until, within = (low - start) * size, (high - start) * size, (low - first) * size
            if (order := work.walks[position]) and work.is_transposed(position):
                if work.arithmetic or not output:  # the outputs of a plain copy share one slab
                    transpose(work.entries[position], slab[at:until])
                if order[0] and high - low < last - first:
                    shared.spills.write(output, index, low - first, view[at:until])
                    continue
            if layout.needs_crcs:
                crcs.append((index, contribution(view[at:until], (last - high) * size)))
            for number, base in layout.places[index]:
                if number != file or at != end or base + within != offset + end - begin:
                    if end > begin:
                        shared.sinks.write(paths[file], offset, view[begin:end])
                    file, offset, begin = number, base + within, at
                end = until
        if end > begin:
            shared.sinks.write(paths[file], offset, view[begin:end])
        with shared.lock:
            for index, crc in crcs:
                shared.tally.crcs[output, index] ^= crc


def _explain(work: Work, position: int, start: int, stop: int) -> EmacliError:
    """Name the input that made a result NaN or infinite."""
    job, entry = work.job, work.entries[position]
    start, stop = max(start, work.starts[position]), min(stop, work.starts[position + 1])

    def values(index: int) -> Floats:
        data = np.empty((stop - start) * job.dtypes[index].size, np.uint8)
        work.columns[index].read(start, stop, data)
        with np.errstate(invalid="ignore"):
            return floats.decode(data, job.dtypes[index].real).astype(np.float64)

    def file(index: int) -> str:
        return job.tables[index].file_of(job.rows[index][position])

    newest, largest = values(-1), 0.0
    for index in range(len(job.tables)):
        own = values(index)
        differing = (own != newest) & job.averaged
        for culprit, found in ((index, own), (-1, newest)):
            if len(bad := found[differing & ~np.isfinite(found)]):
                return EmacliError(
                    f"{file(culprit)}: '{entry.source_name}' holds {'NaN' if np.isnan(bad[0]) else 'an infinity'}, "
                    "where a finite weight was expected. Leave that checkpoint out, or take the tensor from the "
                    "newest input with --copy"
                )
        largest = max(largest, np.abs(own[np.isfinite(own)]).max(initial=0))
    return EmacliError(
        f"{file(-1)}: '{entry.source_name}' overflows {entry.dtype}: its inputs reach {largest:.6g}. "
        "Use a wider type, such as --dtype float32"
    )
