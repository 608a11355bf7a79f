"""Zips: reading a directory with as few requests as possible, and laying one out with aligned members.

`zipfile` refuses the CRC-less zips that torch can write, needs a read per member to find its data, and is several
times slower on the thousands of tiny zips in a distributed checkpoint.
"""

import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

from emacli.base import limits
from emacli.base.errors import DamagedError, EmacliError
from emacli.formats.layout import Segment, Slot, combined_crc, length
from emacli.storage.compressed import Decoded, deflate
from emacli.tensors.records import Storage

MAGIC = b"PK\3\4"
ALIGNMENT = 64
FULL = 0xFFFFFFFF  # a 32-bit field that defers to the zip64 record
TAIL = 1024

_END = struct.Struct("<12xII")
_END64 = struct.Struct("<40xQQ")
_ENTRY = struct.Struct("<I4xHH4xIIIHHH8xI")
_HEADER_CRC, _ENTRY_CRC = re.compile(b"PK\3\4.{10}(.{4})", re.S), re.compile(b"PK\1\2.{12}(.{4})", re.S)
_DEFLATE_RATIO = 1032  # the most that deflate can expand


def read_members(archive: Storage) -> dict[str, Storage]:
    """Every member's bytes, by name, in the order of the directory."""
    try:
        return _members(archive)
    except (struct.error, ValueError) as error:
        raise DamagedError(f"{archive.source.name}: its zip directory is damaged ({error})") from None


