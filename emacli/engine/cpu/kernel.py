"""Owns a thread's buffers, and describes each stretch to the generated code."""

import ctypes
from itertools import groupby

import numpy as np

from emacli.engine.arithmetic import Arithmetic, Stat
from emacli.engine.cpu import sums, walk
from emacli.engine.cpu.builder import converts_float16
from emacli.engine.kernel import Halt, Halted, Sizes, Sums
from emacli.engine.stretch import MOST_CELLS, Stretch
from emacli.tensors.dtypes import FLOAT16, DType
from emacli.tensors.gather import Bytes

CACHE_BYTES = 768 << 10  # a block's inputs and sums should stay in a core's own cache
GROUP_SIZE = 8  # inputs per pass over the sums
PADDING = 16 * sums.LANES + 64  # also keeps rows from mapping to the same cache sets


def supported_dtypes() -> set[DType]:
    return set(sums.SCALARS) - (set() if converts_float16() else {FLOAT16})


def _stride(size: int) -> int:
    return -(-size // 64) * 64 + PADDING


def _buffer(size: int) -> Bytes:
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]


class CpuKernel:
    def __init__(self, sizes: Sizes, halt: Halt) -> None:
        self._sizes = sizes
        # One allocation, large enough for NumPy to ask for huge pages.
        slabs_size = sizes.outputs * _stride(sizes.slab)
        memory = _buffer(slabs_size + sizes.scratch + (1 + GROUP_SIZE + sizes.outputs) * _stride(64 + 16))
        self._slabs, self._scratch = list(memory[:slabs_size].reshape(sizes.outputs, -1)), memory[slabs_size:]
        self._row_list = np.zeros(GROUP_SIZE, np.int64)
        self._stats = np.empty((MOST_CELLS // (sizes.outputs * len(Stat)), sizes.outputs, len(Stat)))
        self._failure: BaseException | None = None
        self._stretch: Stretch | None = None
        self._slow_reads = False
        self._careful: Stretch | None = None  # the last that held more than ordinary weights
        self._python_read = walk.PythonRead(self._read)
        self._slab = np.zeros(1, walk.SLAB)
        self._slab_at, self._walk = self._slab.ctypes.data, walk.walk().call
        self._set(
            outputs=sizes.outputs,
            slabs=memory,
            slab_stride=_stride(sizes.slab),
            rows=self._scratch,
            row_list=self._row_list,
            stats=self._stats,
            checks_crcs=1,
            halt=ctypes.addressof(halt),
            fetch=walk.fetch().address,
            python_read=ctypes.cast(self._python_read, ctypes.c_void_p).value or 0,
            **walk.library_calls(),
        )

    def prepare(self, stretch: Stretch, slow_reads: bool) -> None:
        if stretch is not self._stretch or slow_reads != self._slow_reads:
            self._stretch, self._slow_reads = stretch, slow_reads
            self._describe(stretch)

    def average(self, stretch: Stretch, start: int, stop: int) -> Sums:
        tensors = stretch.overlapping(start, stop)
        if self._run(start, stop, tensors) == walk.UNUSUAL and stretch is not self._careful:
            self._careful = stretch
            self._describe(stretch)
            self._set(checks_crcs=0)  # these bytes have been counted
            self._run(start, stop, tensors)
            self._set(checks_crcs=1)
        return Sums(self._slabs, self._stats[: len(tensors)], self._distances, stretch is not self._careful)

    def _run(self, start: int, stop: int, tensors: range) -> int:
        outcome = self._walk(self._slab_at, start, stop, tensors.start, len(tensors))
        if outcome == walk.STOPPED:
            raise self._failure or Halted
        return outcome

    def close(self) -> None:
        del self._python_read  # it refers to this object, and would keep the buffers until a collection

    def _describe(self, stretch: Stretch) -> None:
        arithmetic, outputs, careful = stretch.arithmetic, self._sizes.outputs, stretch is self._careful
        assert arithmetic
        # Where each read costs a wait or a call into Python, long reads matter more than the cache does.
        long_reads = self._slow_reads or stretch.mostly_through_python
        group_size = min(GROUP_SIZE, outputs) if long_reads else GROUP_SIZE
        element_sizes = [dtype.size * arithmetic.reals for dtype in arithmetic.dtypes]
        rows, sum_size = min(1 + group_size, len(element_sizes)), arithmetic.precision.size * arithmetic.reals
        per_element = rows * max(element_sizes) + outputs * sum_size
        budget = self._sizes.scratch if long_reads else min(self._sizes.scratch, CACHE_BYTES * -(-outputs // 4))
        length = max(1, budget // per_element)
        length = length & -1024 or length
        row_stride = _stride(length * max(element_sizes))

        cursors = [(i, size, stretch.columns[i].runs_address, 0) for i, size in enumerate(element_sizes)]
        self._cursors = np.array(cursors, walk.CURSOR)  # a thread's tasks go forwards, and so do these
        self._groups = np.array(_groups(arithmetic, group_size, outputs, careful), walk.GROUP)
        self._distances = np.empty(len(cursors) - 1)
        self._set(
            block_length=length,
            reals=arithmetic.reals,
            sum_size=arithmetic.precision.size,
            out_size=arithmetic.dtype.size,
            inputs=len(cursors),
            cursors=self._cursors,
            groups=self._groups,
            groups_end=self._groups.ctypes.data + self._groups.nbytes,
            weights=arithmetic.weights,
            totals=arithmetic.totals,
            bounds=stretch.offsets,
            row_stride=row_stride,
            sums=self._scratch.ctypes.data + rows * row_stride,
            sum_stride=_stride(length * sum_size),
            distances=self._distances,
            finish=sums.finish(arithmetic.dtypes[-1], arithmetic.dtype, arithmetic.precision, careful).address,
        )

    def _set(self, **values: "int | np.ndarray") -> None:
        for name, value in values.items():
            self._slab[name] = value if isinstance(value, int) else value.ctypes.data

    def _read(self, index: int, start: int, stop: int, address: int) -> int:
        assert self._stretch
        try:
            self._stretch.read(index, start, stop, self._scratch[address - self._scratch.ctypes.data :])
        except BaseException as error:  # it cannot pass through the generated code
            self._failure = error
            return walk.STOPPED
        return 0


def _groups(arithmetic: Arithmetic, most: int, outputs: int, careful: bool) -> list[tuple[int, int, int]]:
    """A reference alone gets an empty group, which clears the sums."""
    *dtypes, reference = arithmetic.dtypes
    groups, first = [], 0
    for dtype, run in groupby(dtypes):
        end = first + len(list(run))
        groups += [(at, min(most, end - at), dtype) for at in range(first, end, most)]
        first = end
    return [
        (at, count, sums.fold(dtype, reference, arithmetic.precision, count, outputs, careful).address)
        for at, count, dtype in groups or [(0, 0, reference)]
    ]
