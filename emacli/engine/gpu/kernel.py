"""Streams through the Triton program. On the device `cpu:0` that runs in Triton's interpreter, for tests without a GPU.

Each thread has its own stream and buffers, so one thread's reads overlap another's transfers and arithmetic. Inputs
that are on the device already are read where they lie.
"""

from contextlib import suppress
from functools import cached_property

import numpy as np
import torch

from emacli.engine.arithmetic import Stat
from emacli.engine.gpu import launch
from emacli.engine.kernel import Halt, Halted, Sizes, Sums
from emacli.engine.stretch import MOST_CELLS, Stretch
from emacli.tensors.table import Indices

ALIGNMENT = 256
STATS_BYTES = 4 * 8 * MOST_CELLS  # of a slab
FIXED_BYTES = 12 << 20  # beside the slabs and the scratch: the statistics, the tables, and what torch rounds up


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class GpuKernel:
    def __init__(self, sizes: Sizes, halt: Halt, device: str, results_stay: bool) -> None:
        self._sizes, self._halt, self._results_stay = sizes, halt, results_stay
        self._device = launch.memory_of(device)
        self._stream: torch.cuda.Stream | None = None
        self._stretch: Stretch | None = None
        with launch.failures_named(self._device):
            # Taken on the default stream, since torch lets only the same stream have freed memory again.
            self._inputs = self._buffer(sizes.scratch + 16 * MOST_CELLS)  # each input starts on 16 bytes
            self._results = self._buffer(STATS_BYTES + sizes.outputs * sizes.slab)
            if self._device != "cpu":
                torch.cuda.set_device(device)  # or this thread would make a context on the first GPU too
                self._stream = torch.cuda.Stream(device)
                self._stream.wait_stream(torch.cuda.current_stream(device))
                torch.cuda.set_stream(self._stream)
            self._fetched_stats = self._pinned(STATS_BYTES)

    def average(self, stretch: Stretch, start: int, stop: int) -> Sums:
        arithmetic, outputs = stretch.arithmetic, self._sizes.outputs
        assert arithmetic
        tensors, others = stretch.overlapping(start, stop), len(arithmetic.weights)
        numbers = others + len(tensors) * outputs * len(Stat)
        stats_size, stride = _aligned(8 * numbers), _aligned((stop - start) * arithmetic.reals * arithmetic.dtype.size)
        results = self._results[: stats_size + outputs * stride]
        stay = self._results_stay and arithmetic.dtype is stretch.job.dtype.real
        with launch.failures_named(self._device):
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
        with suppress(RuntimeError):  # the failure has been reported
            self._wait()
        vars(self).clear()  # a traceback that holds this object must not hold the GPU's memory

    def prepare(self, stretch: Stretch, slow_reads: bool) -> None:
        arithmetic = stretch.arithmetic
        assert arithmetic
        if stretch is self._stretch:
            return
        if self._stretch is None or self._stretch.arithmetic is not arithmetic:
            with launch.failures_named(self._device):
                self._terms = launch.upload(launch.terms_of(arithmetic, range(len(arithmetic.dtypes))), self._device)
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
        self._wait()  # for the previous upload, whose buffer is filled again now
        addresses, end = self._addresses(stretch, bounds)
        if end:
            self._inputs[:end].copy_(self._staging[:end], non_blocking=True)

        slab = self._results.data_ptr() + stats_size
        ranges = launch.Ranges(
            tensors=np.arange(tensors.start, tensors.stop) - stretch.overlapping(slab_start, stop).start,
            lengths=np.diff(bounds) * arithmetic.reals,
            addresses=np.array(
                [slab + (bounds[:-1] - slab_start) * arithmetic.reals * arithmetic.dtype.size, *addresses]
            ),
            sizes=np.array([dtype.size for dtype in (arithmetic.dtype, *arithmetic.dtypes)]),
        )
        numbers = self._results[:stats_size].view(torch.float64)
        for grid in launch.uploaded(launch.grids(ranges), self._device):
            launch.average(grid, arithmetic, self._terms, numbers, numbers[len(arithmetic.weights) :], stride)

    def _addresses(self, stretch: Stretch, bounds: Indices) -> tuple[list[Indices], int]:
        """Where each input's segments will be on the device. Also the number of bytes that were staged for upload."""
        start, stop, addresses, at = int(bounds[0]), int(bounds[-1]), [], 0
        for index, (column, size) in enumerate(zip(stretch.columns, self._element_sizes, strict=True)):
            if index in self._staged:
                stretch.read(index, start, stop, self._staging.numpy()[at:])
                addresses.append(self._inputs.data_ptr() + at + (bounds[:-1] - start) * size)
                at += -(-(stop - start) * size // 16) * 16
            else:
                addresses.append(column.addresses(bounds[:-1]))
        return addresses, at

    @cached_property
    def _staging(self) -> torch.Tensor:
        return self._pinned(len(self._inputs))

    @cached_property
    def _fetched_results(self) -> torch.Tensor:
        return self._pinned(len(self._results))

    def _buffer(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def _pinned(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._stream is not None)

    def _wait(self) -> None:
        if self._stream:
            self._stream.synchronize()
