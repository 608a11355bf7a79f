"""The safetensors header."""

import json
import math
from functools import lru_cache
from typing import Any

from emacli import dtypes, limits
from emacli.dtypes import DType
from emacli.errors import DamagedError, EmacliError
from emacli.formats.builders import check_shape
from emacli.records import Shape, Storage, Tensor
from emacli.storage.sources import Source

RECIPE_KEY = "emacli"


def is_safetensors(head: bytes) -> bool:
    """By a file's first nine bytes: a length below 4 GiB, and the brace that opens the header."""
    return head[8:9] == b"{" and head[4:8] == bytes(4)


def read_safetensors(source: Source) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors in file order, and the metadata."""
    length = int.from_bytes(source.read(0, 8), "little")
    if length > limits.HEADER_BYTES:
        raise EmacliError(f"{source.name}: its header is {length:,} bytes, over the limit of {limits.HEADER_BYTES:,}")
    storage = Storage(source, 8 + length, source.size - 8 - length)
    text = source.read(8, length)
    if text.count(b'"data_offsets"') > limits.TENSORS:
        raise EmacliError(f"{source.name}: it has more tensors than the limit of {limits.TENSORS:,}")
    try:
        header = json.loads(text)
        metadata = header.pop("__metadata__", None) or {}
        if not all(type(value) is str for value in metadata.values()):
            raise ValueError("metadata that is not text")
        tensors, end = _tensors(header, storage)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedError(f"{source.name}: its safetensors header is invalid ({error})") from None
    if end != storage.size:
        state = "cut short" if end > storage.size else "too long"
        raise DamagedError(f"{source.name}: {state}: it has {source.size:,} bytes, but needs {storage.start + end:,}")
    return tensors, metadata


def _tensors(header: dict[str, Any], storage: Storage) -> tuple[dict[str, Tensor], int]:
    tensors, end, new = {}, 0, tuple.__new__
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        dtype, shape, size = _layout(entry["dtype"], *entry["shape"])
        if entry["data_offsets"] != [end, end + size]:
            raise ValueError(f"the bytes of '{name}' do not follow the previous tensor's, or do not fit its shape")
        tensors[name] = new(Tensor, (dtype, shape, storage, end, None, 0))  # twice as fast as the constructor
        end += size
    return tensors, end


@lru_cache(maxsize=4096, typed=True)
def _layout(code: str, *sizes: int) -> tuple[DType, Shape, int]:
    if code not in dtypes.BY_SAFETENSORS:
        raise ValueError(f"unknown dtype {code}")
    dtype, shape = dtypes.BY_SAFETENSORS[code], check_shape(sizes)
    if dtype.per_element > 1:
        if not shape or shape[-1] % dtype.per_element:
            raise ValueError(f"{code} rows that do not fill whole bytes")
        shape = (*shape[:-1], shape[-1] // dtype.per_element)
    return dtype, shape, math.prod(shape) * dtype.size
