"""The torch kernel, for CUDA. It runs on CPU tensors too, which is how it is tested without a GPU.

Each thread has its own stream and pinned buffers, so one thread's reads overlap another's transfers and arithmetic.
Only elementwise operations touch the result: there is no matrix product, and so no TF32.
"""

from contextlib import nullcontext

import numpy as np
import torch
from numpy.typing import NDArray

from emacli.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from emacli.engine.kernel import SENTINEL, Arithmetic, Read, Sizes, Stat
from emacli.profiles.schedules import Floats

DTYPES = (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)


def _torch(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


class TorchKernel:
    def __init__(self, sizes: Sizes, device: str) -> None:
        self._device = torch.device(device)
        on_gpu = self._device.type == "cuda"
        if on_gpu:  # or this thread would make a context on the first GPU too
            torch.cuda.set_device(self._device)
        self._stream = torch.cuda.Stream(self._device) if on_gpu else None
        self._slabs = torch.empty((sizes.outputs, sizes.slab), dtype=torch.uint8, pin_memory=on_gpu)
        self.slabs = self._slabs.numpy()
        self._rows = [torch.empty(sizes.block, dtype=torch.uint8, pin_memory=on_gpu) for _ in range(sizes.rows)]
        self._uploads: list[torch.cuda.Event | None] = [None] * sizes.rows
        self._turn = 0
        self._weights: tuple[Arithmetic, torch.Tensor] | None = None

    def average(self, arithmetic: Arithmetic, read: Read, bounds: NDArray[np.int64], at: int) -> tuple[Floats, Floats]:
        with torch.cuda.stream(self._stream) if self._stream else nullcontext(), torch.no_grad():
            on_device = self._compute(arithmetic, read, bounds, at)
            on_host = torch.empty(on_device.shape, dtype=torch.float64, pin_memory=self._stream is not None)
            on_host.copy_(on_device, non_blocking=True)
            if self._stream:  # the one wait per block, for the outputs; the statistics arrive with them
                self._stream.synchronize()
        values, inputs = on_host.numpy().copy(), len(arithmetic.weights)
        return values[inputs:].reshape(len(self.slabs), -1, len(Stat)), values[:inputs]

    def _compute(self, arithmetic: Arithmetic, read: Read, bounds: NDArray[np.int64], at: int) -> torch.Tensor:
        count, last = int(bounds[-1]), len(arithmetic.dtypes) - 1
        if self._weights is None or self._weights[0] is not arithmetic:
            self._weights = arithmetic, torch.tensor(arithmetic.weights, device=self._device)
        edges = torch.tensor(bounds, device=self._device) if len(bounds) > 2 else None
        ref = self._upload(arithmetic, read, last, count)
        counted = ref.abs() < SENTINEL
        sums = torch.zeros((len(self.slabs), count), dtype=ref.dtype, device=self._device)
        reduced = []
        for index in range(last):
            x = self._upload(arithmetic, read, index, count)
            difference = torch.where(x == ref, 0, x - ref)
            sums += self._weights[1][index, :, None] * difference
            reduced.append(torch.where(counted, difference, 0).square().sum(dtype=torch.float64).view(1))

        finite, dtype = ref.isfinite(), _torch(arithmetic.dtype)
        unrounded = _narrow(ref, dtype).to(ref.dtype)
        for k, (change, total) in enumerate(zip(sums, arithmetic.totals.tolist(), strict=True)):
            moved = change != 0
            base = torch.where(finite, ref * total, ref)
            exact = torch.where(moved, base + change, base)
            rounded = _narrow(exact, dtype)
            self._slabs[k, at : at + count * dtype.itemsize].copy_(rounded.view(torch.uint8), non_blocking=True)
            result = rounded.to(ref.dtype)
            lost, both = ~result.isfinite(), counted & (result.abs() < SENTINEL)
            terms = [torch.where(both, value, 0).square() for value in (ref, result, result - ref, exact - ref)]
            terms += [moved, result != unrounded, ~finite, lost & (moved | ~ref.isinf()), lost & exact.isfinite()]
            reduced.append(torch.stack([_per_tensor(term, edges) for term in terms], dim=1).view(-1))
        return torch.cat(reduced)

    def _upload(self, arithmetic: Arithmetic, read: Read, index: int, count: int) -> torch.Tensor:
        """Read into the next pinned buffer, once its last upload is done, and widen only on the device."""
        self._turn = (self._turn + 1) % len(self._rows)
        if pending := self._uploads[self._turn]:
            pending.synchronize()
        row, dtype = self._rows[self._turn], arithmetic.dtypes[index]
        read(index, row.numpy())
        stored = row[: count * dtype.size].to(self._device, non_blocking=True, copy=True)
        if self._stream:
            self._uploads[self._turn] = self._stream.record_event()
        return stored.view(_torch(dtype)).to(_torch(arithmetic.precision))


def _narrow(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if values.dtype is torch.float64 and dtype.itemsize == 2:  # torch goes through float32; round to odd there
        single = values.float()
        inexact = (single != values) & ~values.isnan()
        values = ((single.view(torch.int32) - (single.abs() > values.abs()).int()) | inexact.int()).view(torch.float32)
    return values.to(dtype)


def _per_tensor(term: torch.Tensor, edges: torch.Tensor | None) -> torch.Tensor:
    if edges is None:
        return term.sum(dtype=torch.float64).view(1)
    return torch.segment_reduce(term.double(), "sum", offsets=edges, unsafe=True)


def gpu_problem(device: str) -> str | None:
    """Why this CUDA device cannot be used, if it cannot."""
    if not torch.backends.cuda.is_built():
        return f"this torch ({torch.__version__}) was built without CUDA"
    if not torch.cuda.is_available():
        return "torch finds no usable GPU"
    if int(device.partition(":")[2] or 0) >= torch.cuda.device_count():
        return f"the last GPU here is cuda:{torch.cuda.device_count() - 1}"
    return None


def release_memory() -> None:
    """torch keeps freed blocks per stream, where neither the next pass nor another program could use them."""
    torch.cuda.empty_cache()


def nth_gpu(index: int) -> str:
    return f"cuda:{index % torch.cuda.device_count()}"
