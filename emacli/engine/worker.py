"""One thread's loop body: fill a slab of each output, check it, and hand it to the sink."""

import threading
from dataclasses import dataclass, field

import numpy as np

from emacli.base.errors import BadValuesError
from emacli.engine import faults
from emacli.engine.arithmetic import Tally
from emacli.engine.devices import Machine
from emacli.engine.kernel import Halt, Kernel, Slabs
from emacli.engine.pace import Pace
from emacli.engine.sinks import Sink
from emacli.engine.stretch import Stretch
from emacli.profiles.schedules import Floats
from emacli.tensors import floats
from emacli.tensors.gather import Bytes

PENDING_STATISTICS = 1024
FIRST_SLAB = 1 << 16


@dataclass
class Shared:
    machine: Machine
    sink: Sink
    tally: Tally
    strict: bool
    bytes_read: int = 0
    halt: Halt = field(default_factory=Halt)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Worker:
    def __init__(self, shared: Shared, is_waiting: bool) -> None:
        self._shared, self._sizes = shared, shared.machine.sizes
        self._kernel: Kernel | None = None  # a plain copy needs none
        self._copied = np.empty(self._sizes.slab + 16, np.uint8)
        self._found: list[tuple[list[int], Floats, Floats]] = []  # statistics that the tally lacks
        self.pace = Pace(shared.machine.cores, is_waiting)

    @property
    def appetite(self) -> int:
        """The next slab's size. A small first one tests the storage, and slow storage needs many at once."""
        if self.pace.is_waiting:
            return min(self._sizes.slab, self._sizes.scratch // 2)
        return self._sizes.slab if self.pace.slabs else min(self._sizes.slab, FIRST_SLAB)

    def run(self, stretch: Stretch, start: int, stop: int) -> None:
        if stretch.arithmetic is None:
            with self.pace:
                stretch.read(0, start, stop, self._copied)
            slabs = [self._copied] * self._sizes.outputs
        else:
            slabs = self._average(stretch, start, stop)
        if self._shared.halt:  # after a stalled read, the call may be long over
            return
        self._shared.sink.is_touched = True
        self._shared.sink.write(stretch, start, stop, slabs)
        with self._shared.lock:
            self._shared.bytes_read += (stop - start) * stretch.job.bytes_per_element

    def _add_up(self) -> None:
        """In batches, since a slab's reads push NumPy out of the cache, and its calls then hold the GIL for long."""
        tally = self._shared.tally
        with self._shared.lock:
            while self._found:
                indices, stats, distances = self._found.pop()
                tally.stats[indices] += stats
                tally.distances[:] += distances

    def close(self) -> None:
        self._add_up()
        if self._kernel:
            self._kernel.close()

    def _average(self, stretch: Stretch, start: int, stop: int) -> Slabs:
        job, shared = stretch.job, self._shared
        assert stretch.arithmetic
        self._kernel = self._kernel or shared.machine.kernel(self._sizes, shared.halt)
        self._kernel.prepare(stretch, self.pace.is_waiting)
        with self.pace:
            slabs, stats, distances, is_ordinary = self._kernel.average(stretch, start, stop)
        tensors = stretch.overlapping(start, stop)
        if shared.strict and not is_ordinary and (fault := faults.first_fault(job, stats)) is not None:
            raise _explain(stretch, tensors[fault], start, stop)
        if job.averaged:
            self._found.append((stretch.indices[tensors.start : tensors.stop], stats.copy(), distances.copy()))
            if len(self._found) * stats.size > PENDING_STATISTICS:
                self._add_up()
        if stretch.arithmetic.dtype is not job.dtype.real:
            return [_narrowed(stretch, start, stop, slab) for slab in slabs]
        return slabs


def _narrowed(stretch: Stretch, start: int, stop: int, slab: Bytes) -> Bytes:
    """Round float32 results to a type that the kernel lacks."""
    dtype = stretch.job.dtype
    reals = dtype.size // dtype.real.size
    values = slab[: 4 * (stop - start) * reals].view(np.float32)
    data = floats.encode(values, dtype.real)
    overflows = np.flatnonzero(np.isfinite(values) & ~np.isfinite(floats.decode(data, dtype.real)))
    if len(overflows):
        at = start + int(overflows[0]) // reals
        raise _explain(stretch, stretch.overlapping(at, at + 1)[0], at, at + 1)
    return data


def _explain(stretch: Stretch, position: int, start: int, stop: int) -> BadValuesError:
    def read(index: int, start: int, stop: int, out: Bytes) -> None:
        stretch.columns[index].read(start, stop, out)

    start, stop = max(start, stretch.starts[position]), min(stop, stretch.starts[position + 1])
    return faults.explain(stretch.job, stretch.entries[position], read, start, stop)
