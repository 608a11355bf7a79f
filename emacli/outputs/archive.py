"""Lays out a stored zip whose members start on 64-byte boundaries, as torch's mmap loading likes."""

import struct
from collections.abc import Iterator, Sequence

from zlib_ng.zlib_ng import crc32, crc32_combine

from emacli.formats.archive import ALIGNMENT, FULL
from emacli.outputs.layout import OutputFile, OutputLayout, Slot

Member = tuple[str, bytes | list[int]]  # a name, and its bytes or the slots that fill it

_COMMON = struct.Struct("<HHHHHIIIH")  # the fields that local and central headers share
_UTF8, _FIRST_DATE, _ZIP64_VERSION = 0x800, 0x21, 45


def add_zip(layout: OutputLayout, name: str, slots: Sequence[Slot], members: list[Member]) -> None:
    placed = []
    offset = 0
    for member, content in members:
        label = member.encode()
        size = len(content) if isinstance(content, bytes) else sum(slots[index].size for index in content)
        extra = struct.pack("<HHQQ", 1, 16, size, size) if size >= FULL else b""
        padding = -(offset + 34 + len(label) + len(extra)) % ALIGNMENT
        extra += struct.pack("<2sH", b"FB", padding) + b"Z" * padding
        placed.append((label, content, size, offset, extra))
        offset += 30 + len(label) + len(extra)
        start = offset
        for index in () if isinstance(content, bytes) else content:
            layout.place(index, start)
            start += slots[index].size
        offset += size

    def frame(crcs: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        directory = []
        for label, content, size, header, extra in placed:
            crc = crc32(content) if isinstance(content, bytes) else 0
            for index in () if isinstance(content, bytes) else content:
                crc = crc32_combine(crc, crcs[index], slots[index].size)
            short = min(size, FULL)
            common = _COMMON.pack(_ZIP64_VERSION, _UTF8, 0, 0, _FIRST_DATE, crc, short, short, len(label))
            local = b"PK\3\4" + common + struct.pack("<H", len(extra)) + label + extra
            yield header, local + content if isinstance(content, bytes) else local
            wide = _wide_fields(size, header)
            rest = struct.pack("<HHHHII", len(wide), 0, 0, 0, 0, min(header, FULL))
            directory.append(struct.pack("<4sH", b"PK\1\2", _ZIP64_VERSION) + common + rest + label + wide)
        yield offset, b"".join(directory) + end

    count = len(placed)
    length = sum(46 + len(label) + len(_wide_fields(size, header)) for label, _, size, header, _ in placed)
    end = struct.pack("<4sQHHIIQQQQ", b"PK\6\6", 44, _ZIP64_VERSION, _ZIP64_VERSION, 0, 0, count, count, length, offset)
    end += struct.pack("<4sIQI", b"PK\6\7", 0, offset + length, 1)
    end += struct.pack("<4sHHHHIIH", b"PK\5\6", 0, 0, *[min(count, 0xFFFF)] * 2, length, min(offset, FULL), 0)
    layout.files.append(OutputFile(name, offset + length + len(end), frame))
    layout.needs_crcs = True


def _wide_fields(size: int, header: int) -> bytes:
    values = [value for value in (size, size, header) if value >= FULL]
    return struct.pack(f"<HH{len(values)}Q", 1, 8 * len(values), *values) if values else b""
