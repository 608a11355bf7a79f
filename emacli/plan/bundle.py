"""A whole copy of the newest save, in which only the bytes of the averaged tensors are new."""

from collections.abc import Iterator
from typing import Any

from emacli.base.errors import UsageError
from emacli.base.notes import Notes
from emacli.formats.layout import OutputLayout
from emacli.formats.marker import MARKER, add_marker
from emacli.manifest import Model
from emacli.plan.destinations import Kind
from emacli.plan.patches import PatchedFiles, cannot_rewrite
from emacli.plan.tensors import Entry
from emacli.storage.places import Place
from emacli.storage.staging import MARK

KINDS = {"torch zip": "torch", "torch legacy": "torch", "pickle": "torch", "safetensors": "safetensors", "zip": "zip"}
SUFFIXES = {"torch": "a torch suffix such as .pt", "safetensors": ".safetensors", "zip": ".zip", "folder": "no suffix"}


class Bundle:
    def __init__(self, model: Model, averages: list[Entry], notes: Notes) -> None:
        checkpoint = model.checkpoint
        self._place = checkpoint.place
        self._kind = "folder" if self._place.is_folder else KINDS.get(checkpoint.format)
        if self._kind is None or checkpoint.format == "deepspeed":
            raise cannot_rewrite(self._place)
        slots = [("", slot) for slot in model.slots] + [(own.prefix, own.slot) for own in model.companions]
        raw = next((own for own in model.sets if model.slots and own.location == model.slots[0].shadows), None)
        opened = {source.name: source for source in checkpoint.files}
        files = {name: opened.get(place.path) or place.open() for name, place in _files_in(self._place, "")}
        self._files = PatchedFiles(self._place, files, slots, averages, raw, 0, notes)
        self.entries = self._files.entries
        for slot in model.slots[:1]:
            notes.note(f"the average is in the copy's {slot.name} set, at {slot.location}")

    def layout(self, kind: Kind, recipe: dict[str, Any]) -> OutputLayout:
        if kind != self._kind:
            raise UsageError(f"--bundle copies {self._place} as it is, so -o needs {SUFFIXES[self._kind or 'folder']}")
        layout = OutputLayout()
        self._files.add_to(layout, self.entries, recipe)
        if kind == "folder":
            add_marker(layout, recipe)
        return layout


def _files_in(place: Place, name: str) -> Iterator[tuple[str, Place]]:
    if not place.is_folder:
        yield name, place
        return
    for child_name, child in place.children.items():
        if child_name != MARKER and MARK not in child_name and child.exists():
            yield from _files_in(child, f"{name}/{child_name}".lstrip("/"))
