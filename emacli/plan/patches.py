"""Copies of files in which some tensors get new values, and every other byte stays."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from emacli.base.errors import EmacliError
from emacli.base.notes import Notes
from emacli.base.text import counted, listing
from emacli.formats import archive
from emacli.formats.layout import OutputLayout
from emacli.formats.safetensors import framed_header, is_safetensors, output_metadata
from emacli.formats.torch.read import RECIPE_MARK, RECIPE_MEMBER, pickle_member
from emacli.manifest import WeightSet
from emacli.plan.tensors import Entry, copied_entries
from emacli.storage.places import Place
from emacli.storage.sources import Source
from emacli.tensors.dtypes import UINT8
from emacli.tensors.records import Storage, Tensor, Weight, byte_count, dense_order, row_major, span
from emacli.tensors.table import Table

Address = tuple[str, int]  # a storage's file, and where in it the storage begins
Patches = dict[int, Entry]  # by offset


class _Zip(NamedTuple):
    members: dict[str, "list[int] | _Zip"]  # the entries that fill each; stable-baselines3 nests zips


class _Flat(NamedTuple):
    header: dict[str, Any] | None  # of safetensors
    entries: list[int]


def cannot_rewrite(place: Place) -> EmacliError:
    return EmacliError(
        f"{place}: --bundle cannot rewrite this container. It handles torch and safetensors files, "
        "and folders of them. Without --bundle, the average is written as plain weights"
    )


def _address(storage: Storage) -> Address:
    return storage.source.name, storage.source.origin + storage.start


class PatchedFiles:
    """Every byte of the copies is an entry: an average where a slot is, and a plain copy in between."""

    def __init__(
        self,
        place: Place,
        files: dict[str, Source],
        slots: Sequence[tuple[str, WeightSet]],
        averages: list[Entry],
        raw: WeightSet | None,
        first: int,
        notes: Notes,
    ) -> None:
        """Each slot has the prefix of its names in `averages`. `first` is the plan's index for the first entry."""
        self._place, self._first = place, first
        self._patches: dict[Address, Patches] = {}
        self._add_patches(slots, averages, raw, notes)
        self._runs: list[Entry | Tensor] = []  # a tensor stands for bytes to copy
        self._files = {name: self._cut_file(source) for name, source in files.items()}
        if self._patches:
            raise cannot_rewrite(place)
        copies: dict[str, Weight] = {
            f"byte range {i}": run for i, run in enumerate(self._runs) if isinstance(run, Tensor)
        }
        copied = (replace(entry, names=[]) for entry in (copied_entries(Table(copies), None, {}) if copies else ()))
        self.entries = [run if isinstance(run, Entry) else next(copied) for run in self._runs]

    def add_to(self, layout: OutputLayout, entries: list[Entry], recipe: dict[str, Any]) -> None:
        text = json.dumps(recipe).encode()
        for name, content in self._files.items():
            if isinstance(content, _Zip):
                members = _members(content)
                top = (pickle_member(content.members) or "").removesuffix("data.pkl")
                archive.add_zip(layout, name, entries, [*members, (top + RECIPE_MEMBER, text)])
                continue
            before = after = b""
            if content.header is not None:
                metadata = output_metadata(content.header.get("__metadata__") or {}, recipe)
                before = framed_header(content.header | {"__metadata__": metadata})
            elif not name:
                after = text + len(text).to_bytes(8, "little") + RECIPE_MARK
            offset = len(before)
            for index in content.entries:
                layout.place(index, offset, entries[index].size)
                offset += entries[index].size
            layout.add_framed(name, offset + len(after), [(0, before), (offset, after)])

    def _add_patches(
        self, slots: Sequence[tuple[str, WeightSet]], averages: list[Entry], raw: WeightSet | None, notes: Notes
    ) -> None:
        shared = {tensor.identity for tensor in raw.tensors.values()} if raw else set()
        by_name = {name: entry for entry in averages for name in entry.names}
        targets = [(p + name, slot.tensors[name]) for p, slot in slots for name in slot.stored or slot.tensors]
        if not all(isinstance(target, Tensor) for _, target in targets):
            raise cannot_rewrite(self._place)
        untouched: list[str] = []
        frozen: list[str] = []
        # The largest first, so that a view of a tensor finds the tensor patched already.
        for name, target in sorted(targets, key=lambda pair: -byte_count(pair[1])):
            entry = by_name.get(name)
            if not isinstance(target, Tensor) or not entry or not byte_count(target) or self._is_patched(target):
                continue
            if target.identity not in shared and (patch := _patch(entry, target)):
                self._patches.setdefault(_address(target.storage), {})[target.offset] = patch
            elif entry.action != "copy":
                (frozen if target.identity in shared or 0 in (target.strides or ()) else untouched).append(name)
        if untouched:
            raise EmacliError(
                f"{self._place}: --bundle cannot rewrite views with gaps, such as {listing(untouched, 3)}"
            )
        if not self._patches:
            raise EmacliError(
                f"{self._place}: its EMA shares its tensors with the raw weights, so it cannot be replaced"
            )
        if frozen:
            notes.warn(f"{counted(len(frozen), 'tensor')} kept as stored, being shared or expanded: {listing(frozen)}")

    def _is_patched(self, target: Tensor) -> bool:
        patches = self._patches.get(_address(target.storage))
        if not patches or (target.offset not in patches and len(patches) > 64):  # a file of many tensors has no views
            return False
        end = target.offset + span(target.shape, target.strides or row_major(target.shape)) * target.dtype.size
        return any(offset <= target.offset and end <= offset + patch.size for offset, patch in patches.items())

    def _cut_file(self, source: Source) -> _Zip | _Flat:
        whole = Storage(source, 0, source.size)
        if not any(file == source.name for file, _ in self._patches):
            return _Flat(None, self._cut(whole, {}))
        head = source.read(0, 9)
        if head.startswith(archive.MAGIC):
            return self._cut_zip(whole)
        header, start = None, 0
        if is_safetensors(head):
            start = 8 + int.from_bytes(head[:8], "little")
            header = json.loads(source.read(8, start - 8))
        patches = {
            address[1] - start + offset: patch
            for address in [address for address in self._patches if address[0] == source.name]
            for offset, patch in self._patches.pop(address).items()
        }
        return _Flat(header, self._cut(Storage(source, start, source.size - start), patches))

    def _cut_zip(self, data: Storage) -> _Zip:
        # The layout changes, so the records that let torch calculate offsets must go.
        dropped = (".format_version", ".storage_alignment", RECIPE_MEMBER, "/")
        members = {name: member for name, member in archive.read_members(data).items() if not name.endswith(dropped)}
        is_torch = pickle_member(members) is not None
        cut: dict[str, list[int] | _Zip] = {}
        for name, member in members.items():
            if not is_torch and member.size > 4 and member.source.read(member.start, 4) == archive.MAGIC:
                cut[name] = self._cut_zip(member)
            else:
                cut[name] = self._cut(member, self._patches.pop(_address(member), {}) if member.size else {})
        return _Zip(cut)

    def _cut(self, storage: Storage, patches: Patches) -> list[int]:
        start, at = len(self._runs), 0
        for offset, patch in [*sorted(patches.items()), (storage.size, None)]:
            if offset < at:
                raise EmacliError(f"{self._place}: its tensors overlap in memory, so they cannot be replaced")
            if offset > at:
                self._runs.append(Tensor(UINT8, (offset - at,), storage, at))
            if patch:
                self._runs.append(patch)
                at = offset + patch.size
        return list(range(self._first + start, self._first + len(self._runs)))


def _members(content: _Zip) -> list[archive.Member]:
    return [
        (name, archive.Inner(_members(own)) if isinstance(own, _Zip) else own) for name, own in content.members.items()
    ]


def _patch(entry: Entry, target: Tensor) -> Entry | None:
    order = target.strides and dense_order(target.shape, target.strides)
    is_alike = target.dtype is entry.dtype or (target.dtype.kind == entry.dtype.kind and entry.dtype.averages)
    if target.flags or (target.strides and not order) or not is_alike or target.shape != entry.shape:
        return None
    return replace(entry, dtype=target.dtype, order=order or entry.order, keep_order=bool(order))
