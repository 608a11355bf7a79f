"""`emacli.json`, which marks a folder as emacli's: its recipe, and which files emacli wrote."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from zlib_ng.zlib_ng import crc32, crc32_combine

from emacli.formats.layout import OutputFile, OutputLayout
from emacli.formats.sidecars import json_bytes, read_mapping
from emacli.storage.checksums import contribution
from emacli.storage.places import Place
from emacli.storage.sources import File, Source, reading

MARKER = "emacli.json"
ALWAYS_COMPARED = 64 << 20  # a larger file is read only if it was touched after the marker
BLOCK = 4 << 20


def add_marker(layout: OutputLayout, recipe: dict[str, Any]) -> None:
    """It comes last, so no file of the output is younger."""
    files = list(layout.files)

    def text(crcs: Sequence[int]) -> bytes:
        checks = {file.name: f"{file.size} {crc:08x}" for file, crc in zip(files, crcs, strict=True)}
        return json_bytes({"recipe": recipe, "files": list(checks), "checks": checks})

    def frame(slot_crcs: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        yield 0, text(_file_crcs(layout, files, slot_crcs))

    layout.files.append(OutputFile(MARKER, len(text([0] * len(files))), frame))
    layout.needs_crcs = True


def _file_crcs(layout: OutputLayout, files: list[OutputFile], slot_crcs: Sequence[int]) -> list[int]:
    crcs = [0] * len(files)
    for slot, places in layout.places.items():
        for number, offset in places:
            crcs[number] ^= crc32_combine(slot_crcs[slot], 0, files[number].size - offset - layout.sizes[slot])
    for number, file in enumerate(files):
        for offset, data in file.frame(slot_crcs):
            crcs[number] ^= contribution(data, file.size - offset - len(data))
    return crcs


class Listed:
    """The files that a marker names."""

    def __init__(self, saved: dict[str, Any]) -> None:
        names, checks = saved.get("files"), saved.get("checks")
        self.names = set(map(str, names)) if isinstance(names, list) else set()
        self.checks: dict[str, str] = checks if isinstance(checks, dict) else {}  # emacli 0.1 recorded none

    def vouches_for(self, name: str, file: Source, is_untouched: bool) -> bool:
        """`is_untouched` if the file is no younger than the marker."""
        if name not in self.checks:
            return is_untouched
        if not str(self.checks[name]).startswith(f"{file.size} "):
            return False
        return (is_untouched and file.size > ALWAYS_COMPARED) or self.checks[name].endswith(f"{_crc(file):08x}")


class Marker(Listed):
    """That of a local folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        has_one = (folder / MARKER).is_file()
        super().__init__(read_mapping(Place(str(folder / MARKER))) if has_one else {})
        self._written = (folder / MARKER).stat().st_mtime_ns if has_one else 0

    def unchanged(self) -> set[str]:
        """The files that emacli wrote, and that nobody has edited since."""
        return {name for name in self.names if self._is_unchanged(name)} | {MARKER}

    def is_inside(self, name: str) -> bool:
        """Whether the name stays in the folder, and passes through no link."""
        parent = Path(os.path.realpath(self._folder), name).parent
        return not os.path.isabs(name) and ".." not in Path(name).parts and os.path.realpath(parent) == str(parent)

    def _is_unchanged(self, name: str) -> bool:
        path = self._folder / name
        if not self.is_inside(name) or path.is_symlink() or not path.is_file():
            return False
        file = File(str(path))
        return self.vouches_for(name, file, file.written_ns <= self._written)


def _crc(file: Source) -> int:
    total = 0
    with reading():  # closes the file, which is about to be deleted
        for at in range(0, file.size, BLOCK):
            total = crc32(file.read(at, min(BLOCK, file.size - at)), total)
    return total
