"""A zip's directory, read with as few requests as possible.

`zipfile` refuses the CRC-less zips that torch can write, needs a read per member to find its data, and is several
times slower on the thousands of tiny zips in a distributed checkpoint.
"""

import struct

from emacli import limits
from emacli.errors import DamagedError, EmacliError
from emacli.records import Storage
from emacli.storage.compressed import Decoded, deflate

MAGIC = b"PK\3\4"
ALIGNMENT = 64
FULL = 0xFFFFFFFF  # a 32-bit field that defers to the zip64 record
TAIL = 1024

_END = struct.Struct("<12xII")
_END64 = struct.Struct("<40xQQ")
_ENTRY = struct.Struct("<I4xHH4xIIIHHH8xI")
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
    for length in (TAIL, TAIL + 0xFFFF):  # the second allows for the longest comment
        tail_at = max(0, archive.size - length)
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
