"""safetensors files: reading the header, and laying one out."""

import json
import math
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

from emacli.base import limits
from emacli.base.errors import DamagedError, EmacliError
from emacli.formats.layout import OutputLayout, Slot
from emacli.formats.torch.builders import check_shape
from emacli.storage.sources import Source
from emacli.tensors import dtypes
from emacli.tensors.dtypes import DType
from emacli.tensors.records import Shape, Storage, Tensor, many_tensors

RECIPE_KEY = "emacli"
RECORD_KEY = "emacli.recording"


def is_safetensors(head: bytes) -> bool:
    """By a file's first nine bytes: a length below 4 GiB, and the brace that opens the header."""
    return head[8:9] == b"{" and head[4:8] == bytes(4)


def read_safetensors(source: Source, start: int = 0) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors in file order, and the metadata. They fill the file from `start` on."""
    length = int.from_bytes(source.read(start, 8), "little")
    if length > limits.HEADER_BYTES:
        raise EmacliError(f"{source.name}: its header is {length:,} bytes, over the limit of {limits.HEADER_BYTES:,}")
    storage = Storage(source, start + 8 + length, source.size - start - 8 - length)
    text = source.read(start + 8, length)
    if text.count(b'"data_offsets"') > limits.TENSORS:
        raise EmacliError(f"{source.name}: it has more tensors than the limit of {limits.TENSORS:,}")
    try:
        header = _parse_header(text)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedError(f"{source.name}: its safetensors header is invalid ({error})") from None
    if (end := header.offsets[-1]) != storage.size:
        state = "cut short" if end > storage.size else "too long"
        raise DamagedError(f"{source.name}: {state}: it has {source.size:,} bytes, but needs {storage.start + end:,}")
    tensors = many_tensors(header.dtypes, header.shapes, repeat(storage), header.offsets)
    return dict(zip(header.names, tensors, strict=True)), dict(header.metadata)


class _Header(NamedTuple):
    metadata: dict[str, str]
    names: list[str]
    dtypes: list[DType]
    shapes: list[Shape]
    offsets: list[int]  # of each tensor, and then the end


@lru_cache(maxsize=1)  # the saves of a run mostly have the very same header
def _parse_header(text: bytes) -> _Header:
    entries = json.loads(text)
    header = _Header(entries.pop("__metadata__", None) or {}, [], [], [], [0])
    if not all(type(value) is str for value in header.metadata.values()):
        raise ValueError("metadata that is not text")
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        dtype, shape, size = _layout(entry["dtype"], *entry["shape"])
        start = header.offsets[-1]
        if entry["data_offsets"] != [start, start + size]:
            raise ValueError(f"the bytes of '{name}' do not follow the previous tensor's, or do not fit its shape")
        header.names.append(name)
        header.dtypes.append(dtype)
        header.shapes.append(shape)
        header.offsets.append(start + size)
    return header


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


# Hashes of the file itself. kohya's `ss_*` hashes are of the base model, and stay true.
_FALSE_NOW = re.compile(r"sshs_.*|DCP_.*|(?!ss_).*(hash|sha\d+|md5|checksum).*", re.I)


def output_metadata(carried: dict[str, str], recipe: dict[str, Any]) -> dict[str, str]:
    kept = {key: value for key, value in sorted(carried.items()) if not _FALSE_NOW.fullmatch(key)}
    return kept | {"format": "pt", RECIPE_KEY: json.dumps(recipe, separators=(",", ":"))}


def header_of(tensors: Sequence[tuple[str, Slot]], metadata: dict[str, str]) -> bytes:
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, slot in tensors:
        dtype, shape = slot.dtype, slot.shape
        if dtype.safetensors is None:
            raise EmacliError(f"'{name}' is {dtype}, which safetensors cannot hold. Write a .pt file instead")
        if name in header:
            raise EmacliError(f"two tensors would be named '{name}' in the output")
        if dtype.per_element > 1:
            shape = (*shape[:-1], shape[-1] * dtype.per_element)
        header[name] = {"dtype": dtype.safetensors, "shape": shape, "data_offsets": (end, end := end + slot.size)}
    return framed_header(header)


def framed_header(header: dict[str, Any]) -> bytes:
    """The header after its length, padded so that the data is aligned."""
    try:
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False, check_circular=False).encode()
    except UnicodeEncodeError as error:
        raise EmacliError(f"a tensor name or metadata is not valid Unicode, which safetensors needs: {error}") from None
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def add_safetensors(
    layout: OutputLayout, name: str, slots: Sequence[Slot], names: list[tuple[str, int]], metadata: dict[str, str]
) -> None:
    """Add a file holding `names`, each with its slot. Wider types go first, which keeps every tensor aligned."""
    names = sorted(names, key=lambda pair: -(slots[pair[1]].dtype.size & ~1))
    header = header_of([(key, slots[index]) for key, index in names], metadata)
    offset = len(header)
    for _, index in names:
        layout.place(index, offset, slots[index].size)
        offset += slots[index].size
    layout.add_framed(name, offset, [(0, header)])


def all_names(slots: Sequence[Slot]) -> list[tuple[str, int]]:
    return [(name, index) for index, slot in enumerate(slots) for name in slot.names]
