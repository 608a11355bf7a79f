"""Copies of files in which some tensors get new values, and every other byte stays."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from emacli.base.errors import EmacliError
from emacli.base.spelling import option
from emacli.formats import archive
from emacli.formats.files import archived_weights, is_archive
from emacli.formats.layout import OutputLayout, Segment, Slot, combined_crc, length
from emacli.formats.safetensors import framed_header, is_safetensors, output_metadata
from emacli.formats.torch.read import RECIPE_MARK, RECIPE_MEMBER, pickle_member
from emacli.plan.patches import Address, Patched, address
from emacli.plan.tensors import Entry, copied_entries
from emacli.storage.compressed import Decoded
from emacli.storage.places import Place
from emacli.storage.sources import Source
from emacli.tensors.dtypes import UINT8
from emacli.tensors.records import Storage, Tensor, Weight
from emacli.tensors.table import Table

if TYPE_CHECKING:
    from tarfile import TarInfo

TAR_BLOCK = 512


class _Zip(NamedTuple):
    members: dict[str, "list[int] | _Zip"]  # the entries that fill each; stable-baselines3 nests zips


class _Flat(NamedTuple):
    header: dict[str, Any] | None  # of safetensors
    entries: list[int]
    has_trailer: bool = False


class _Checksum(NamedTuple):
    """A zip's CRC of these entries."""

    entries: list[int]


class _Chunks(NamedTuple):
    """A rank's file. `.metadata` gives the offsets of the zips in it, so nothing may move."""

    parts: list[Segment | _Checksum]


class _Tar(NamedTuple):
    before: list[int]
    member: "TarInfo"
    weights: _Zip | _Flat
    after: list[int]


_Content = _Zip | _Flat | _Chunks | _Tar


class PatchedFiles:
    """Nearly every byte of the copies is an entry: an average where a patch is, and a plain copy in between."""

    def __init__(self, place: Place, files: dict[str, Source], patches: dict[Address, Patched], first: int) -> None:
        """`first` is the plan's index for the first entry."""
        self._place, self._first = place, first
        self._patches: dict[str, dict[int, Patched]] = {}  # by file and position; those that have no place yet
        for (file, position), patched in patches.items():
            self._patches.setdefault(file, {})[position] = patched
        self._runs: list[Entry | Tensor] = []  # a tensor stands for bytes to copy
        self._files = {name: self._cut_file(name, source) for name, source in files.items()}
        if stranded := [file for file, own in self._patches.items() if own]:
            raise EmacliError(
                f"{stranded[0]}: it holds some of the weights of {place}, but {option('bundle', True)} cannot rewrite "
                f"it there. Without {option('bundle', True)}, the average is written as plain weights"
            )
        copies: dict[str, Weight] = {
            f"byte range {i}": run for i, run in enumerate(self._runs) if isinstance(run, Tensor)
        }
        copied = (replace(entry, names=[]) for entry in (copied_entries(Table(copies), None, {}) if copies else ()))
        self.entries = [run if isinstance(run, Entry) else next(copied) for run in self._runs]

    def add_to(self, layout: OutputLayout, entries: list[Entry], recipe: dict[str, Any]) -> None:
        for name, content in self._files.items():
            segments = partial(_segments, content, entries, recipe)
            layout.add_segments(name, entries, segments, needs_crcs=not isinstance(content, _Flat))

    def _cut_file(self, name: str, source: Source) -> _Content:
        whole = Storage(source, 0, source.size)
        if source.name not in self._patches:
            return _Flat(None, self._cut(whole, {}))
        if name.endswith(".distcp"):
            return self._cut_chunks(source)
        head = source.read(0, min(source.size, 264))
        if is_safetensors(head):
            start = 8 + int.from_bytes(head[:8], "little")
            return self._cut_flat(Storage(source, start, source.size - start), json.loads(source.read(8, start - 8)))
        return self._cut_tar(whole, head) if is_archive(head) else self._cut_torch(whole, has_trailer=not name)

    def _cut_torch(self, data: Storage, has_trailer: bool) -> _Zip | _Flat:
        return self._cut_zip(data) if _is_zip(data) else self._cut_flat(data, None)._replace(has_trailer=has_trailer)

    def _cut_flat(self, data: Storage, header: dict[str, Any] | None) -> _Flat:
        patches = {
            position - data.start + offset: patch
            for position, patched in self._patches.pop(data.source.name).items()
            for offset, patch in patched.entries.items()
        }
        return _Flat(header, self._cut(data, patches))

    def _cut_zip(self, data: Storage) -> _Zip:
        # The layout changes, so the records that let torch calculate offsets must go.
        dropped = (".format_version", ".storage_alignment", RECIPE_MEMBER, "/")
        members = {name: member for name, member in archive.read_members(data).items() if not name.endswith(dropped)}
        is_torch = pickle_member(members) is not None
        cut: dict[str, list[int] | _Zip] = {}
        for name, member in members.items():
            if not is_torch and _is_zip(member):
                cut[name] = self._cut_zip(member)
                continue
            file, position = address(member)
            patched = self._patches[file].pop(position, None) if member.size else None
            cut[name] = self._cut(member, patched.entries if patched else {})
        return _Zip(cut)

    def _cut_tar(self, data: Storage, head: bytes) -> _Tar:
        """A gzipped archive comes out unpacked, since a compressed size is not known beforehand."""
        weights, member = archived_weights(self._place, data, head)
        source, end = weights.source, weights.start + weights.size + -weights.size % TAR_BLOCK
        before, inner = self._cut(Storage(source, 0, member.offset), {}), self._cut_torch(weights, has_trailer=True)
        return _Tar(before, member, inner, self._cut(Storage(source, end, source.size - end), {}))

    def _cut_chunks(self, source: Source) -> _Chunks:
        parts: list[Segment | _Checksum] = []
        at = 0
        for _, patched in sorted(self._patches.pop(source.name).items()):
            storage = patched.storage
            if isinstance(storage.source, Decoded):
                raise EmacliError(
                    f"{source.name}: its chunks are compressed, so {option('bundle', True)} cannot rewrite them in "
                    f"place. Save without compression, or write the weights alone with {option('format', 'dcp')}"
                )
            before, after = archive.around_crcs(storage)
            start = storage.start - _span(before)
            parts += self._cut(Storage(source, at, start - at), {})
            own = self._cut(storage, patched.entries)
            checksum = _Checksum(own)
            parts += [part for data in before for part in (checksum, data)]
            parts += [*own, *(part for data in after for part in (data, checksum))]
            at = storage.start + storage.size + _span(after)
        return _Chunks([*parts, *self._cut(Storage(source, at, source.size - at), {})])

    def _cut(self, storage: Storage, patches: dict[int, Entry]) -> list[int]:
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


