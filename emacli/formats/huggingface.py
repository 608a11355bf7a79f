"""Hugging Face model folders: one weight file under a standard name, or shards with an index."""

import re

from emacli.errors import DamagedError, EmacliError
from emacli.formats.files import read_file
from emacli.formats.pieces import join
from emacli.formats.sidecars import parse_mapping, read_mapping
from emacli.records import WEIGHT_TYPES, Checkpoint, Piece, entries
from emacli.storage.places import Place
from emacli.text import listing

# The stem that each library reads, and the one it writes safetensors under.
STANDARD_STEMS = {
    "model": "model",
    "pytorch_model": "model",
    "adapter_model": "adapter_model",
    "diffusion_pytorch_model": "diffusion_pytorch_model",
    "pytorch_lora_weights": "pytorch_lora_weights",
}
_STEMS = "|".join(STANDARD_STEMS)
# The libraries' own order of preference: safetensors first, and a single file before an index.
STANDARD_NAME = re.compile(rf"({_STEMS})(\.(?:fp16|bf16|fp32))?\.(safetensors|bin)(\.index(?:\.\w+)?\.json)?")
SHARD_NAME = re.compile(r".*-\d{5}-of-(\d{5,6})(\.\w+)?\.(safetensors|bin)")
PIECES_KEY = "DCP_SHARDING_INFO"


def model_file(folder: Place) -> Place | None:
    """The weight file or index that `from_pretrained` would open."""
    found = [match for match in map(STANDARD_NAME.fullmatch, folder.children) if match]
    best = min(found, key=lambda m: (bool(m[2]), m[3] == "bin", bool(m[4])), default=None)
    return folder.children[best[0]] if best else None


def shard_files(folder: Place) -> list[Place]:
    return [place for name, place in folder.children.items() if SHARD_NAME.fullmatch(name)]


def read_model(place: Place) -> Checkpoint:
    checkpoint = _read_index(place) if place.name.endswith(".json") else read_file(place)
    checkpoint.model_file = place
    return checkpoint


def _read_index(index: Place) -> Checkpoint:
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
