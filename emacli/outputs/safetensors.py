"""Lays out a safetensors file."""

import json
import re
from collections.abc import Sequence
from typing import Any

from emacli.errors import EmacliError
from emacli.formats.safetensors import RECIPE_KEY
from emacli.outputs.layout import OutputLayout, Slot

# Hashes of the file itself. kohya's `ss_*` hashes are of the base model, and stay true.
_FALSE_NOW = re.compile(r"sshs_.*|DCP_.*|(?!ss_).*(hash|sha\d+|md5|checksum).*", re.I)


def output_metadata(carried: dict[str, str], recipe: dict[str, Any]) -> dict[str, str]:
    kept = {key: value for key, value in sorted(carried.items()) if not _FALSE_NOW.fullmatch(key)}
    return kept | {"format": "pt", RECIPE_KEY: json.dumps(recipe, separators=(",", ":"))}


def _header(tensors: Sequence[tuple[str, Slot]], metadata: dict[str, str]) -> bytes:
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
    header = _header([(key, slots[index]) for key, index in names], metadata)
    offset = len(header)
    for _, index in names:
        layout.place(index, offset)
        offset += slots[index].size
    layout.add_framed(name, offset, [(0, header)])


def all_names(slots: Sequence[Slot]) -> list[tuple[str, int]]:
    return [(name, index) for index, slot in enumerate(slots) for name in slot.names]
