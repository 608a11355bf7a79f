"""What the `.metadata` pickles of a distributed checkpoint say, with a few numbers for each chunk and no objects."""

from array import array
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from emacli.base import limits
from emacli.base.errors import EmacliError
from emacli.formats.dcp_skimming import SKIMMED, PlansReached, Skimmer, Unskimmable, check_count
from emacli.formats.torch.builders import BUILDERS
from emacli.formats.torch.unpickle import Memo, Unpickler
from emacli.storage.ranges import ReadAhead
from emacli.storage.sources import Source
from emacli.tensors.records import Shape, Storage, entries, lookup

T = TypeVar("T", bound=Hashable)
Numbers = NDArray[np.integer[Any]]


class Numbering(dict[T, int], Generic[T]):
    def __missing__(self, value: T) -> int:
        self[value] = len(self)
        return self[value]


class Items(NamedTuple):
    """The columns of `storage_data`. All but the last two hold numbers from the metadata's numberings."""

    names: Numbers
    corners: Numbers
    paths: Numbers
    encodings: Numbers
    offsets: Numbers
    lengths: Numbers


class Metadata:
    """There are several pickles to add if the ranks saved without collectives."""

    def __init__(self) -> None:
        self.described: dict[str, Any] = {}  # each name's entry in `state_dict_metadata`
        self.nesting: dict[str, Any] = {}  # each name's path in the saved object
        self.chunks: dict[str, array[int]] = {}  # each tensor's boxes
        self.boxes: Numbering[tuple[Shape, Shape]] = Numbering()  # a corner and a size
        self.names: Numbering[str] = Numbering()
        self.corners: Numbering[Shape | None] = Numbering()
        self.paths: Numbering[str] = Numbering()
        self.encodings: Numbering[tuple[str, ...]] = Numbering()
        self._items: list[Items] = []
        self._count = 0

    def add(self, source: Source) -> None:
        if source.size > limits.METADATA_BYTES:
            raise EmacliError(f"{source.name}: over the limit of {limits.METADATA_BYTES:,} bytes")
        skimmer = Skimmer(source.name)
        try:
            attributes = _attributes(source, skimmer)
            self._add_items(attributes["storage_data"], skimmer)
        except Unskimmable:
            attributes, skimmer = _attributes(source, Memo()), Skimmer(source.name)
            self._add_items(attributes["storage_data"], skimmer)
        self.described |= attributes["state_dict_metadata"]
        self.nesting |= attributes.get("planner_data") or {}
        self._add_chunks(source, attributes["state_dict_metadata"], skimmer)
        del skimmer.spans  # the two refer to each other, and would keep their memory until a collection

    def take_items(self) -> Items:
        parts, self._items = self._items, []
        return parts[0] if len(parts) == 1 else Items(*map(np.concatenate, zip(*parts, strict=True)))

    def _add_chunks(self, source: Source, described: dict[str, Any], skimmer: Skimmer) -> None:
        skimmed = _translated(skimmer, skimmer.chunks, self._box)
        lists: dict[int, array[int]] = {}  # many tensors may name one list

        def numbers(chunks: Any) -> "array[int]":
            found = array("i")
            for chunk in chunks:
                if chunk.name == SKIMMED and chunk.state is skimmer.chunks:
                    found.frombytes(skimmed[chunk.args.start : chunk.args.stop].astype(np.intc).tobytes())
                else:
                    found.append(self._box(chunk))
                check_count(source.name, len(found))
            return found

        for name, item in described.items():
            chunks = lookup(item, "chunks") or ()
            if id(chunks) not in lists:
                lists[id(chunks)] = numbers(chunks)
            self._count += len(lists[id(chunks)])
            check_count(source.name, self._count)
            self.chunks.setdefault(name, array("i")).extend(lists[id(chunks)])

    def _add_items(self, stored: dict[Any, Any], skimmer: Skimmer) -> None:
        if sum(len(index.args) for index in stored if index.name == SKIMMED) != len(skimmer.names):
            raise Unskimmable  # some belong to another dict
        built = [(index.state, info.state) for index, info in stored.items() if index.name != SKIMMED]

        def column(spans: "array[int]", number: Callable[..., int], values: list[Any]) -> Numbers:
            return _joined(_translated(skimmer, spans, number), list(map(number, values)))

        def counts(skimmed: "array[int]", name: str) -> Numbers:
            return _joined(np.frombuffer(skimmed, np.int64), [int.__index__(info[name]) for _, info in built])

        encodings = [self._encoding(info.get("transform_descriptors")) for _, info in built]
        self._items.append(
            Items(
                column(skimmer.names, self._name, [index["fqn"] for index, _ in built]),
                column(skimmer.corners, self._corner, [index.get("offset") for index, _ in built]),
                column(skimmer.paths, self._path, [info["relative_path"] for _, info in built]),
                _joined(_translated(skimmer, skimmer.encodings, self._attribute_encoding), encodings),
                counts(skimmer.offsets, "offset"),
                counts(skimmer.lengths, "length"),
            )
        )

    def _box(self, chunk: Any) -> int:
        return self.boxes[_flat(chunk.state["offsets"]), _flat(chunk.state["sizes"])]

    def _name(self, name: Any) -> int:
        return self.names[str.__str__(name)]

    def _corner(self, corner: Any) -> int:
        return self.corners[None if corner is None else _flat(corner)]

    def _path(self, path: Any) -> int:
        return self.paths[str.__str__(path)]

    def _encoding(self, descriptors: Any) -> int:
        return self.encodings[tuple(map(str.__str__, (descriptors or ())[:8]))]

    def _attribute_encoding(self, name: Any = None, descriptors: Any = None) -> int:
        return self._encoding(descriptors if name == "transform_descriptors" else None)


def _attributes(source: Source, memo: Memo) -> dict[str, Any]:
    data = Storage(ReadAhead(source) if source.remote else source, 0, source.size)
    try:
        return entries(Unpickler(data, BUILDERS).load(memo))
    except PlansReached as reached:
        return reached.attributes


def _translated(skimmer: Skimmer, spans: "array[int]", number: Callable[..., int]) -> Numbers:
    """A column of spans, as the numbers of their values."""
    column, table = np.frombuffer(spans, np.intc), np.zeros(len(skimmer.spans), np.int64)
    table[column] = 1
    used = np.flatnonzero(table)
    table[used] = [number(*skimmer.spans.pushed(span)) for span in used.tolist()]
    return narrowed(table)[column]


def _joined(skimmed: Numbers, built: list[int]) -> Numbers:
    return np.concatenate([narrowed(skimmed), narrowed(np.array(built, np.int64))])


def narrowed(numbers: Numbers) -> Numbers:
    """In the smallest type that holds them."""
    if numbers.min(initial=0) < 0:
        raise ValueError("a negative position")
    largest = numbers.max(initial=0)
    return numbers.astype(np.min_scalar_type(largest) if largest < 1 << 32 else np.int64, copy=False)


def _flat(numbers: Any) -> Shape:
    if len(numbers) > limits.DIMENSIONS or not set(map(type, numbers)) <= {int}:
        raise ValueError(f"a corner or size that is not at most {limits.DIMENSIONS} whole numbers")
    return tuple(numbers)
