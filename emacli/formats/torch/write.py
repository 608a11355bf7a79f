"""Lays out state dicts, tensors and plain values as `torch.save` would, without torch."""

import io
import json
import math
import pickle
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

from emacli.base.errors import EmacliError
from emacli.formats.archive import Member, zip_segments
from emacli.formats.layout import OutputLayout, Slot
from emacli.formats.torch.read import RECIPE_MEMBER
from emacli.tensors.dtypes import DType
from emacli.tensors.records import Shape, row_major

_PLAIN = (str, bytes, int, float, bool, type(None))
_CALL = pickle.EMPTY_TUPLE + pickle.REDUCE
_NEW_ORDERED_DICT = pickle.GLOBAL + b"collections\nOrderedDict\n" + pickle.BINPUT + b"\0" + _CALL
_ORDERED_DICT = pickle.BINGET + b"\0" + _CALL  # once the class is in the memo


def plain(value: Any, depth: int = 0) -> Any:
    """A copy made only of what `torch.load(weights_only=True)` accepts. ValueError if there is anything else."""
    if type(value) in _PLAIN:
        return value
    if depth < 4 and isinstance(value, dict) and len(value) < 1_000_000 >> 6 * depth:
        return {plain(key, depth + 1): plain(item, depth + 1) for key, item in value.items()}
    if depth < 4 and type(value) in (list, tuple) and len(value) < 1_000_000 >> 6 * depth:
        return type(value)(plain(item, depth + 1) for item in value)
    raise ValueError


def is_plain(value: Any) -> bool:
    try:
        plain(value)
    except ValueError:
        return False
    return True


def torch_layout(slots: Sequence[Slot], extras: dict[str, Any], versions: Any, recipe: dict[str, Any]) -> OutputLayout:
    """`extras` are plain entries such as `_extra_state`; `versions` is the state dict's `_metadata`."""
    parts = [_NEW_ORDERED_DICT, pickle.MARK]
    seen: set[str] = set()
    for index, slot in enumerate(slots):
        before, after = _tensor_of(slot, _ORDERED_DICT)
        for name in slot.names:
            if name in seen:
                raise EmacliError(f"two tensors would be named '{name}' in the output")
            seen.add(name)
            parts += [_text(name), before, _text(str(index)), after]
    for name, value in extras.items():
        parts += [_text(name), pickled(value)]
    parts.append(pickle.SETITEMS)
    if versions:
        parts += [pickled({"_metadata": versions}), pickle.BUILD]
    members = _members(b"".join(parts), range(len(slots)))
    members.append((f"archive/{RECIPE_MEMBER}", json.dumps(recipe).encode()))
    layout = OutputLayout()
    layout.add_segments("", slots, partial(zip_segments, slots, members), needs_crcs=True)
    return layout


def tensor_members(slot: Slot, index: int) -> list[Member]:
    """Those of the zip that holds one tensor."""
    before, after = _tensor_of(slot, _NEW_ORDERED_DICT)
    return _members(before + _text("0") + after, [index])


def saved_value(value: Any) -> bytes:
    """The zip that holds a plain value."""
    segments = zip_segments([], _members(pickled(plain(value)), []), ())
    return b"".join(data for data in segments if isinstance(data, bytes))


def _members(opcodes: bytes, storages: Iterable[int]) -> list[Member]:
    return [
        ("archive/data.pkl", pickle.PROTO + b"\2" + opcodes + pickle.STOP),
        ("archive/byteorder", b"little"),
        *((f"archive/data/{key}", [slot]) for key, slot in enumerate(storages)),
        ("archive/version", b"3\n"),
    ]


def _tensor_of(slot: Slot, hooks: bytes) -> tuple[bytes, bytes]:
    if slot.dtype.size == 3:
        raise EmacliError(f"'{slot.names[0]}' is {slot.dtype}, which torch lacks. Write safetensors instead")
    return _tensor(slot.dtype, slot.shape, hooks)


@lru_cache(maxsize=4096)
def _tensor(dtype: DType, shape: Shape, hooks: bytes) -> tuple[bytes, bytes]:
    """The opcodes that rebuild a tensor, before and after its storage's key."""
    typed = dtype.storage is not None
    storage = f"torch.{dtype.storage}" if typed else "torch.storage.UntypedStorage"
    before = pickled_global(f"torch._utils._rebuild_tensor_v{2 if typed else 3}") + pickle.MARK * 2
    after = _text("cpu") + pickled(math.prod(shape) * (1 if typed else dtype.size)) + pickle.TUPLE + pickle.BINPERSID
    after += pickled(0) + pickled(shape) + pickled(row_major(shape)) + pickle.NEWFALSE + hooks
    after += b"" if typed else pickled_global(f"torch.{dtype.name}")
    return before + _text("storage") + pickled_global(storage), after + pickle.TUPLE + pickle.REDUCE


def pickled_global(name: str) -> bytes:
    return pickle.GLOBAL + "\n".join(name.rsplit(".", 1)).encode() + b"\n"


def _text(text: str) -> bytes:
    data = text.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + len(data).to_bytes(4, "little") + data


def pickled(value: Any) -> bytes:
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, protocol=2)
    pickler.fast = True  # no memo, so the opcodes can be spliced into another pickle
    pickler.dump(value)
    return buffer.getvalue()[2:-1]
