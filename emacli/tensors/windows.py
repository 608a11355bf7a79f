"""Boxes within a tensor as tensors of their own, however it is sharded. No value is read."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import add, mul, sub

import numpy as np

from emacli.tensors.gather import boxes
from emacli.tensors.grid import Grid
from emacli.tensors.records import Piece, Shape, Sharded, Tensor, Weight, row_major, unusual_strides

Box = tuple[Shape, Shape]  # a corner and a size
Lookup = Callable[[Iterable[int]], list[Piece]]


def pieces_of(weight: Weight) -> list[Piece]:
    """Each is a box, even where the tensor was cut after flattening."""
    if isinstance(weight, Tensor):
        return [((0,) * len(weight.shape), weight)]
    if not weight.flat:
        return weight.pieces()
    return [piece for (start,), run in weight.pieces() for piece in unflattened(weight.shape, start, run)]


def unflattened(shape: Shape, start: int, run: Tensor) -> Iterator[Piece]:
    """The boxes of a contiguous run that begins at element `start` of a flattened tensor."""
    offset = run.offset
    for corner, sizes in boxes(shape, start, start + math.prod(run.shape)) if shape else [((), ())]:
        yield corner, run._replace(shape=sizes, offset=offset)
        offset += math.prod(sizes) * run.dtype.size


def windows(weight: Weight, wanted: Sequence[Box]) -> list[Weight]:
    """A box that lies in one piece is a plain view, which the engine reads fastest."""
    grid, lookup = _grid(weight)
    exact = {grid.box(index): [index] for index in range(len(grid))}
    touched = [exact.get(box) or _touched(grid, box) for box in wanted]
    alone = sorted({indices[0] for indices in touched if len(indices) == 1})
    found = dict(zip(alone, lookup(alone), strict=True))
    return [
        _cropped(found[indices[0]], box)[1]
        if len(indices) == 1
        else Sharded(weight.dtype, box[1], partial(_all_cropped, lookup, box), np.array(indices, np.int32))
        for box, indices in zip(wanted, touched, strict=True)
    ]


def _grid(weight: Weight) -> tuple[Grid, Lookup]:
    if isinstance(weight, Sharded) and weight.chunks:
        return weight.chunks.grid, weight.chunks.pieces
    pieces = pieces_of(weight)
    grid = Grid.of(weight.shape, [(corner, tensor.shape) for corner, tensor in pieces])
    return grid, lambda indices: [pieces[index] for index in indices]


def _touched(grid: Grid, box: Box) -> list[int]:
    corner, sizes = np.array(box, np.int64)
    overlaps = np.maximum(grid.corners, corner) < np.minimum(grid.corners + grid.sizes, corner + sizes)
    return np.flatnonzero(overlaps.all(axis=1)).tolist()


def _all_cropped(lookup: Lookup, box: Box, indices: Iterable[int]) -> list[Piece]:
    return [_cropped(piece, box) for piece in lookup(list(map(int, indices)))]


def _cropped(piece: Piece, box: Box) -> Piece:
    """What a piece holds of a box, and where in the box that is."""
    (origin, tensor), (corner, sizes) = piece, box
    if (origin, tensor.shape) == box:
        return (0,) * len(sizes), tensor
    lows = tuple(map(max, origin, corner))
    highs = map(min, map(add, origin, tensor.shape), map(add, corner, sizes))
    shape, strides = tuple(map(sub, highs, lows)), tensor.strides or row_major(tensor.shape)
    offset = tensor.offset + sum(map(mul, map(sub, lows, origin), strides)) * tensor.dtype.size
    view = tensor._replace(shape=shape, offset=offset, strides=unusual_strides(shape, strides))
    return tuple(map(sub, lows, corner)), view
