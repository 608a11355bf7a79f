"""Lays out a model folder that `from_pretrained` opens."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from emacli.dtypes import DType
from emacli.formats.checkpoints import MANIFEST, has_number, is_checkpoint_folder
from emacli.formats.files import WEIGHT_SUFFIX
from emacli.formats.huggingface import STANDARD_NAME, STANDARD_STEMS
from emacli.formats.sidecars import read_mapping
from emacli.outputs.layout import OutputFile, OutputLayout, Slot
from emacli.outputs.safetensors import add_safetensors, all_names
from emacli.records import Checkpoint
from emacli.storage.places import Place
from emacli.storage.sources import Source

_NOT_MODEL = re.compile(
    r"\..*|.*\.index(\.\w+)?\.json|trainer_state\.json|latest|zero_to_\w+\.py|events\.out\..*|.*\.(log|h5|msgpack|onnx)"
    r"|.*\.distcp|CKPT\.yaml|(all|train|eval)_results\.json|runs|logs|wandb|__pycache__|\w+_ema\d*|" + MANIFEST
)
_MODULE_FOLDER = re.compile(r"\d_[A-Z][A-Za-z]+")  # sentence-transformers keeps layers such as 2_Dense apart
_CONFIGS = {"config.json", "adapter_config.json", "model_index.json"}


def folder_layout(
    slots: Sequence[Slot],
    template: Checkpoint,
    module: str | None,
    metadata: dict[str, str],
    recipe: dict[str, Any],
    shard_size: int,
    dtype: DType | None,
) -> OutputLayout:
    """`template` is the newest input, whose config, tokenizer and code files come along."""
    layout, names = OutputLayout(), all_names(slots)
    if template.parts and all(name.partition(".")[0] in template.parts for name, _ in names):
        for part, model_file in template.parts.items():
            own = [(name[len(part) + 1 :], index) for name, index in names if name.startswith(part + ".")]
            if own:
                _add_weights(layout, f"{part}/", model_file, slots, own, metadata, shard_size)
        _add_side_files(layout, template.place, "", dtype, set(template.parts))
    else:
        # A submodule's weights fit the config beside them only if that submodule is a whole component.
        found = template.parts.get(module or "") or (None if module else template.model_file)
        _add_weights(layout, "", found, slots, names, metadata, shard_size)
        folder = found.parent if found else template.place if template.place.is_folder and not module else None
        if folder and _CONFIGS & folder.children.keys():
            _add_side_files(layout, folder, "", dtype, set())
    add_manifest(layout, recipe)
    return layout


def add_manifest(layout: OutputLayout, recipe: dict[str, Any]) -> None:
    layout.add_bytes(MANIFEST, _json({"recipe": recipe, "files": [file.name for file in layout.files]}))


def add_copy(layout: OutputLayout, name: str, source: Source) -> None:
    def frame(_: object) -> Iterator[tuple[int, bytes]]:
        return ((at, source.read(at, min(1 << 22, source.size - at))) for at in range(0, source.size, 1 << 22))

    layout.files.append(OutputFile(name, source.size, frame))


def _add_weights(
    layout: OutputLayout,
    folder: str,
    model_file: Place | None,
    slots: Sequence[Slot],
    names: list[tuple[str, int]],
    metadata: dict[str, str],
    shard_size: int,
) -> None:
    standard = STANDARD_NAME.fullmatch(model_file.name) if model_file else None
    stem = STANDARD_STEMS[standard[1]] if standard else "model"
    shards: list[list[tuple[str, int]]] = [[]]
    filled = 0
    for name, index in names:
        # Adapter loaders do not read an index.
        if shards[-1] and filled + slots[index].size > shard_size and stem in ("model", "diffusion_pytorch_model"):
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
    layout.add_bytes(f"{folder}{stem}.safetensors.index.json", _json(index_file))


def _add_side_files(layout: OutputLayout, folder: Place, prefix: str, dtype: DType | None, parts: set[str]) -> None:
    for name, place in folder.children.items():
        if _NOT_MODEL.fullmatch(name):
            continue
        if place.is_folder:
            is_model = name in parts or _MODULE_FOLDER.fullmatch(name)
            is_state = not is_model and (is_checkpoint_folder(place) or (has_number(name[-1]) and not parts))
            if not is_state and prefix.count("/") < 2:
                _add_side_files(layout, place, f"{prefix}{name}/", dtype, set())
        elif name == "config.json" and dtype:
            layout.add_bytes(prefix + name, _json(_with_dtype(read_mapping(place), dtype.name)))
        elif not WEIGHT_SUFFIX.search(name) or _MODULE_FOLDER.fullmatch(folder.name):
            add_copy(layout, prefix + name, place.open())


def _with_dtype(config: dict[str, Any], dtype: str, top: bool = True) -> dict[str, Any]:
    """transformers casts the weights to the config's dtype, which nested configs may state too."""
    changed = {k: _with_dtype(v, dtype, False) if isinstance(v, dict) and top else v for k, v in config.items()}
    keys = [key for key in ("dtype", "torch_dtype") if key in config]
    return changed | dict.fromkeys(keys or ["dtype"] * (top and "model_type" in config), dtype)


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
