"""Hugging Face model folders: one weight file under a standard name, or shards with an index. Read and written."""

import re
from collections.abc import Sequence

from emacli.base.errors import DamagedError, EmacliError
from emacli.base.text import listing
from emacli.formats.files import read_file
from emacli.formats.layout import OutputLayout, Slot
from emacli.formats.pieces import join
from emacli.formats.safetensors import add_safetensors
from emacli.formats.sidecars import json_bytes, parse_mapping, read_mapping
from emacli.storage.places import Place
from emacli.tensors.records import WEIGHT_TYPES, Checkpoint, Piece, entries

# The stem that each library reads, and the one it writes safetensors under.
STANDARD_STEMS = {
    "model": "model",
    "pytorch_model": "model",
    "adapter_model": "adapter_model",
    "diffusion_pytorch_model": "diffusion_pytorch_model",
    "pytorch_lora_weights": "pytorch_lora_weights",
}
ADAPTER_STEMS = ("adapter_model", "pytorch_lora_weights")  # their loaders read no index
_STEMS = "|".join(STANDARD_STEMS)
# The libraries' own order of preference: safetensors first, and a single file before an index.
STANDARD_NAME = re.compile(
    rf"({_STEMS})(\.(?:fp16|bf16|fp32))?\.(safetensors|bin)(\.index(?:\.(?:fp16|bf16|fp32))?\.json)?"
)
INDEX_NAME = re.compile(r".+\.(safetensors|bin)\.index(\.\w+)?\.json")
SHARD_NAME = re.compile(r".*-\d{5}-of-(\d{5,6})(\.\w+)?\.(safetensors|bin)")
PIECES_KEY = "DCP_SHARDING_INFO"


def model_file(folder: Place, stem: str | None = None) -> Place | None:
    """The weight file or index that `from_pretrained` would open. A whole model comes before an adapter."""

    def preference(match: re.Match[str]) -> tuple[bool, ...]:
        is_variant = match[0].count(".") > (3 if match[4] else 1)
        return match[1] in ADAPTER_STEMS, is_variant, match[3] == "bin", bool(match[4])

    found = [match for match in map(STANDARD_NAME.fullmatch, folder.children) if match]
    found = [match for match in found if stem in (None, STANDARD_STEMS[match[1]])]
    return folder.children[min(found, key=preference)[0]] if found else None


def shard_files(folder: Place) -> list[Place]:
    return [place for name, place in folder.children.items() if SHARD_NAME.fullmatch(name)]


def read_index(index: Place) -> Checkpoint:
    weight_map = read_mapping(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or set(map(type, weight_map.values())) != {str}:
        raise DamagedError(f"{index}: not a shard index: it has no weight_map of tensor names to files")
    places = {name: index.parent.inside(name) for name in sorted(set(weight_map.values()))}
    if missing := [name for name, place in places.items() if not place.exists()]:
        raise DamagedError(f"{index}: it names shards that are missing: {listing(missing)}")
    shards = {name: read_file(place) for name, place in places.items()}
    contents = {name: entries(shard.tree) for name, shard in shards.items()}
    for key, name in weight_map.items():
        if key not in contents[name]:
            raise DamagedError(f"{places[name]}: it lacks '{key}', which the index places there")
    # Shard by shard, so that reading runs forwards through each file.
    tree = {k: v for name, held in contents.items() for k, v in held.items() if weight_map.get(k, name) == name}
    first = next(iter(shards.values()))
    files = [index.open(), *(file for shard in shards.values() for file in shard.files)]
    return Checkpoint(index, f"sharded {first.format}", tree, files, first.metadata, recipe=first.recipe)


def read_pieces(folder: Place) -> Checkpoint:
    """Shards without an index: the per-rank safetensors of torch's Hugging Face writer, or an unfinished save."""
    shards = [read_file(place) for place in shard_files(folder)]
    pieces: dict[str, list[Piece]] = {}
    for shard in shards:
        if PIECES_KEY not in shard.metadata:
            raise DamagedError(f"{folder}: it has shards, but not the *.index.json that is written after them")
        corners = parse_mapping(shard.metadata[PIECES_KEY], shard.place.path)
        for name, tensor in shard.tree.items():
            pieces.setdefault(name, []).append((tuple(corners[name]["saved_offsets"]), tensor))
    tree = {name: join(folder.path, name, found) for name, found in pieces.items()}
    return Checkpoint(folder, "distributed safetensors", tree, [file for shard in shards for file in shard.files])


def refuse_part(checkpoint: Checkpoint) -> None:
    """Refuse a file that holds only a part of a model but would pass for a whole one."""
    place, tree = checkpoint.place, entries(checkpoint.tree)
    shard = SHARD_NAME.fullmatch(place.name)
    is_zero = tree.get("param_shapes") and any(
        type(value) in WEIGHT_TYPES and value.shape == (0,) for value in entries(tree.get("module")).values()
    )
    if (shard and int(shard[1]) > 1) or PIECES_KEY in checkpoint.metadata or is_zero:
        raise EmacliError(f"{place}: only one shard of a checkpoint. Name its folder instead")


def add_model(
    layout: OutputLayout,
    folder: str,
    model_file: Place | None,
    slots: Sequence[Slot],
    names: list[tuple[str, int]],
    metadata: dict[str, str],
    shard_size: int,
) -> None:
    """Add weights under the name that the library which wrote `model_file` reads."""
    standard = STANDARD_NAME.fullmatch(model_file.name) if model_file else None
    stem = STANDARD_STEMS[standard[1]] if standard else "model"
    shards: list[list[tuple[str, int]]] = [[]]
    filled = 0
    for name, index in names:
        if shards[-1] and filled + slots[index].size > shard_size and stem not in ADAPTER_STEMS:
            shards.append([])
            filled = 0
        shards[-1].append((name, index))
        filled += slots[index].size
    if len(shards) == 1:
        add_safetensors(layout, f"{folder}{stem}.safetensors", slots, names, metadata)
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        add_safetensors(layout, folder + file, slots, shard, metadata)
        weight_map |= {name: file for name, _ in shard}
    index_file = {"metadata": {"total_size": sum(slots[i].size for _, i in names)}, "weight_map": weight_map}
    layout.add_bytes(f"{folder}{stem}.safetensors.index.json", json_bytes(index_file))
