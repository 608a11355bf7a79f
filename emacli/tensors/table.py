"""A weight set in columns, so that a long series costs a few bytes a tensor and not a set of objects."""

from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter

import numpy as np

from emacli.storage.sources import Memory, Source
from emacli.tensors.dtypes import DType
from emacli.tensors.grid import Indices as Indices
from emacli.tensors.records import Shape, Sharded, Storage, Tensor, Weight

SOURCE, START, SIZE, OFFSET = range(4)
_NOWHERE = Storage(Memory("", b""), 0, 0)


@dataclass(frozen=True, eq=False)
class Layout:
    """What the checkpoints of one run have in common. They share one of these."""

    names: tuple[str, ...]
    dtypes: tuple[DType, ...]
    shapes: tuple[Shape, ...]
    strides: tuple[Shape | None, ...]
    places: dict[bytes, Indices] = field(default_factory=dict)  # most files of a run are laid out alike, too

    @cached_property
    def rows(self) -> dict[str, int]:
        return dict(zip(self.names, range(len(self.names)), strict=True))

    @cached_property
    def kinds(self) -> frozenset[DType]:
        return frozenset(self.dtypes)

    @cached_property
    def has_strides(self) -> bool:
        return any(self.strides)


class Table:
    def __init__(self, tensors: dict[str, Weight], layouts: list[Layout] | None = None) -> None:
        """`layouts` holds those seen so far, and gains this table's if it is new."""
        weights = list(tensors.values())
        self.special: list[Weight | None] = []  # sharded or flagged tensors, which the columns cannot describe
        if set(map(type, weights)) != {Tensor} or any(map(attrgetter("flags"), weights)):
            self.special = [None if isinstance(w, Tensor) and not w.flags else w for w in weights]
            weights = [w if isinstance(w, Tensor) else Tensor(w.dtype, w.shape, _NOWHERE) for w in weights]
        dtypes, shapes, storages, offsets, strides, _ = zip(*weights, strict=True)
        layouts = [] if layouts is None else layouts
        fields = (tuple(tensors), dtypes, shapes, strides)
        known = next((k for k in layouts if (k.names, k.dtypes, k.shapes, k.strides) == fields), None)
        self.layout = known or Layout(*fields)
        if known is None:
            layouts.append(self.layout)

        places = np.empty((len(weights), 4), np.int64)
        if storages.count(storages[0]) == len(storages):
            storages = storages[:1]
        sources = list(map(attrgetter("source"), storages))
        self.sources: list[Source] = list(dict.fromkeys(sources))
        numbers = dict(zip(self.sources, range(len(self.sources)), strict=True))
        places[:, SOURCE] = list(map(numbers.__getitem__, sources))
        places[:, START], places[:, SIZE], crcs = (
            list(map(attrgetter(name), storages)) for name in ("start", "size", "crc")
        )
        places[:, OFFSET] = offsets
        data = places.tobytes()
        self.places = self.layout.places.setdefault(data, np.frombuffer(data, np.int64).reshape(-1, 4))
        self.crcs = np.broadcast_to(np.array(crcs, np.uint32), len(weights))

    def tensor(self, row: int) -> Weight:
        if self.special and (special := self.special[row]):
            return special
        source, start, size, offset = self.places[row].tolist()
        layout = self.layout
        storage = Storage(self.sources[source], start, size, int(self.crcs[row]))
        return Tensor(layout.dtypes[row], layout.shapes[row], storage, offset, layout.strides[row])

    def tensors(self) -> dict[str, Weight]:
        return {name: self.tensor(row) for row, name in enumerate(self.layout.names)}

    @cached_property
    def remote(self) -> bool:
        first = self.tensor(0)
        return first.chunks.remote if isinstance(first, Sharded) and first.chunks else self._source_of(0).remote

    def file_of(self, row: int) -> str:
        return self._source_of(row).name

    def _source_of(self, row: int) -> Source:
        tensor = self.tensor(row)
        if isinstance(tensor, Sharded) and tensor.chunks:
            return tensor.chunks.places(range(1))[0][0]
        pieces = [tensor] if isinstance(tensor, Tensor) else [piece for _, piece in tensor.pieces()]
        return pieces[0].storage.source if pieces else _NOWHERE.source

    def ties(self) -> dict[int, int]:
        """Rows that are the same tensor as an earlier row, and that row."""
        where = (self.places[:, SOURCE] << 44) + self.places[:, START] + self.places[:, OFFSET]
        order = np.argsort(where, kind="stable")
        repeated = np.flatnonzero(np.diff(where[order]) == 0)
        first: dict[object, int] = {}
        rows = sorted({*order[repeated].tolist(), *order[repeated + 1].tolist()})
        pairs = {row: first.setdefault(self.tensor(row).identity, row) for row in rows}
        return {row: twin for row, twin in pairs.items() if row != twin and 0 not in self.layout.shapes[row]}
