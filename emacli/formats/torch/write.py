"""Lays out a state dict as `torch.save` would, without torch."""

import io
import json
import math
import pickle
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from emacli.base.errors import EmacliError
from emacli.formats.archive import Member, add_zip
from emacli.formats.layout import OutputLayout, Slot
from emacli.formats.torch.read import RECIPE_MEMBER
from emacli.tensors.dtypes import DType
from emacli.tensors.records import Shape, row_major

_PLAIN = (str, bytes, int, float, bool, type(None))
_ORDERED_DICT = pickle.BINGET + b"\0" + pickle.EMPTY_TUPLE + pickle.REDUCE


def plain(value: Any, depth: int = 0) -> Any:
    """A copy made only of what `torch.load(weights_only=True)` accepts. ValueError if there is anything else."""
    if type(value) in _PLAIN:
        return value
    if depth < 4 and isinstance(value, dict) and len(value) < 1_000_000 >> 6 * depth:
        return {plain(key, depth + 1): plain(item, depth + 1) for key, item in value.items()}
    if depth < 4 and type(value) in (list, tuple) and len(value) < 1_000_000 >> 6 * depth:
        return type(value)(plain(item, depth + 1) for item in value)
    raise ValueError


def torch_layout(slots: Sequence[Slot], extras: dict[str, Any], versions: Any, recipe: dict[str, Any]) -> OutputLayout:
    """`extras` are plain entries such as `_extra_state`; `versions` is the state dict's `_metadata`."""
    parts = [pickle.PROTO + b"\2", _global("collections.OrderedDict"), pickle.BINPUT + b"\0"]
    parts += [pickle.EMPTY_TUPLE, pickle.REDUCE, pickle.MARK]
    seen: set[str] = set()
    for index, slot in enumerate(slots):
        if slot.dtype.size == 3:
            raise EmacliError(f"'{slot.names[0]}' is {slot.dtype}, which torch lacks. Write safetensors instead")
        before, after = _tensor(slot.dtype, slot.shape)
        for name in slot.names:
            if name in seen:
                raise EmacliError(f"two tensors would be named '{name}' in the output")
            seen.add(name)
            parts += [_text(name), before, _text(str(index)), after]
    for name, value in extras.items():
        parts += [_text(name), _value(value)]
    parts.append(pickle.SETITEMS)
    if versions:
        parts += [_value({"_metadata": versions}), pickle.BUILD]
    members: list[Member] = [
        ("data.pkl", b"".join(parts) + pickle.STOP),
        ("byteorder", b"little"),
        *((f"data/{index}", [index]) for index in range(len(slots))),
        ("version", b"3\n"),
        (RECIPE_MEMBER, json.dumps(recipe).encode()),
    ]
    layout = OutputLayout()
    add_zip(layout, "", slots, [(f"archive/{name}", content) for name, content in members])
    return layout


@lru_cache(maxsize=4096)
def _tensor(dtype: DType, shape: Shape) -> tuple[bytes, bytes]:
    """The opcodes that rebuild a tensor, before and after its storage's key."""
    typed = dtype.storage is not None
    storage = f"torch.{dtype.storage}" if typed else "torch.storage.UntypedStorage"
    before = _global(f"torch._utils._rebuild_tensor_v{2 if typed else 3}") + pickle.MARK * 2
    after = _text("cpu") + _value(math.prod(shape) * (1 if typed else dtype.size)) + pickle.TUPLE + pickle.BINPERSID
    after += _value(0) + _value(shape) + _value(row_major(shape)) + pickle.NEWFALSE + _ORDERED_DICT
    after += b"" if typed else _global(f"torch.{dtype.name}")
    return before + _text("storage") + _global(storage), after + pickle.TUPLE + pickle.REDUCE


def _global(name: str) -> bytes:
    return pickle.GLOBAL + "\n".join(name.rsplit(".", 1)).encode() + b"\n"


def _text(text: str) -> bytes:
    data = text.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + len(data).to_bytes(4, "little") + data


def _value(value: Any) -> bytes:
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, protocol=2)
    pickler.fast = True  # no memo, so the opcodes can be spliced into another pickle
    pickler.dump(value)
    return buffer.getvalue()[2:-1]
