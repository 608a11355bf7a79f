"""torch.distributed.checkpoint folders. Each chunk is a whole torch zip inside a `.distcp` file."""

import re
from array import array
from functools import partial
from typing import Any

from emacli.base import limits
from emacli.base.errors import DamagedError, EmacliError, UnfinishedError
from emacli.formats.pieces import check_cover
from emacli.formats.safetensors import is_safetensors, read_safetensors
from emacli.formats.torch import read as torch_files
from emacli.formats.torch.builders import check_shape, torch_dtype
from emacli.storage.compressed import Decoded, zstd
from emacli.storage.places import Place
from emacli.storage.sources import Memory, Source
from emacli.tensors.records import (
    Checkpoint,
    Deferred,
    Piece,
    Shape,
    Sharded,
    Storage,
    Tensor,
    Unreadable,
    entries,
    lookup,
)

METADATA = re.compile(r"(__\d+)?\.metadata")
Boxes = tuple[tuple[Shape, Shape], ...]


class _Chunks:
    """Where the chunks are. Packed, since a long series of large saves has millions of them."""

    def __init__(self, folder: Place) -> None:
        self.folder = folder
        self.files: list[Source] = []
        self._file_numbers: dict[str, int] = {}
        self._ranges = array("q")  # file, offset, length and whether it is compressed
        self._boxes: list[Boxes | None] = []  # set at each tensor's first chunk

    def add(self, name: str, infos: list[Any], boxes: Boxes) -> int:
        first = len(self._boxes)
        for info in infos:
            path, offset, length = info["relative_path"], info["offset"], info["length"]
            if path not in self._file_numbers:
                place = self.folder.inside(path)
                if not place.exists():
                    raise DamagedError(f"{self.folder}: its metadata names {path}, which is missing")
                self._file_numbers[path] = len(self.files)
                self.files.append(place.open())
            file = self._file_numbers[path]
            if min(offset, length) < 0 or offset + length > self.files[file].size:
                raise DamagedError(f"{self.files[file].name}: cut short: '{name}' lies outside the file")
            encodings = info.get("transform_descriptors") or []
            if encodings and [encoding.partition("/")[0] for encoding in encodings] != ["stream.zstd"]:
                raise EmacliError(f"{self.folder}: '{name}' is encoded with {encodings}; emacli decodes only zstd")
            self._ranges.extend((file, offset, length, bool(encodings)))
            self._boxes.append(boxes if len(self._boxes) == first else None)
        return first

    def load(self, chunk: int) -> Any:
        file, offset, length, compressed = self._ranges[4 * chunk : 4 * chunk + 4]
        data = Storage(self.files[file], offset, length)
        if compressed:
            decoded = Decoded(data.source, offset, length, zstd)
            data = Storage(decoded, 0, decoded.size)
        return torch_files.read_zip(data, set())[0]

    def pieces(self, key: tuple[str, int]) -> list[Piece]:
        name, first = key
        pieces = []
        for chunk, (corner, sizes) in enumerate(self._boxes[first] or (), first):
            file, offset = self._ranges[4 * chunk : 4 * chunk + 2]
            if is_safetensors(self.files[file].read(offset, 9)):
                tensor = read_safetensors(self.files[file], offset)[0].get(name)
            else:
                tensor = self.load(chunk)
            if not isinstance(tensor, Tensor) or tensor.shape != sizes:
                raise DamagedError(f"{self.folder}: a chunk does not have the shape {sizes} that the metadata gives")
            pieces.append((corner, tensor))
        return pieces


def is_dcp(folder: Place) -> bool:
    return any(name.endswith(".distcp") or METADATA.fullmatch(name) for name in folder.children)


def read_dcp(folder: Place) -> Checkpoint:
    places = [place for name, place in folder.children.items() if METADATA.fullmatch(name)]
    if not places:
        raise UnfinishedError(f"{folder}: unfinished: it has .distcp files, but not the .metadata that is written last")
    checkpoint = Checkpoint(folder, "distributed checkpoint", {}, [place.open() for place in places])
    described: dict[str, Any] = {}
    paths: dict[str, Any] = {}
    boxes: dict[str, dict[Shape, Shape]] = {}
    stored: dict[tuple[str, Any], Any] = {}
    for source in checkpoint.files:  # several, if the ranks saved without collectives
        if source.size > limits.PICKLE_BYTES:
            raise EmacliError(f"{source.name}: over the limit of {limits.PICKLE_BYTES:,} bytes")
        pickled = Memory(source.name, source.read(0, source.size))
        metadata = entries(torch_files.read_pickle(Storage(pickled, 0, source.size), set())[0])
        described |= metadata["state_dict_metadata"]
        paths |= metadata.get("planner_data") or {}
        for name, item in metadata["state_dict_metadata"].items():
            for chunk in lookup(item, "chunks") or ():
                if 0 not in chunk.state["sizes"]:
                    boxes.setdefault(name, {})[_flat(chunk.state["offsets"])] = _flat(chunk.state["sizes"])
        for index, info in metadata["storage_data"].items():
            offset = index.state.get("offset")
            stored[str.__str__(index.state["fqn"]), None if offset is None else _flat(offset)] = info.state

    chunks = _Chunks(folder)
    find = chunks.pieces
    checked: dict[tuple[Shape, Boxes], tuple[Shape, Boxes]] = {}
    value: object
    for name, item in described.items():
        if "size" not in entries(item):
            value = Deferred(partial(chunks.load, chunks.add(name, [stored[name, None]], ())))
        else:
            layout = (_flat(item.state["size"]), tuple(boxes.get(name, {}).items()))
            if layout not in checked:
                check_cover(folder.path, name, check_shape(layout[0]), list(layout[1]))
            shape, cuts = checked.setdefault(layout, layout)
            symbol = item.state["properties"].state[0]
            dtype = torch_dtype(symbol)
            first = chunks.add(name, [stored[name, corner] for corner, _ in cuts], cuts)
            value = Sharded(dtype, shape, find if cuts else list, (name, first) if cuts else ()) if dtype else None
            value = value or Unreadable(symbol.name)
        *parents, leaf = paths.get(name) or (name,)
        node = checkpoint.tree
        for key in parents:
            node = node.setdefault(_key(key), {})
        node[_key(leaf)] = value
    checkpoint.files += chunks.files
    return checkpoint


def _flat(numbers: Any) -> Shape:
    sum(numbers)  # fails on nested tuples, which cannot be hashed safely
    return tuple(numbers)


def _key(key: Any) -> str | int:
    if type(key) not in (str, int):
        raise TypeError("a path that is not made of names and positions")
    return key
