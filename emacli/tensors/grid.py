"""Where the pieces of a tensor lie in it. In arrays, since thousands of ranks each save a piece of every tensor."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from emacli.tensors.records import Shape

Indices = NDArray[np.int64]


class Grid:
    """Boxes within a shape, in the order of their first elements. Tensors that are cut alike share one."""

    def __init__(self, shape: Shape, corners: Indices, sizes: Indices) -> None:
        self.shape, self.corners, self.sizes = shape, corners, sizes

    @classmethod
    def of(cls, shape: Shape, boxes: Sequence[tuple[Shape, Shape]]) -> "Grid":
        """Each box is a corner and a size, with the shape's number of dimensions."""
        both = np.array(boxes, np.int64).reshape(len(boxes), 2, len(shape))
        return cls(shape, both[:, 0], both[:, 1])

    def __len__(self) -> int:
        return len(self.corners)

    def box(self, index: int) -> tuple[Shape, Shape]:
        return tuple(self.corners[index].tolist()), tuple(self.sizes[index].tolist())

    def is_whole(self) -> bool:
        """Whether each element is in exactly one box."""
        shape, corners, sizes = np.array(self.shape, np.int64), self.corners, self.sizes
        if (corners < 0).any() or (sizes < 0).any() or (sizes > shape).any() or (corners > shape - sizes).any():
            return False
        # Volumes that add up could hide an overlap and a hole. With the coordinates scrambled, they cannot.
        volumes = (_scrambled(corners + sizes) - _scrambled(corners)).prod(axis=1)
        whole = (_scrambled(shape) - _scrambled(0 * shape)).prod()
        return bool(volumes.sum() == whole and sizes.prod(axis=1).sum() == shape.prod())

    @cached_property
    def counts(self) -> Indices:
        return self.sizes.prod(axis=1)

    @cached_property
    def begins(self) -> Indices:
        """Each box's first element, counted row by row through the whole."""
        return self._flat(self.corners)

    @cached_property
    def _reaches(self) -> Indices:
        """How far each box, or one before it, goes."""
        return np.maximum.accumulate(self._flat(self.corners + self.sizes - 1) + 1)

    @cached_property
    def is_by_rows(self) -> bool:
        """Whether each box is one run of the whole."""
        return bool((self._reaches - self.begins == self.counts).all())

    @cached_property
    def bands(self) -> Indices:
        """The boxes before which the whole can be cut without cutting any box."""
        return np.flatnonzero(np.append(0, self._reaches[:-1]) <= self.begins)

    @cached_property
    def widest_band(self) -> int:
        """In boxes."""
        return int(np.diff(self.bands, append=len(self)).max())

    def overlapping(self, start: int, stop: int) -> range:
        """The boxes that may hold some of these elements."""
        return range(self._reaches.searchsorted(start, "right"), self.begins.searchsorted(stop))

    def _flat(self, positions: Indices) -> Indices:
        flat = np.zeros(len(positions), np.int64)
        for dimension, size in enumerate(self.shape):
            flat = flat * size + positions[:, dimension]
        return flat


def _scrambled(numbers: Indices) -> NDArray[np.uint64]:
    """SplitMix64's mixing, with a seed for each dimension."""
    mixed = (numbers * 64 + np.arange(1, numbers.shape[-1] + 1)).astype(np.uint64)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        mixed *= np.uint64(factor)
        mixed ^= mixed >> np.uint64(31)
    return mixed
