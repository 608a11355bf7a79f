"""Feeds the Triton program. On CPU tensors it runs in Triton's interpreter, which is how it is tested without a GPU.

Each thread has its own stream and buffers, so one thread's reads overlap another's transfers and arithmetic. A block
costs one upload and one launch. Inputs that are on the device already are read where they lie.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch

from emacli.base.errors import DeviceError, EmacliError, RequestError
from emacli.base.threads import process_lock
from emacli.engine.arithmetic import Stat
from emacli.engine.gpu import program
from emacli.engine.kernel import Halt, Halted, Sizes, Sums
from emacli.engine.stretch import MOST_CELLS, Stretch
from emacli.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from emacli.tensors.table import Indices

DTYPES = (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)  # in the order of the program's numbers for them
ALIGNMENT = 256
# For a block's segments and tiles, and a slab's statistics.
TABLE_BYTES = 8 * 8 * MOST_CELLS
_launching = process_lock()  # the first launch compiles, and the interpreter has global state


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class GpuKernel:
    def __init__(self, sizes: Sizes, halt: Halt, device: str, results_stay: bool) -> None:
        self._sizes, self._halt, self._results_stay = sizes, halt, results_stay
        self._device = device if device.startswith("cuda") else "cpu"
        self._stream: torch.cuda.Stream | None = None
        self._stretch: Stretch | None = None
        with self._using_the_device():
            if device.startswith("cuda"):
                torch.cuda.set_device(device)  # or this thread would make a context on the first GPU too
                self._stream = torch.cuda.Stream(device)
                torch.cuda.set_stream(self._stream)
            self._staging = self._pinned(TABLE_BYTES // 2 + sizes.scratch)
            self._inputs = torch.empty_like(self._staging, device=device)
            self._results = torch.empty(TABLE_BYTES // 2 + sizes.outputs * sizes.slab, dtype=torch.uint8, device=device)
            self._fetched_stats = self._pinned(TABLE_BYTES // 2)

    def average(self, stretch: Stretch, start: int, stop: int) -> Sums:
        arithmetic, outputs = stretch.arithmetic, self._sizes.outputs
        assert arithmetic
        tensors, others = stretch.overlapping(start, stop), len(arithmetic.weights)
        numbers = others + len(tensors) * outputs * len(Stat)
        stats_size, stride = _aligned(8 * numbers), _aligned((stop - start) * arithmetic.reals * arithmetic.dtype.size)
        results = self._results[: stats_size + outputs * stride]
        stay = self._results_stay and arithmetic.dtype is stretch.job.dtype.real
        with self._using_the_device():
            results[:stats_size].zero_()
            for block in range(start, stop, self._block_length):
                if self._halt:
                    raise Halted
                self._block(stretch, block, min(stop, block + self._block_length), start, stats_size, stride)
            fetched = self._fetched_stats[:stats_size] if stay else self._fetched_results[: len(results)]
            fetched.copy_(results[: len(fetched)], non_blocking=True)
            self._wait()
        stats = fetched[: 8 * numbers].view(torch.float64).numpy()
        slabs = (results if stay else fetched)[stats_size:].view(outputs, stride)
        return Sums(slabs if stay else slabs.numpy(), stats[others:].reshape(len(tensors), outputs, -1), stats[:others])

    def close(self) -> None:
        vars(self).clear()  # a traceback that holds this object must not hold the GPU's memory

    def prepare(self, stretch: Stretch, slow_reads: bool) -> None:
        arithmetic = stretch.arithmetic
        assert arithmetic
        if stretch is self._stretch:
            return
        if self._stretch is None or self._stretch.arithmetic is not arithmetic:
            with self._using_the_device():
                self._weights = torch.from_numpy(np.vstack([arithmetic.weights, arithmetic.totals])).to(self._device)
        self._kinds = [DTYPES.index(dtype) for dtype in arithmetic.dtypes]
        self._element_sizes = [dtype.size * arithmetic.reals for dtype in arithmetic.dtypes]
        self._staged = {
            index
            for index, column in enumerate(stretch.columns)
            if not column.is_on(self._device) or stretch.job.dtypes[index].real is not arithmetic.dtypes[index]
        }
        per_element = sum(self._element_sizes[index] for index in self._staged)
        length = self._sizes.scratch // per_element if per_element else stretch.starts[-1]
        self._block_length = max(1, length & -ALIGNMENT or length)
        self._stretch = stretch

    def _block(self, stretch: Stretch, start: int, stop: int, slab_start: int, stats_size: int, stride: int) -> None:
        arithmetic, tensors = stretch.arithmetic, stretch.overlapping(start, stop)
        assert arithmetic
        bounds = np.clip(stretch.offsets[tensors.start : tensors.stop + 1], start, stop)
        lengths = np.diff(bounds) * arithmetic.reals
        tile_counts = -(-lengths // program.TILE.value)
        tiles = np.repeat(np.arange(len(tensors)), tile_counts)
        inputs = len(self._kinds)
        tables = np.cumsum([0, *map(_aligned, (8 * len(tiles), 8 * len(tensors) * (5 + inputs), 8 * inputs))]).tolist()

        self._wait()  # for the previous upload, whose buffer is filled again now
        addresses, end = self._addresses(stretch, bounds, tables[-1])
        out = (
            self._results.data_ptr()
            + stats_size
            + (bounds[:-1] - slab_start) * arithmetic.reals * arithmetic.dtype.size
        )
        is_aligned = (np.bitwise_or.reduce(addresses) | out) % 16 == 0
        rows = np.arange(tensors.start, tensors.stop) - stretch.overlapping(slab_start, stop).start
        segments = np.array([np.cumsum(tile_counts) - tile_counts, lengths, out, rows, is_aligned, *addresses]).T
        for at, table in zip(tables, (tiles, segments.ravel(), np.array(self._kinds)), strict=False):
            self._staging.numpy()[at : at + 8 * len(table)].view(np.int64)[:] = table
        self._inputs[:end].copy_(self._staging[:end], non_blocking=True)

        numbers, outputs = self._results[:stats_size].view(torch.float64), self._sizes.outputs
        with _launching:
            program.average[(len(tiles) * outputs,)](
                *(self._inputs[at : tables[-1]].view(torch.int64) for at in tables[:-1]),
                *(self._weights, numbers[inputs - 1 :], numbers, stride, inputs, outputs),
                source=self._kinds[0] if len(set(self._kinds)) == 1 else program.MIXED.value,
                target=DTYPES.index(arithmetic.dtype),
                **program.OPTIONS,
            )

    def _addresses(self, stretch: Stretch, bounds: Indices, at: int) -> tuple[list[Indices], int]:
        """Where each input's segments will be on the device. Stages the uploads from byte `at` to the one returned."""
        start, stop, addresses = int(bounds[0]), int(bounds[-1]), []
        for index, (column, size) in enumerate(zip(stretch.columns, self._element_sizes, strict=True)):
            if index in self._staged:
                stretch.read(index, start, stop, self._staging.numpy()[at:])
                addresses.append(self._inputs.data_ptr() + at + (bounds[:-1] - start) * size)
                at += -(-(stop - start) * size // 16) * 16
            else:
                addresses.append(column.addresses(bounds[:-1]))
        return addresses, at

    @cached_property
    def _fetched_results(self) -> torch.Tensor:
        return self._pinned(len(self._results))

    def _pinned(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._stream is not None)

    def _wait(self) -> None:
        if self._stream:
            self._stream.synchronize()

    @contextmanager
    def _using_the_device(self) -> Iterator[None]:
        """Triton and torch raise many kinds of error for a GPU that is full, too old, or lacks a compiler."""
        try:
            yield
        except (EmacliError, OSError, RequestError, Halted):
            raise
        except Exception as error:
            reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
            raise DeviceError(f"{self._device} failed ({reason})") from error
