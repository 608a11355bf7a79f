"""A whole copy of the newest checkpoint, in which only the bytes of the EMA's tensors are new."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from emacli.conventions.contents import Contents
from emacli.conventions.sets import NOT_STARTED, WeightSet, set_at
from emacli.dtypes import UINT8
from emacli.errors import EmacliError, UsageError
from emacli.formats import archive, torch_files
from emacli.formats.checkpoints import MANIFEST
from emacli.formats.safetensors import is_safetensors
from emacli.notes import Notes
from emacli.outputs.archive import Member, add_zip
from emacli.outputs.destinations import Kind
from emacli.outputs.folder import add_manifest
from emacli.outputs.layout import OutputLayout
from emacli.outputs.safetensors import framed_header, output_metadata
from emacli.plan.tensors import Entry, copied_entries
from emacli.records import Storage, Tensor, Weight, byte_count, dense_order
from emacli.series.table import Table
from emacli.storage.places import Place
from emacli.storage.sources import Source
from emacli.text import counted, listing

Address = tuple[str, int]  # a storage's file, and where in it the storage begins
IN_PLACE = {"torch zip": "torch", "torch legacy": "torch", "pickle": "torch", "safetensors": "safetensors"}


def _address(storage: Storage) -> Address:
    return storage.source.name, storage.source.origin + storage.start


class Bundle:
    """Every byte of the copy is an entry: the average where a slot is, and a plain copy in between."""

    def __init__(self, contents: Contents, weights: WeightSet, averages: list[Entry], module: str | None, notes: Notes):
        self._place = contents.checkpoint.place
        self.kind = "folder" if self._place.is_folder else IN_PLACE.get(contents.checkpoint.format)
        self._patches: dict[Address, dict[int, Entry]] = {}
        self._add_patches(contents, weights, averages, module, notes)
        if self.kind is None or contents.checkpoint.format == "deepspeed":
            raise self._unsupported()
        self._runs: list[Entry | Tensor] = []  # a tensor stands for bytes to copy
        opened = {source.name: source for source in contents.checkpoint.files}
        self._files = [
            self._cut_file(name, opened.get(place.path) or place.open()) for name, place in _files_in(self._place, "")
        ]
        if self._patches:
            raise self._unsupported()
        copies: dict[str, Weight] = {
            f"byte range {i}": run for i, run in enumerate(self._runs) if isinstance(run, Tensor)
        }
        copied = (replace(entry, names=[]) for entry in (copied_entries(Table(copies), None, {}) if copies else ()))
        self.entries = [run if isinstance(run, Entry) else next(copied) for run in self._runs]

    def layout(self, kind: Kind, recipe: dict[str, Any]) -> OutputLayout:
        if kind != self.kind:
            wanted = {"torch": "a torch suffix such as .pt", "safetensors": ".safetensors", "folder": "no suffix"}
            raise UsageError(f"--bundle copies {self._place} as it is, so -o needs {wanted[self.kind or 'folder']}")
        layout = OutputLayout()
        text = json.dumps(recipe).encode()
        for name, header, content in self._files:
            if isinstance(content, dict):
                top = next(iter(content)).partition("/")[0]
                members: list[Member] = [*content.items(), (f"{top}/{torch_files.RECIPE_MEMBER}", text)]
                add_zip(layout, name, self.entries, members)
                continue
            before = after = b""
            if header is not None:
                before = framed_header(
                    header | {"__metadata__": output_metadata(header.get("__metadata__") or {}, recipe)}
                )
            elif not name:
                after = text + len(text).to_bytes(8, "little") + torch_files.RECIPE_MARK
            offset = len(before)
            for index in content:
                layout.place(index, offset)
                offset += self.entries[index].size
            layout.add_framed(name, offset + len(after), [(0, before), (offset, after)])
        if kind == "folder":
            add_manifest(layout, recipe)
        return layout

    def _unsupported(self) -> EmacliError:
        return EmacliError(
            f"{self._place}: --bundle cannot rewrite this container. It handles torch and safetensors files, "
            "and folders of them. Without --bundle, the average is written as plain weights"
        )

    def _add_patches(
        self, contents: Contents, weights: WeightSet, averages: list[Entry], module: str | None, notes: Notes
    ) -> None:
        slot, raw = weights, contents.named("raw" if weights.is_average else weights.name)
        own = (other for other in contents.sets if other.is_average and other.shadows == weights.location)
        ema = contents.named("ema") if weights.name == "raw" else next(own, None)
        if ema and not weights.is_average:
            if ema.problem == NOT_STARTED:
                notes.warn(
                    "the checkpoint's EMA has not started, so its trainer will overwrite the average on resuming"
                )
                ema.problem = None
            slot = contents.choose(ema.name, module)
        targets = [(name, slot.tensors[name]) for name in slot.stored or slot.tensors]
        for path in contents.hints.mirrors if slot.name == "ema" else ():
            mirror = set_at(contents.checkpoint, ".".join([*path, *filter(None, [module])]))
            targets += mirror.tensors.items() if mirror else ()
        shared = {tensor.identity for tensor in raw.tensors.values()} if raw and slot.is_average else set()
        by_name = {name: entry for entry in averages for name in entry.names}
        untouched = []
        for name, target in targets:
            if not isinstance(target, Tensor):
                raise self._unsupported()
            entry = by_name.get(name)
            if entry and byte_count(target) and (patch := self._patch(entry, target, shared)):
                self._patches.setdefault(_address(target.storage), {})[target.offset] = patch
            elif entry and entry.action != "copy" and byte_count(target):
                untouched.append(name)
        if not self._patches:
            raise EmacliError(
                f"{self._place}: its EMA shares its tensors with the raw weights, so it cannot be replaced"
            )
        notes.note(f"the average is in the copy's {slot.name} set, at {slot.location}")
        if untouched:
            notes.warn(
                f"{counted(len(untouched), 'tensor')} kept as stored, being shared or expanded: {listing(untouched)}"
            )

    @staticmethod
    def _patch(entry: Entry, target: Tensor, shared: set[object]) -> Entry | None:
        order = target.strides and dense_order(target.shape, target.strides)
        if target.identity in shared or target.flags or (target.strides and not order):
            return None
        if target.dtype is not entry.dtype and not (target.dtype.kind == entry.dtype.kind and entry.dtype.averages):
            return None
        return replace(entry, dtype=target.dtype, order=order or entry.order, keep_order=bool(order))

    def _cut_file(
        self, name: str, source: Source
    ) -> tuple[str, dict[str, Any] | None, list[int] | dict[str, list[int]]]:
        """The file's name, its safetensors header if it has one, and the entries of its data or zip members."""
        whole = Storage(source, 0, source.size)
        if not any(file == source.name for file, _ in self._patches):
            return name, None, self._cut(whole, {})
        head = source.read(0, 9)
        if head.startswith(archive.MAGIC):
            # The layout changes, so the records that let torch calculate offsets must go.
            dropped = (".format_version", ".storage_alignment", torch_files.RECIPE_MEMBER, "/")
            members = {key: member for key, member in archive.read_members(whole).items() if not key.endswith(dropped)}
            return (
                name,
                None,
                {key: self._cut(m, self._patches.pop(_address(m), {}) if m.size else {}) for key, m in members.items()},
            )
        header, start = None, 0
        if is_safetensors(head):
            start = 8 + int.from_bytes(head[:8], "little")
            header = json.loads(source.read(8, start - 8))
        patches = {
            address[1] - start + offset: patch
            for address in [address for address in self._patches if address[0] == source.name]
            for offset, patch in self._patches.pop(address).items()
        }
        return name, header, self._cut(Storage(source, start, source.size - start), patches)

    def _cut(self, storage: Storage, patches: dict[int, Entry]) -> list[int]:
        first, at = len(self._runs), 0
        for offset, patch in [*sorted(patches.items()), (storage.size, None)]:
            if offset < at:
                raise EmacliError(f"{self._place}: its EMA's tensors overlap in memory, so they cannot be replaced")
            if offset > at:
                self._runs.append(Tensor(UINT8, (offset - at,), storage, at))
            if patch:
                self._runs.append(patch)
                at = offset + patch.size
        return list(range(first, len(self._runs)))


def _files_in(place: Place, name: str) -> Iterator[tuple[str, Place]]:
    if not place.is_folder:
        yield name, place
        return
    for child_name, child in place.children.items():
        if child_name != MANIFEST and ".emacli-" not in child_name:
            yield from _files_in(child, f"{name}/{child_name}".lstrip("/"))
