"""torch.distributed.checkpoint folders: `.metadata` says where in the ranks' `.distcp` files each chunk is."""

from contextlib import nullcontext
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from emacli.base.errors import DamagedError, EmacliError, UnfinishedError
from emacli.base.text import natural_key
from emacli.base.threads import map_ahead, process_lock
from emacli.formats.dcp_chunks import RankFiles, StoredChunks, load_item, shared
from emacli.formats.dcp_metadata import Metadata, Numbers, narrowed
from emacli.formats.pieces import whole_grid
from emacli.formats.torch.builders import check_shape, torch_dtype
from emacli.storage.places import Place
from emacli.storage.ranges import REQUEST
from emacli.storage.sources import Memory, Source
from emacli.tensors.grid import Grid
from emacli.tensors.records import Checkpoint, Deferred, Shape, Sharded, Storage, Unreadable, entries

_grids: WeakValueDictionary[tuple[Shape, bytes], Grid] = WeakValueDictionary()
_large_metadata = process_lock()  # reading several at once would take more memory, and no less time


def read_dcp(folder: Place, places: list[Place]) -> Checkpoint:
    """`places` are its metadata files."""
    if not places:
        raise UnfinishedError(f"{folder}: unfinished: it has .distcp files, but not the .metadata that is written last")
    checkpoint = Checkpoint(folder, "distributed checkpoint", {}, [place.open() for place in places])
    with _large_metadata if sum(source.size for source in checkpoint.files) > 4 * REQUEST else nullcontext():
        metadata = Metadata()
        for source in map_ahead(_fetched, checkpoint.files, 16) if folder.remote else checkpoint.files:
            metadata.add(source)
        save = _Save(folder, metadata)
        for name, item in metadata.described.items():
            *parents, leaf = metadata.nesting.get(name) or (name,)
            node = checkpoint.tree
            for key in parents:
                node = node.setdefault(_key(key), {})
            node[_key(leaf)] = save.tensor(name, item) if "size" in entries(item) else save.other(name)
    checkpoint.files += save.ranks.sources
    return checkpoint


def _fetched(source: Source) -> Source:
    return Memory(source.name, source.read(0, source.size)) if source.size <= REQUEST else source


class _Save:
    """Matches the chunks that each tensor declares with the items that say where they are stored."""

    def __init__(self, folder: Place, metadata: Metadata) -> None:
        self._folder, self._metadata, self._items = folder, metadata, metadata.take_items()
        paths = sorted(metadata.paths, key=natural_key)  # so in the order of the ranks
        self.ranks = RankFiles([self._open(path) for path in paths])
        self._files = narrowed(np.argsort([metadata.paths[path] for path in paths]))
        self._sizes = np.array([source.size for source in self.ranks.sources], np.int64)
        self._by_name = np.argsort(self._items.names, kind="stable")
        self._name_ends = np.append(0, np.bincount(self._items.names, minlength=len(metadata.names)).cumsum())
        self._boxes, self._encodings = list(metadata.boxes), list(metadata.encodings)
        self._cuts: dict[tuple[Shape, bytes], tuple[Grid, Numbers]] = {}

    def _open(self, path: str) -> Source:
        place = self._folder.children.get(path) or self._folder.inside(path)  # a listing knows the sizes
        if not place.exists():
            raise DamagedError(f"{self._folder}: its metadata names {path}, which is missing")
        return place.open()

    def other(self, name: str) -> Deferred:
        rows = self._rows(name, np.array([self._metadata.corners[None]]))
        (file,), (offset,), (length,) = (column.tolist() for column in self._places(name, rows))
        data, is_compressed = Storage(self.ranks.sources[file], offset, length), self._is_compressed(name, rows)
        return Deferred(partial(load_item, data, is_compressed), None if is_compressed else data)

    def tensor(self, name: str, item: Any) -> Sharded | Unreadable:
        shape, symbol = check_shape(item.state["size"]), item.state["properties"].state[0]
        grid, corners = self._cut(name, shape)
        rows = self._rows(name, corners)
        files, offsets, lengths = self._places(name, rows)
        dtype, is_compressed = torch_dtype(symbol), self._is_compressed(name, rows)
        if dtype is None:
            return Unreadable(symbol.name)
        if not len(grid):
            return Sharded(dtype, shape, list, ())
        # A zip is longer than its values, unless it is compressed.
        is_bare = not is_compressed and bool((lengths == grid.counts * dtype.size).all())
        files, offsets, lengths = (shared(narrowed(column)) for column in (files, offsets, lengths))
        chunks = StoredChunks(name, dtype, grid, self.ranks, files, offsets, lengths, is_compressed, is_bare)
        return Sharded(dtype, shape, StoredChunks.pieces, chunks, chunks=chunks)

    def _cut(self, name: str, shape: Shape) -> tuple[Grid, Numbers]:
        """A tensor's grid, and the number of each box's corner. Replicas count once, and empty chunks not at all."""
        numbers = self._metadata.chunks[name]
        key = (shape, numbers.tobytes())
        if key not in self._cuts:
            boxes = sorted(dict(box for box in map(self._boxes.__getitem__, numbers) if 0 not in box[1]).items())
            grid = whole_grid(self._folder.path, name, shape, boxes)
            grid = _grids.setdefault((shape, grid.corners.tobytes() + grid.sizes.tobytes()), grid)
            self._cuts[key] = grid, np.array([self._metadata.corners[corner] for corner, _ in boxes], np.int64)
        return self._cuts[key]

    def _rows(self, name: str, corners: Numbers) -> Numbers:
        """The items of a name that have these corners."""
        number = self._metadata.names.get(name)
        rows = self._by_name[slice(0) if number is None else slice(*self._name_ends[number : number + 2])]
        rows = rows[np.argsort(self._items.corners[rows], kind="stable")]
        found = self._items.corners[rows]
        positions = found.searchsorted(corners, "right") - 1
        if (positions < 0).any() or (found[positions] != corners).any():
            raise DamagedError(f"{self._folder}: its metadata does not say where all of '{name}' is stored")
        return rows[positions]

    def _places(self, name: str, rows: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        items = self._items
        files, offsets, lengths = self._files[items.paths[rows]], items.offsets[rows], items.lengths[rows]
        if len(outside := files[offsets > self._sizes[files] - lengths]):
            raise DamagedError(f"{self.ranks.sources[outside[0]].name}: cut short: '{name}' lies outside the file")
        return files, offsets, lengths

    def _is_compressed(self, name: str, rows: Numbers) -> bool:
        numbers = self._items.encodings[rows]
        encoding = self._encodings[numbers.max()] if len(numbers) else ()
        is_known = [own.partition("/")[0] for own in encoding] in ([], ["stream.zstd"])
        if not is_known or (numbers != numbers[:1]).any():
            raise EmacliError(f"{self._folder}: '{name}' is encoded with {list(encoding)}; emacli decodes only zstd")
        return bool(encoding)


def _key(key: Any) -> str | int:
    if type(key) not in (str, int):
        raise TypeError("a path that is not made of names and positions")
    return key
