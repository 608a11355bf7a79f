"""What `torch.save` and `pickle.dump` write: the zip format, the legacy format and plain pickles."""

import struct
from collections.abc import Iterable
from typing import Any

from zlib_ng import zlib_ng

from emacli.base import limits
from emacli.base.errors import DamagedError, EmacliError, NoWeightsError
from emacli.formats import archive
from emacli.formats.torch.batches import load_reusing_batches
from emacli.formats.torch.builders import BUILDERS, Typed, storage_type
from emacli.formats.torch.unpickle import Memo, Unpickler
from emacli.storage.sources import Memory
from emacli.tensors.records import BIG_ENDIAN, Storage

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
RECIPE_MEMBER = "emacli.json"
RECIPE_MARK = b"emacli-recipe"  # ends a legacy file or plain pickle, after the recipe and its length


def read_zip(data: Storage, inert: set[str]) -> tuple[Any, bytes | None]:
    """The saved object, and the recipe if there is one."""
    return read_members(data.source.name, archive.read_members(data), inert)


def pickle_member(members: Iterable[str]) -> str | None:
    return next((member for member in members if member.rpartition("/")[2] == "data.pkl"), None)


def read_members(name: str, members: dict[str, Storage], inert: set[str]) -> tuple[Any, bytes | None]:
    pickle_name = pickle_member(members)
    if pickle_name is None:
        raise NoWeightsError(f"{name}: a zip archive, but not one that torch.save wrote (it has no data.pkl)")
    top = pickle_name.removesuffix("data.pkl")
    if top + "constants.pkl" in members:
        raise EmacliError(f"{name}: a TorchScript archive, which emacli does not read. Save its state_dict() instead")
    order = members.get(top + "byteorder")
    flags = BIG_ENDIAN if order and order.size == len("big") else 0
    prefix = top + "data/"

    def persistent(identifier: Any) -> Typed:
        storage = members.get(prefix + identifier[2])
        if storage is None:
            raise DamagedError(f"{name}: the zip lacks the data of a tensor ({prefix}{identifier[2]})")
        return storage, storage_type(identifier[1]), flags

    def load(memo: Memo | None) -> Any:
        return Unpickler(Storage(Memory(name, pickled), 0, len(pickled)), BUILDERS, persistent, inert).load(memo)

    pickled = _verified(members[pickle_name], limits.PICKLE_BYTES, "pickle")
    is_usual = pickled.startswith(b"\x80\2") and not flags  # later protocols do not spell out the memo's slots
    tree = load_reusing_batches(load, pickled, members, prefix) if is_usual else load(None)
    recipe = members.get(top + RECIPE_MEMBER)
    return tree, _verified(recipe, limits.HEADER_BYTES, "recipe") if recipe else None


def _verified(member: Storage, limit: int, what: str) -> bytes:
    if member.size > limit:
        raise EmacliError(f"{member.source.name}: its {what} is over the limit of {limit:,} bytes")
    data = member.read()
    if member.crc and zlib_ng.crc32(data) != member.crc:
        raise DamagedError(f"{member.source.name}: its {what} fails the zip's CRC check, so the file is corrupt")
    return data


def read_pickle(data: Storage, inert: set[str], nested: bool = False) -> tuple[Any, str]:
    """The object in a legacy torch file or a plain pickle, and which of the two it was."""
    storages: dict[str, Typed] = {}

    def persistent(identifier: Any) -> Any:
        if identifier[0] == "module":  # a class, with its source code
            return identifier[1]
        _, kind, key, _, count, *view = identifier
        if type(key) is not str or type(count) is not int or count < 0 or any(view):
            raise ValueError("a storage record that torch 0.4 and later do not write")
        dtype = storage_type(kind)
        return storages.setdefault(key, (Storage(data.source, 0, count * dtype.size), dtype, 0))

    def embedded(blob: Any) -> Any:
        # Outside torch.save, each storage is pickled as a whole legacy file.
        if isinstance(blob, bytes):
            blob = Storage(Memory(f"a storage in {data.source.name}", blob), 0, len(blob))
        return read_pickle(blob, inert, nested=True)[0]

    builders = BUILDERS if nested else {**BUILDERS, "torch.storage._load_from_bytes": embedded}
    unpickler = Unpickler(data, builders, persistent, inert)
    first = unpickler.load()
    if type(first) is not int or first != LEGACY_MAGIC:
        if storages:
            raise DamagedError(f"{data.source.name}: a bare data.pkl, without its tensors. Give the whole torch file")
        return first, "pickle"
    _version, _system, tree, keys = (unpickler.load() for _ in range(4))
    if type(keys) is not list or not all(type(key) is str for key in keys) or set(keys) != storages.keys():
        raise DamagedError(f"{data.source.name}: its list of storages does not match its tensors")
    position = unpickler.position
    for key in keys:
        storage = storages[key][0]
        storage.start = position + 8  # after the element count
        position = storage.start + storage.size
    if position > data.start + data.size:
        raise DamagedError(f"{data.source.name}: cut short: it has {data.size:,} bytes, but needs {position:,}")
    return tree, "torch legacy"


def trailing_recipe(data: Storage) -> bytes | None:
    at = data.start + data.size - len(RECIPE_MARK) - 8
    if at < data.start or data.source.read(at + 8, len(RECIPE_MARK)) != RECIPE_MARK:
        return None
    (size,) = struct.unpack("<Q", data.source.read(at, 8))
    return data.source.read(at - size, size) if size <= limits.HEADER_BYTES else None
