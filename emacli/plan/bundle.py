"""A whole copy of the newest save, in which only the bytes of the averaged tensors are new."""

from collections.abc import Iterator
from typing import Any

from emacli.base.errors import EmacliError, UsageError
from emacli.base.notes import Notes
from emacli.base.spelling import option
from emacli.formats.layout import OutputLayout
from emacli.formats.marker import MARKER, add_marker
from emacli.manifest import Model
from emacli.plan.destinations import Kind
from emacli.plan.patches import find_patches, targets_in
from emacli.plan.rewriting import PatchedFiles
from emacli.plan.tensors import Entry
from emacli.storage.places import Place
from emacli.storage.staging import MARK

KINDS = {"torch zip": "torch", "torch legacy": "torch", "pickle": "torch"} | {
    k: k for k in ("safetensors", "zip", "nemo")
}
SUFFIXES = {"torch": "a torch suffix such as .pt", "folder": "no suffix"}


class Bundle:
    def __init__(self, model: Model, averages: list[Entry], notes: Notes) -> None:
        checkpoint = model.checkpoint
        self._place = checkpoint.place
        self._kind = "folder" if self._place.is_folder else KINDS.get(checkpoint.format)
        if self._kind is None:
            raise EmacliError(
                f"{self._place}: {option('bundle', True)} cannot rewrite this container. It handles files, and "
                f"folders of them. Without {option('bundle', True)}, the average is written as plain weights"
            )
        raw = next((own for own in model.sets if model.slots and own.location == model.slots[0].shadows), None)
        opened = {source.name: source for source in checkpoint.files}
        places = _files_in(self._place, "", {own.path for own in model.earlier_outputs})
        files = {name: opened.get(place.path) or place.open() for name, place in places}
        patches = find_patches(self._place, [*targets_in(model.all_slots), *model.copies], averages, raw, notes)
        self._files = PatchedFiles(self._place, files, patches, 0)
        self.entries = self._files.entries
        for slot in model.slots[:1]:
            notes.note(f"the average is in the copy's {slot.name} set, at {slot.location}")

    def layout(self, kind: Kind, recipe: dict[str, Any]) -> OutputLayout:
        if kind != self._kind:
            suffix = SUFFIXES.get(str(self._kind), f".{self._kind}")
            raise UsageError(
                f"{option('bundle', True)} copies {self._place} as it is, so {option('output')} needs {suffix}"
            )
        layout = OutputLayout()
        self._files.add_to(layout, self.entries, recipe)
        if kind == "folder":
            add_marker(layout, recipe)
        return layout


def _files_in(place: Place, name: str, skipped: set[str]) -> Iterator[tuple[str, Place]]:
    if not place.is_folder:
        yield name, place
        return
    for child_name, child in place.children.items():
        if child_name != MARKER and MARK not in child_name and child.path not in skipped and child.exists():
            yield from _files_in(child, f"{name}/{child_name}".lstrip("/"), skipped)