def _is_zip(data: Storage) -> bool:
    return data.size > 4 and data.source.read(data.start, 4) == archive.MAGIC


def _span(between_crcs: list[bytes]) -> int:
    return sum(len(data) + 4 for data in between_crcs)


def _segments(
    content: _Content, slots: Sequence[Slot], recipe: dict[str, Any], crcs: Sequence[int]
) -> Iterator[Segment]:
    if isinstance(content, _Chunks):
        for part in content.parts:
            yield combined_crc(slots, part.entries, crcs).to_bytes(4, "little") if isinstance(part, _Checksum) else part
    elif isinstance(content, _Zip):
        top = (pickle_member(content.members) or "").removesuffix("data.pkl")
        members = [*_members(content), (top + RECIPE_MEMBER, json.dumps(recipe).encode())]
        yield from archive.zip_segments(slots, members, crcs)
    elif isinstance(content, _Tar):
        weights = list(_segments(content.weights, slots, recipe, crcs))
        member = content.member.replace(deep=True)
        member.size = sum(length(slots, segment) for segment in weights)
        member.pax_headers = {key: value for key, value in member.pax_headers.items() if key != "size"}
        yield from [*content.before, member.tobuf(), *weights, bytes(-member.size % TAR_BLOCK), *content.after]
    else:
        if content.header is not None:
            metadata = output_metadata(content.header.get("__metadata__") or {}, recipe)
            yield framed_header(content.header | {"__metadata__": metadata})
        yield from content.entries
        if content.has_trailer:
            text = json.dumps(recipe).encode()
            yield text + len(text).to_bytes(8, "little") + RECIPE_MARK


def _members(content: _Zip) -> list[archive.Member]:
    return [
        (name, archive.Inner(_members(own)) if isinstance(own, _Zip) else own) for name, own in content.members.items()
    ]
