"""Lays out a model folder that `from_pretrained` opens, with every network of the save in it."""

from collections.abc import Iterator
from typing import Any

from emacli.base.notes import Notes
from emacli.formats.huggingface import add_model
from emacli.formats.layout import OutputFile, OutputLayout
from emacli.formats.marker import add_marker
from emacli.formats.safetensors import all_names, output_metadata
from emacli.formats.sidecars import json_bytes, read_mapping
from emacli.manifest import Model
from emacli.plan.patches import find_patches, targets_in
from emacli.plan.rewriting import PatchedFiles
from emacli.plan.tensors import Entry
from emacli.settings.parse import Settings
from emacli.storage.places import Place
from emacli.storage.sources import Source
from emacli.tensors.dtypes import DType

SHARD_SIZE = 5 * 10**9
Names = list[tuple[str, int]]  # each with its entry's index


class Folder:
    def __init__(self, model: Model, entries: list[Entry], settings: Settings, notes: Notes) -> None:
        self._model, self._settings = model, settings
        # A network in a file of its own kind keeps that file, since only its trainer knows the layout.
        copied = [companion for companion in model.companions if companion.files]
        prefixes = tuple(companion.prefix for companion in copied)
        self.entries = [entry for entry in entries if not all(name.startswith(prefixes) for name in entry.names)]
        self._names = [(name, index) for name, index in all_names(self.entries) if not name.startswith(prefixes)]
        self._patched = None
        if copied:
            files = {name: source for companion in copied for name, source in companion.files.items()}
            slots, place = [(own.prefix, own.slot) for own in copied], model.checkpoint.place
            patches = find_patches(place, targets_in(slots), entries, None, notes)
            self._patched = PatchedFiles(place, files, patches, len(self.entries))
            self.entries += self._patched.entries

    def layout(self, recipe: dict[str, Any]) -> OutputLayout:
        layout = OutputLayout()
        metadata = output_metadata(self._model.checkpoint.metadata, recipe)
        for folder, model_file, names in self._models():
            if names:
                size = self._settings.writing.shard_size or SHARD_SIZE
                add_model(layout, folder, model_file, self.entries, names, metadata, size)
        if self._patched:
            self._patched.add_to(layout, self.entries, recipe)
        add_side_files(layout, self._model, self._settings.tensors.dtype)
        add_marker(layout, recipe)
        return layout

    def _models(self) -> Iterator[tuple[str, Place | None, Names]]:
        """Each network that is written under a standard name: its folder, the input's file, and its tensors."""
        model, names = self._model, self._names

        def below(prefix: str) -> Names:
            return [(name[len(prefix) :], index) for name, index in names if name.startswith(prefix)]

        yield from ((own.folder, own.model_file, below(own.prefix)) for own in model.companions if not own.files)
        names = [pair for pair in names if not pair[0].startswith(tuple(own.prefix for own in model.companions))]
        if model.components and all(name.partition(".")[0] in model.components for name, _ in names):
            yield from ((f"{name}/", file, below(name + ".")) for name, file in model.components.items())
        else:
            yield "", model.model_file, names


def add_side_files(layout: OutputLayout, model: Model, dtype: DType | None) -> None:
    for name, place in model.side_files.items():
        if place.name == "config.json" and dtype:
            layout.add_bytes(name, json_bytes(_with_dtype(read_mapping(place), dtype.name)))
        else:
            _add_copy(layout, name, place.open())


def _add_copy(layout: OutputLayout, name: str, source: Source) -> None:
    def frame(_: object) -> Iterator[tuple[int, bytes]]:
        return ((at, source.read(at, min(1 << 22, source.size - at))) for at in range(0, source.size, 1 << 22))

    layout.files.append(OutputFile(name, source.size, frame))


def _with_dtype(config: dict[str, Any], dtype: str, top: bool = True) -> dict[str, Any]:
    """transformers casts the weights to the config's dtype, which nested configs may state too."""
    changed = {k: _with_dtype(v, dtype, False) if isinstance(v, dict) and top else v for k, v in config.items()}
    keys = [key for key in ("dtype", "torch_dtype") if key in config]
    return changed | dict.fromkeys(keys or (["dtype"] if top and "model_type" in config else []), dtype)
