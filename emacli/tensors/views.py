"""Tensors whose bytes are stored nowhere as they are: zeros, a box of another tensor, or one in a wider type."""

import math
from collections.abc import Sequence

import numpy as np

from emacli.storage.sources import Source
from emacli.tensors import floats
from emacli.tensors.dtypes import DType
from emacli.tensors.gather import Gatherer
from emacli.tensors.records import Storage, Tensor, Weight, row_major, unusual_strides


class _Zeros(Source):
    name, size = "zeros", 1 << 43

    def read_into(self, offset: int, view: memoryview) -> None:
        np.frombuffer(view, np.uint8).fill(0)


class _Flattened(Source):
    """A tensor's values, row by row."""

    def __init__(self, weight: Weight, dtype: DType) -> None:
        self._weight, self._dtype = weight, dtype
        self.name, self.size = "a recorded tensor", math.prod(weight.shape) * dtype.size

    def read_into(self, offset: int, view: memoryview) -> None:
        stored, size = self._weight.dtype, self._dtype.size
        data = np.empty(len(view) // size * stored.size, np.uint8)
        Gatherer(self._weight).read(offset // size, (offset + len(view)) // size, data)
        if stored is not self._dtype:
            data = floats.encode(floats.decode(data, stored), self._dtype)
        np.frombuffer(view, np.uint8)[:] = data


_ZEROS = Storage(_Zeros(), 0, _Zeros.size)


def zeros(dtype: DType, shape: Sequence[int]) -> Tensor:
    return Tensor(dtype, tuple(shape), _ZEROS)


def box_of(weight: Weight, corner: Sequence[int], sizes: Sequence[int]) -> Tensor:
    source, strides = _Flattened(weight, weight.dtype), row_major(weight.shape)
    offset = sum(start * stride for start, stride in zip(corner, strides, strict=True)) * weight.dtype.size
    shape = tuple(sizes)
    return Tensor(weight.dtype, shape, Storage(source, 0, source.size), offset, unusual_strides(shape, strides))


def converted(tensor: Tensor, dtype: DType) -> Tensor:
    if tensor.dtype is dtype:
        return tensor
    source = _Flattened(tensor, dtype)
    return Tensor(dtype, tensor.shape, Storage(source, 0, source.size))
