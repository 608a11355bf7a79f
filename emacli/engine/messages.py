"""The ranks' messages, as JSON. Gloo does not check who connects, so a pickle would let anyone run code."""

import io
import sys
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from emacli.base.errors import EmacliError


def encode(value: Any) -> Any:
    """A message as JSON's types. Containers, arrays and records become lists that begin with their kind."""
    kind = type(value)
    if isinstance(value, np.ndarray | np.generic):
        np.save(file := io.BytesIO(), value, allow_pickle=False)
        return ["numpy", file.getvalue().hex()]
    if value is None or isinstance(value, str | int | float):
        return value
    if kind in (list, tuple, dict):
        return [kind.__name__, *map(encode, value.items() if kind is dict else value)]
    names = value._fields if hasattr(value, "_fields") else [field.name for field in fields(value)]
    return ["record", kind.__module__, kind.__name__, {name: encode(getattr(value, name)) for name in names}]


def decode(data: Any) -> Any:
    """Undoes `encode`. Of classes, it builds only emacli's own dataclasses and named tuples."""
    match data:
        case None | str() | int() | float():
            return data
        case ["numpy", text]:
            return np.load(io.BytesIO(bytes.fromhex(text)), allow_pickle=False)[()]
        case ["list" | "tuple" | "dict" as kind, *items]:
            return {"list": list, "tuple": tuple, "dict": dict}[kind](map(decode, items))
        case ["record", module, name, values] if module.startswith("emacli."):
            record = getattr(sys.modules.get(module), name, None)
            is_record = is_dataclass(record) or hasattr(record, "_fields")
            if isinstance(record, type) and is_record and record.__module__ == module:
                return record(**{key: decode(value) for key, value in values.items()})
    raise EmacliError(f"another rank sent {data!r:.80}, which is no message of this emacli version")
