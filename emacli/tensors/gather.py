"""Reads a range of a tensor's elements in bounded memory, whatever its strides and however it is sharded."""

import math
from collections.abc import Iterator
from operator import add, lt, sub
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emacli.base.errors import EmacliError
from emacli.storage.checksums import Ledger
from emacli.tensors.dtypes import DType
from emacli.tensors.records import (
    BIG_ENDIAN,
    CONJUGATED,
    NEGATED,
    Piece,
    Shape,
    Storage,
    Tensor,
    Weight,
    permute,
    row_major,
    span,
    unusual_strides,
)

Bytes = NDArray[np.uint8]
Run = tuple[int, int, Tensor]  # a piece, with its first element in the whole and its end
SCRATCH = 4 << 20
SMALL_READ = 1 << 15  # reading this much costs about as much as a second call


def element_type(dtype: DType) -> np.dtype[Any]:
    """A NumPy type that moves elements without looking at them."""
    return np.dtype(f"u{dtype.size}" if dtype.size in (1, 2, 4, 8) else f"V{dtype.size}")


class Gatherer:
    """Reads one tensor as if it were row-major, with its dimensions taken in `order`."""

    def __init__(self, weight: Weight, ledger: Ledger | None = None, order: Shape | None = None) -> None:
        self._dtype, self._ledger = weight.dtype, ledger
        self._shape = weight.shape
        self._chunks = None if isinstance(weight, Tensor) or order else weight.chunks
        self._found: dict[int, Piece] = {}
        if self._chunks:  # each is looked up when a range first needs it
            return
        pieces = [((0,) * len(weight.shape), weight)] if isinstance(weight, Tensor) else weight.pieces()
        if not isinstance(weight, Tensor) and weight.flat:
            if order:
                raise EmacliError("a flat ZeRO partition cannot be read into a transposed or channels_last slot")
            self._shape = (math.prod(weight.shape),)
        elif order:
            self._shape = permute(weight.shape, order)
            pieces = [(permute(corner, order), _permuted(tensor, order)) for corner, tensor in pieces]
        self._all = self._sorted(pieces)

    def _pieces(self, start: int, stop: int) -> tuple[list[Run], list[Piece]]:
        """At least those that hold some of a range."""
        if not self._chunks:
            return self._all
        indices = self._chunks.grid.overlapping(start, stop)
        if new := [index for index in indices if index not in self._found]:
            self._found.update(zip(new, self._chunks.pieces(new), strict=True))
        return self._sorted([self._found[index] for index in indices])

    def _sorted(self, pieces: list[Piece]) -> tuple[list[Run], list[Piece]]:
        """A piece made of whole rows is one run of the whole, and is read straight into place."""
        row = math.prod(self._shape[1:])
        runs = [
            (begin := corner[0] * row if corner else 0, begin + math.prod(tensor.shape), tensor)
            for corner, tensor in pieces
            if self._is_run(tensor)
        ]
        return runs, [(corner, tensor) for corner, tensor in pieces if not self._is_run(tensor)]

    def _is_run(self, tensor: Tensor) -> bool:
        return tensor.strides is None and tensor.shape[1:] == self._shape[1:]

    def plain_runs(self, start: int, stop: int) -> list[tuple[int, int, Storage]] | None:
        """If reading a range only copies bytes: each run's first element, offset in its storage, and storage."""
        runs, others = self._pieces(start, stop)
        if others or any(tensor.flags for _, _, tensor in runs):
            return None
        return [
            (max(begin, start), tensor.offset + max(0, start - begin) * self._dtype.size, tensor.storage)
            for begin, end, tensor in runs
            if max(begin, start) < min(end, stop)
        ]

    def read(self, start: int, stop: int, out: Bytes) -> None:
        size, (runs, others) = self._dtype.size, self._pieces(start, stop)
        for begin, end, tensor in runs:
            if begin < stop and start < end:
                low, high = max(begin, start), min(end, stop)
                target = out[(low - start) * size : (high - start) * size]
                self._read_bytes(tensor, tensor.offset + (low - begin) * size, target)
                _apply_flags(tensor, target)
        if not others:
            return
        elements = out[: (stop - start) * size].view(element_type(self._dtype))
        placed = [(corner, tensor.shape) for corner, tensor in others]
        for index, within, part in overlaps(self._shape, start, stop, elements, placed):
            tensor = others[index][1]
            strides = tensor.strides or row_major(tensor.shape)
            first = sum(low * stride for low, stride in zip(within, strides, strict=True))
            self._read_strided(tensor, tensor.offset + first * size, strides, part)

    def _read_strided(self, tensor: Tensor, offset: int, strides: Shape, out: NDArray[Any]) -> None:
        size = self._dtype.size
        length = span(out.shape, strides) * size
        sparse = length > max(SMALL_READ, 8 * out.nbytes) and not tensor.storage.source.remote
        if length > SCRATCH or sparse:
            widest = max(range(out.ndim), key=lambda d: strides[d] * (out.shape[d] > 1))
            half, before = out.shape[widest] // 2, (slice(None),) * widest
            self._read_strided(tensor, offset, strides, out[(*before, slice(half))])
            self._read_strided(
                tensor, offset + half * strides[widest] * size, strides, out[(*before, slice(half, None))]
            )
            return
        scratch = np.empty(length, np.uint8)
        self._read_bytes(tensor, offset, scratch)
        _apply_flags(tensor, scratch)
        byte_strides = [stride * size * (count > 1) for stride, count in zip(strides, out.shape, strict=True)]
        out[...] = np.ndarray(out.shape, out.dtype, scratch, strides=byte_strides)

    def _read_bytes(self, tensor: Tensor, offset: int, out: Bytes) -> None:
        storage, view = tensor.storage, out.data
        storage.source.read_into(storage.start + offset, view)
        if storage.crc and self._ledger:
            self._ledger.record(storage.source, storage.start, storage.size, storage.crc, offset, view)


