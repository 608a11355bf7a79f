"""Tensors whose bytes are stored nowhere as they are: zeros, or another tensor in a wider type."""

import math
from collections.abc import Sequence

import numpy as np

from emacli.storage.sources import Source
from emacli.tensors import floats
from emacli.tensors.dtypes import DType
from emacli.tensors.gather import Gatherer
from emacli.tensors.records import Storage, Tensor


class _Zeros(Source):
    name, size = "zeros", 1 << 43

    def read_into(self, offset: int, view: memoryview) -> None:
        np.frombuffer(view, np.uint8).fill(0)


class _Converted(Source):
    """A tensor's values, row by row."""

    def __init__(self, tensor: Tensor, dtype: DType) -> None:
        self._tensor, self._dtype = tensor, dtype
        self.name, self.size = "a recorded tensor", math.prod(tensor.shape) * dtype.size

    def read_into(self, offset: int, view: memoryview) -> None:
        stored, size = self._tensor.dtype, self._dtype.size
        data = np.empty(len(view) // size * stored.size, np.uint8)
        Gatherer(self._tensor).read(offset // size, (offset + len(view)) // size, data)
        np.frombuffer(view, np.uint8)[:] = floats.encode(floats.decode(data, stored), self._dtype)


_ZEROS = Storage(_Zeros(), 0, _Zeros.size)


def zeros(dtype: DType, shape: Sequence[int]) -> Tensor:
    return Tensor(dtype, tuple(shape), _ZEROS)


def converted(tensor: Tensor, dtype: DType) -> Tensor:
    if tensor.dtype is dtype:
        return tensor
    source = _Converted(tensor, dtype)
    return Tensor(dtype, tensor.shape, Storage(source, 0, source.size))
