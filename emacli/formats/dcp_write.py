"""Lays out a torch.distributed.checkpoint folder as one rank would save it, without torch."""

import pickle
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from emacli.base.errors import EmacliError
from emacli.formats.archive import Member, zip_segments
from emacli.formats.layout import NO_CRCS, OutputLayout, Segment, Slot, length
from emacli.formats.torch.write import pickled, pickled_global, tensor_members
from emacli.tensors.dtypes import DType
from emacli.tensors.records import Shape

Path = tuple[str | int, ...]
_DCP = "torch.distributed.checkpoint"


class Item(NamedTuple):
    """An entry of the flattened state dict."""

    path: Path
    whole: Slot | None  # None for an object, whose one slot holds what `torch.save` made of it
    chunks: list[tuple[Shape, int]]  # each one's corner and slot


class _Stored(NamedTuple):
    file: str
    offset: int
    length: int


def add_dcp(layout: OutputLayout, slots: Sequence[Slot], items: list[Item], file_size: int) -> None:
    """Names that share a slot point at the same bytes. `.metadata` comes after the files that it names."""
    is_tensor = {slot: item.whole is not None for item in items for _, slot in item.chunks}
    zips = {slot: tensor_members(slots[slot], slot) if is_zipped else None for slot, is_zipped in is_tensor.items()}
    stored: dict[int, _Stored] = {}
    files: list[list[int]] = [[]]
    offset = 0
    for slot in zips:
        size = sum(length(slots, segment) for segment in _segments(slots, zips, [slot], NO_CRCS))
        if offset and offset + size > file_size:
            files.append([])
            offset = 0
        files[-1].append(slot)
        stored[slot] = _Stored(f"__0_{len(files) - 1}.distcp", offset, size)
        offset += size
    for own in files:
        layout.add_segments(stored[own[0]].file, slots, partial(_segments, slots, zips, own), needs_crcs=True)
    layout.add_bytes(".metadata", _metadata(slots, items, stored))


def _segments(
    slots: Sequence[Slot], zips: dict[int, list[Member] | None], own: list[int], crcs: Sequence[int]
) -> Iterator[Segment]:
    for slot in own:
        members = zips[slot]
        yield from zip_segments(slots, members, crcs) if members else [slot]


def _metadata(slots: Sequence[Slot], items: list[Item], stored: dict[int, _Stored]) -> bytes:
    described: dict[bytes, bytes] = {}
    paths, places = {}, {}
    for path, whole, chunks in items:
        name = ".".join(map(str, path))
        if (key := pickled(name)) in described:
            raise EmacliError(f"two tensors would be named '{name}' in the output")
        boxes = tuple((corner, slots[slot].shape) for corner, slot in chunks)
        described[key] = _tensor(whole.dtype, whole.shape, boxes) if whole else _object("metadata.BytesStorageMetadata")
        paths[key] = pickled(path)
        for number, (corner, slot) in enumerate(chunks):
            where = {"offset": _size(corner), "index": pickled(number)} if whole else {}
            file, offset, size = map(pickled, stored[slot])
            info = _object("filesystem._StorageInfo", relative_path=file, offset=offset, length=size)
            places[_object("metadata.MetadataIndex", fqn=key, **where)] = info
    fields = {"state_dict_metadata": _dict(described), "planner_data": _dict(paths), "storage_data": _dict(places)}
    metadata = _object("metadata.Metadata", **fields, storage_meta=pickle.NONE, version=pickled("1.0.0"))
    return pickle.PROTO + b"\2" + metadata + pickle.STOP


@lru_cache(maxsize=4096)
def _tensor(dtype: DType, shape: Shape, boxes: tuple[tuple[Shape, Shape], ...]) -> bytes:
    layout = _call("torch.serialization._get_layout", "torch.strided")
    contiguous = _call(f"{_DCP}.metadata._MEM_FORMAT_ENCODING", 0)
    state = pickled_global(f"torch.{dtype.name}") + layout + pickle.NEWFALSE + contiguous + pickle.NEWFALSE
    properties = _built("metadata.TensorProperties", pickle.MARK + state + pickle.TUPLE)
    chunks = (_object("metadata.ChunkStorageMetadata", offsets=_size(at), sizes=_size(sizes)) for at, sizes in boxes)
    listed = pickle.EMPTY_LIST + pickle.MARK + b"".join(chunks) + pickle.APPENDS
    return _object("metadata.TensorStorageMetadata", properties=properties, size=_size(shape), chunks=listed)


def _object(name: str, **fields: bytes) -> bytes:
    return _built(name, _dict({_field(field): value for field, value in fields.items()}))


def _built(name: str, state: bytes) -> bytes:
    return pickled_global(f"{_DCP}.{name}") + pickle.EMPTY_TUPLE + pickle.NEWOBJ + state + pickle.BUILD


def _dict(pairs: dict[bytes, bytes]) -> bytes:
    return pickle.EMPTY_DICT + pickle.MARK + b"".join(key + value for key, value in pairs.items()) + pickle.SETITEMS


def _call(name: str, argument: object) -> bytes:
    return pickled_global(name) + pickled((argument,)) + pickle.REDUCE


@lru_cache(maxsize=4096)
def _size(shape: Shape) -> bytes:
    return _call("torch.Size", shape)


_field = lru_cache(pickled)