def _permuted(tensor: Tensor, order: Shape) -> Tensor:
    shape, strides = permute(tensor.shape, order), permute(tensor.strides or row_major(tensor.shape), order)
    return tensor._replace(shape=shape, strides=unusual_strides(shape, strides))


def _apply_flags(tensor: Tensor, data: Bytes) -> None:
    """Turn stored bytes into little-endian values, where torch saved a lazy negation or conjugation."""
    if not tensor.flags:
        return
    part = tensor.dtype.real.size
    if tensor.flags & BIG_ENDIAN:
        data.view(f"u{part}").byteswap(inplace=True)
    if tensor.flags & NEGATED and not tensor.dtype.averages:
        np.negative(data.view(f"i{part}"), out=data.view(f"i{part}"))
    elif tensor.flags & NEGATED:
        data[part - 1 :: part] ^= 0x80
    if tensor.flags & CONJUGATED and tensor.dtype.kind == "complex":
        data[2 * part - 1 :: 2 * part] ^= 0x80


def boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """Cut a row-major range into consecutive boxes, each a corner and a size."""
    strides = row_major(shape)
    while start < stop:
        corner = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        level = next(d for d, stride in enumerate(strides) if start % stride == 0 and stride <= stop - start)
        count = min(shape[level] - corner[level], (stop - start) // strides[level])
        yield corner, (1,) * level + (count,) + shape[level + 1 :]
        start += count * strides[level]


def overlaps(
    shape: Shape, start: int, stop: int, elements: NDArray[Any], pieces: list[tuple[Shape, Shape]]
) -> Iterator[tuple[int, Shape, NDArray[Any]]]:
    """Where pieces, given as corner and size, meet a range: which one, where in it, and the view of `elements`."""
    for corner, sizes in boxes(shape, start, stop):
        box, elements = elements[: math.prod(sizes)].reshape(sizes), elements[math.prod(sizes) :]
        for index, (origin, extent) in enumerate(pieces):
            lows = list(map(max, corner, origin))
            highs = list(map(min, map(add, corner, sizes), map(add, origin, extent)))
            if all(map(lt, lows, highs)):
                where = tuple(map(slice, map(sub, lows, corner), map(sub, highs, corner)))
                yield index, tuple(map(sub, lows, origin)), box[where]


def blocks(weight: Weight, most: int | None = None) -> Iterator[Bytes]:
    """A tensor's bytes in row-major order, a block at a time, up to `most` elements."""
    count = math.prod(weight.shape) if most is None else min(most, math.prod(weight.shape))
    gatherer, start, step = Gatherer(weight), 0, 1 << 12
    while start < count:
        stop = min(count, start + step)
        out = np.empty((stop - start) * weight.dtype.size, np.uint8)
        gatherer.read(start, stop, out)
        yield out
        start, step = stop, min(4 * step, 1 << 19)  # small at first, since most differences show at once


def first_difference(a: Weight, b: Weight, most: int | None = None) -> int | None:
    """The first element, of up to `most`, in which two tensors of one dtype and shape differ."""
    if a.identity == b.identity:
        return None
    passed = 0
    for ours, theirs in zip(blocks(a, most), blocks(b, most), strict=True):
        if not np.array_equal(ours, theirs):
            return (passed + int((ours != theirs).argmax())) // a.dtype.size
        passed += len(ours)
    return None


def same_values(a: Weight, b: Weight) -> bool:
    return a.dtype is b.dtype and a.shape == b.shape and first_difference(a, b) is None
