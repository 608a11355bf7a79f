"""What a reader says about a checkpoint: where each tensor's bytes are, never the bytes themselves."""

import math
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import repeat
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from emacli.storage.places import Place
from emacli.storage.sources import Source
from emacli.tensors.dtypes import BFLOAT16, DType

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from emacli.tensors.grid import Grid

Shape = tuple[int, ...]

# Why a tensor's stored bytes may not be its values.
NEGATED, CONJUGATED, BIG_ENDIAN = 1, 2, 4


@dataclass(slots=True, eq=False)
class Storage:
    """A run of bytes that one or more tensors view."""

    source: Source
    start: int
    size: int
    crc: int = 0  # 0: not recorded

    def read(self) -> bytes:
        return self.source.read(self.start, self.size)


class Tensor(NamedTuple):
    dtype: DType
    shape: Shape
    storage: Storage
    offset: int = 0  # in bytes, from the start of the storage
    strides: Shape | None = None  # in elements; None when row-major
    flags: int = 0

    @property
    def identity(self) -> object:
        """Equal for two names of one tensor."""
        return self.storage.source, self.storage.start + self.offset, self.dtype, self.shape, self.strides, self.flags


def many_tensors(
    dtypes: Iterable[DType],
    shapes: Iterable[Shape],
    storages: Iterable[Storage],
    offsets: Iterable[int],
    strides: Iterable[Shape | None] = repeat(None),
    flags: Iterable[int] = repeat(0),
) -> Iterator[Tensor]:
    """From a column for each field, in a third of the time that the constructor takes."""
    return map(tuple.__new__, repeat(Tensor), zip(dtypes, shapes, storages, offsets, strides, flags, strict=False))


Piece = tuple[Shape, Tensor]  # where it starts in the whole, and its values


class Chunks(Protocol):
    """Pieces whose boxes are known before any is looked up, and that each take one range of a file."""

    dtype: DType
    grid: "Grid"
    files: "NDArray[Any]"  # the number of each one's file, in the order of the ranks
    lengths: "NDArray[Any]"  # of those ranges

    @property
    def remote(self) -> bool: ...

    def pieces(self, indices: Iterable[int]) -> list[Piece]: ...

    def places(self, indices: range) -> list[tuple[Source, int, int]]:
        """Each one's file, and where its range starts and ends."""

    def values(self, index: int, source: Source, start: int, data: memoryview) -> memoryview:
        """One's bytes in row-major order, given those of its range. Its CRC is checked."""


@dataclass(slots=True, eq=False)
class Sharded:
    """A tensor stored in pieces. Finding them may cost a read each, so they are looked up on demand."""

    dtype: DType
    shape: Shape
    find: Callable[[Any], list[Piece]]
    key: Any
    flat: bool = False  # the pieces cut the flattened tensor
    chunks: Chunks | None = None  # if some of the pieces can be found without the others

    @property
    def identity(self) -> object:
        return self

    def pieces(self) -> list[Piece]:
        return self.find(self.key)


Weight = Tensor | Sharded
WEIGHT_TYPES = frozenset({Tensor, Sharded})


class Unreadable(NamedTuple):
    """A tensor that is not one dense array. It is refused only if it is among the weights asked for."""

    kind: str


class Deferred(NamedTuple):
    """A value that costs a read, loaded only if something looks at it."""

    load: Callable[[], Any]
    stored: Storage | None = None  # what `torch.save` made of it


class Mapping(dict[Any, Any]):
    """A pickled dict subclass. A state dict keeps its module versions in `state`."""

    state: Any = None


@dataclass(slots=True, eq=False, repr=False)
class Inert:
    """Stands in for a pickled object whose class is never imported."""

    name: str
    args: Any = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<{self.name}>"  # its contents may be endless


@dataclass(eq=False)
class Checkpoint:
    place: Place
    format: str
    tree: Any  # the saved object, with records for tensors and stand-ins for classes
    files: list[Source]
    metadata: dict[str, str] = field(default_factory=dict)  # of safetensors
    recipe: dict[str, Any] | None = None  # if emacli wrote it
    inert: set[str] = field(default_factory=set)


def byte_count(weight: Weight) -> int:
    return math.prod(weight.shape) * weight.dtype.size


def row_major(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def unusual_strides(shape: Shape, strides: Shape) -> Shape | None:
    """None if the strides lay the values out row by row, else the strides."""
    usual = row_major(shape)
    if 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, strides, usual, strict=True)):
        return None
    return strides


def span(shape: Shape, strides: Shape) -> int:
    """How many elements lie between a view's first and last, inclusive."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def dense_order(shape: Shape, strides: Shape) -> Shape | None:
    """The order of dimensions in which a view is row-major, as channels_last is, if there is one."""
    order = tuple(sorted(range(len(shape)), key=lambda dimension: -strides[dimension]))
    return None if unusual_strides(permute(shape, order), permute(strides, order)) else order


def permute(values: Shape, order: Shape) -> Shape:
    return tuple(values[dimension] for dimension in order)


_SCALAR_FORMATS = {"f8": "d", "f4": "f", "f2": "e", "i8": "q", "i4": "i", "i2": "h", "i1": "b", "u1": "B", "b1": "?"}


def number(value: Any) -> float | None:
    """The finite number that a saved value holds, be it a Python number, text or a one-element tensor."""
    if isinstance(value, Deferred):
        value = value.load()
    if isinstance(value, Sharded) and math.prod(value.shape) == 1:
        value = value.pieces()[0][1]
    if isinstance(value, Tensor) and math.prod(value.shape) == 1 and not value.flags:
        data = value.storage.source.read(value.storage.start + value.offset, value.dtype.size)
        if value.dtype is BFLOAT16:
            value = struct.unpack("<f", b"\0\0" + data)[0]
        elif value.dtype.numpy in _SCALAR_FORMATS:
            value = struct.unpack("<" + _SCALAR_FORMATS[value.dtype.numpy], data)[0]
    try:
        return float(value) if isinstance(value, int | float | str) and math.isfinite(float(value)) else None
    except (ValueError, OverflowError):
        return None


def entries(node: Any) -> dict[Any, Any]:
    """What a saved object holds by name: a dict's items or a stand-in's attributes."""
    if isinstance(node, Deferred):
        node = node.load()
    if isinstance(node, Inert):
        state = node.state
        if isinstance(state, tuple) and len(state) == 2:  # attributes, then slots
            state = state[1] or state[0]
        if isinstance(state, dict) and "_content" in state:  # an OmegaConf container
            state = state["_content"]
        node = node.items or state
    return node if isinstance(node, dict) else {}


def lookup(node: Any, *path: Any) -> Any:
    """Follow names and list positions into a saved object. None where the path ends early."""
    for key in path:
        if type(node) in (list, tuple):
            node = node[key] if isinstance(key, int) and -len(node) <= key < len(node) else None
        else:
            node = entries(node).get(key)
    return entries(node).get("_val", node) if isinstance(node, Inert) else node
