"""Verifies recorded CRCs from whatever ranges are read, in whatever order."""

import threading
from dataclasses import dataclass, field
from itertools import pairwise

from zlib_ng.zlib_ng import crc32, crc32_combine

from emacli.base.errors import BadValuesError
from emacli.storage.sources import Source

Key = tuple[str, int, int, int, int]  # a storage's file name, origin, start, size and recorded CRC
BLOCK = 1 << 20


class CorruptError(BadValuesError):
    def __init__(self, source: Source, start: int, tensor: str | None = None) -> None:
        what = f"'{tensor}'" if tensor else "a tensor"
        super().__init__(f"{source.name}: the data of {what} fails the zip's CRC check, so the file is corrupt")
        self.source, self.start = source, start


def contribution(data: memoryview | bytes, bytes_after: int) -> int:
    """A range's part in the CRC of the whole. The parts of ranges that tile the whole XOR to its CRC."""
    return crc32_combine(crc32(data), 0, bytes_after) if bytes_after else crc32(data)


@dataclass
class Partial:
    crc: int = 0
    covered: int = 0
    ranges: list[tuple[int, int]] = field(default_factory=list)

    def add(self, crc: int, begin: int, end: int) -> None:
        self.crc ^= crc
        self.covered += end - begin
        for index in range(len(self.ranges) - 1, max(-1, len(self.ranges) - 33), -1):
            if self.ranges[index][1] == begin:  # each thread reads forwards, so its last range is recent
                self.ranges[index] = (self.ranges[index][0], end)
                return
        self.ranges.append((begin, end))

    def gaps(self, size: int) -> list[tuple[int, int]] | None:
        """What was not read, or None if something was read twice."""
        between = [(a[1], b[0]) for a, b in pairwise([(0, 0), *sorted(self.ranges), (size, size)])]
        return None if any(begin > end for begin, end in between) else [gap for gap in between if gap[0] < gap[1]]


class Ledger:
    def __init__(self) -> None:
        self.open: dict[Key, Partial] = {}
        self._sources: dict[Key, Source] = {}
        self._lock = threading.Lock()

    def record(self, source: Source, start: int, size: int, crc: int, offset: int, data: memoryview) -> None:
        """Note that `data` was read at `offset` within a storage."""
        self.add(source, start, size, crc, offset, len(data), contribution(data, size - offset - len(data)))

    def add(self, source: Source, start: int, size: int, crc: int, offset: int, length: int, part: int) -> None:
        """The same, for a range whose contribution is known."""
        end = offset + length
        if length < size:
            key = (source.name, source.origin, start, size, crc)
            with self._lock:
                partial = self.open.get(key) or self.open.setdefault(key, Partial())
                self._sources[key] = source
                partial.add(part, offset, end)
                if partial.covered != size or partial.gaps(size) != []:
                    return
                del self.open[key], self._sources[key]
            part = partial.crc
        if part != crc:
            raise CorruptError(source, start)

    def merge(self, earlier: list[dict[Key, Partial]], later: list[dict[Key, Partial]]) -> None:
        """Share what other ranks read. The first rank that read part of a storage settles it."""
        self.open = {key: partial for key, partial in self.open.items() if not any(key in rank for rank in earlier)}
        for rank in later:
            for key in self.open.keys() & rank.keys():
                self.open[key].crc ^= rank[key].crc
                self.open[key].ranges += rank[key].ranges

    def settle(self) -> None:
        """Read what the views did not cover of each storage, and compare."""
        for key, partial in self.open.items():
            source, (_, _, start, size, crc) = self._sources[key], key
            gaps = partial.gaps(size)
            total = 0 if gaps is None else partial.crc
            for begin, end in [(0, size)] if gaps is None else gaps:
                for at in range(begin, end, BLOCK):
                    data = source.read(start + at, min(BLOCK, end - at))
                    total ^= contribution(data, size - at - len(data))
            if total != crc:
                raise CorruptError(source, start)
        self.open.clear()