def _members(archive: Storage) -> dict[str, Storage]:
    source, base = archive.source, archive.start
    directory, directory_at = _directory(archive)
    members: dict[str, Storage] = {}
    at = 0
    while at < len(directory):
        magic, flags, method, crc, packed, size, name_size, extra_size, comment_size, header = _ENTRY.unpack_from(
            directory, at
        )
        if magic != 0x02014B50 or flags & 1 or method not in (0, 8):
            raise ValueError("an entry is not a plain stored or deflated file")
        at += 46 + name_size
        name = directory[at - name_size : at].decode("utf-8", "replace")
        if extra_size and FULL in (size, packed, header):
            size, packed, header = _widen(directory[at : at + extra_size], size, packed, header)
        at += extra_size + comment_size

        # torch pads each header to an aligned offset. If the next header confirms that, no read is needed.
        start = -(-(header + 34 + name_size) // ALIGNMENT) * ALIGNMENT
        following = int.from_bytes(directory[at + 42 : at + 46], "little") if at < len(directory) else directory_at
        if not flags & 8 or start + packed + 16 != following:
            start = header + 30 + sum(struct.unpack("<26xHH", source.read(base + header, 30))) if size else 0
        if start + packed > archive.size or size > (packed * _DEFLATE_RATIO if method else packed):
            raise ValueError(f"'{name}' lies outside the file")
        if method:
            members[name] = Storage(Decoded(source, base + start, packed, deflate, size), 0, size, crc)
        else:
            members[name] = Storage(source, base + start, size, crc)
    return members


def _directory(archive: Storage) -> tuple[bytes, int]:
    source = archive.source
    for reach in (TAIL, TAIL + 0xFFFF):  # the second allows for the longest comment
        tail_at = max(0, archive.size - reach)
        tail = source.read(archive.start + tail_at, archive.size - tail_at)
        end = tail.rfind(b"PK\5\6")
        if end >= 0:
            break
    else:
        raise DamagedError(f"{source.name}: cut short or still being written: the zip has no directory at its end")
    size, offset = _END.unpack_from(tail, end)
    if end >= 76 and tail[end - 76 : end - 72] == b"PK\6\6":
        size, offset = _END64.unpack_from(tail, end - 76)
    if offset + size > archive.size:
        raise ValueError("it lies outside the file")
    if size > limits.HEADER_BYTES:
        raise EmacliError(f"{source.name}: its zip directory is over the limit of {limits.HEADER_BYTES:,} bytes")
    if offset >= tail_at:
        return tail[offset - tail_at : offset - tail_at + size], offset
    return source.read(archive.start + offset, size), offset


def _widen(extra: bytes, *fields: int) -> list[int]:
    while True:
        kind, size = struct.unpack_from("<HH", extra)
        if kind == 1:
            wide = list(struct.unpack_from(f"<{fields.count(FULL)}Q", extra, 4))
            return [wide.pop(0) if field == FULL else field for field in fields]
        extra = extra[4 + size :]


def around_crcs(member: Storage) -> tuple[list[bytes], list[bytes]]:
    """For changing a stored member in place, in a zip that lies anywhere in its file.

    Returns the bytes around it, cut where its CRC is recorded: in its header, or else in the descriptor after its data,
    and in the directory. Before it a CRC precedes each item, and after it one follows each.
    """
    if not member.crc:
        return [], []
    source, end, crc = member.source, member.start + member.size, member.crc.to_bytes(4, "little")
    for reach in (TAIL, TAIL << 4, limits.HEADER_BYTES):
        after = source.read(end, min(reach, source.size - end))
        if entries := [found.start(1) for found in _ENTRY_CRC.finditer(after) if found[1] == crc]:
            break
    if entries and after.startswith(b"PK\7\x08" + crc):
        return [], [after[:4], after[8 : entries[0]]]
    before = source.read(max(0, member.start - TAIL), min(member.start, TAIL))
    headers = [found.end() for found in _HEADER_CRC.finditer(before) if found[1] == crc]
    if not entries or not headers:
        raise DamagedError(f"{source.name}: a chunk's zip does not record its CRC where zips do")
    return [before[headers[-1] :]], [after[: entries[0]]]


class Inner(NamedTuple):
    """A member that is a zip itself."""

    members: list["Member"]


Member = tuple[str, bytes | list[int] | Inner]  # a name, and its bytes or the slots that fill it

_COMMON = struct.Struct("<HHHHHIIIH")  # the fields that local and central headers share
_UTF8, _FIRST_DATE, _ZIP64_VERSION = 0x800, 0x21, 45


def zip_segments(slots: Sequence[Slot], members: list[Member], crcs: Sequence[int]) -> list[Segment]:
    """A stored zip whose members start on 64-byte boundaries, as torch's mmap loading likes."""
    pieces: list[Segment] = []
    directory, offset = [], 0
    for name, content in members:
        own: Sequence[Segment]
        if isinstance(content, Inner):
            own = zip_segments(slots, content.members, crcs)
        else:
            own = [content] if isinstance(content, bytes) else content
        label, size = name.encode(), sum(length(slots, segment) for segment in own)
        crc = combined_crc(slots, own, crcs)
        extra = struct.pack("<HHQQ", 1, 16, size, size) if size >= FULL else b""
        padding = -(offset + 34 + len(label) + len(extra)) % ALIGNMENT
        extra += struct.pack("<2sH", b"FB", padding) + b"Z" * padding
        short, wide = min(size, FULL), _wide_fields(size, offset)
        common = _COMMON.pack(_ZIP64_VERSION, _UTF8, 0, 0, _FIRST_DATE, crc, short, short, len(label))
        header = b"PK\3\4" + common + struct.pack("<H", len(extra)) + label + extra
        rest = struct.pack("<HHHHII", len(wide), 0, 0, 0, 0, min(offset, FULL))
        directory.append(struct.pack("<4sH", b"PK\1\2", _ZIP64_VERSION) + common + rest + label + wide)
        pieces += [header, *own]
        offset += len(header) + size
    count, listed = len(members), sum(map(len, directory))
    end = struct.pack("<4sQHHIIQQQQ", b"PK\6\6", 44, _ZIP64_VERSION, _ZIP64_VERSION, 0, 0, count, count, listed, offset)
    end += struct.pack("<4sIQI", b"PK\6\7", 0, offset + listed, 1)
    end += struct.pack("<4sHHHHIIH", b"PK\5\6", 0, 0, *[min(count, 0xFFFF)] * 2, listed, min(offset, FULL), 0)
    return [*pieces, b"".join(directory) + end]


def _wide_fields(size: int, header: int) -> bytes:
    values = [value for value in (size, size, header) if value >= FULL]
    return struct.pack(f"<HH{len(values)}Q", 1, 8 * len(values), *values) if values else b""
