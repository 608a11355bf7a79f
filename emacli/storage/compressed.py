"""Compressed streams as sources, without unpacking them to disk or memory."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from zlib_ng import zlib_ng

from emacli.base import limits
from emacli.base.errors import DamagedError, EmacliError
from emacli.storage.sources import Source, Stream

PIECE = 1 << 17
CURSORS = 16

Decoder = Callable[[Stream], Iterator[bytes]]


def deflate(stream: Stream, window: int = -15) -> Iterator[bytes]:
    decoder = zlib_ng.decompressobj(window)
    while not decoder.eof:
        packed = decoder.unconsumed_tail or stream.read(PIECE)
        try:
            piece = decoder.decompress(packed, PIECE)
        except zlib_ng.error as error:  # type: ignore[misc]
            raise ValueError(error) from None
        if not piece and not packed:
            raise ValueError("it ends early")
        yield piece


def gzip(stream: Stream) -> Iterator[bytes]:
    return deflate(stream, 31)


def zstd(stream: Stream) -> Iterator[bytes]:
    try:
        import zstandard
    except ImportError:
        raise EmacliError("this checkpoint is compressed with zstd. Install the zstandard package") from None
    try:
        yield from zstandard.ZstdDecompressor().read_to_iter(stream, write_size=PIECE)
    except zstandard.ZstdError as error:
        raise ValueError(error) from None


@dataclass
class _Cursor:
    pieces: Iterator[bytes]
    position: int
    pending: memoryview


class Decoded(Source):
    """Decoding only runs forwards, so each read resumes the nearest decoder that an earlier read left behind."""

    def __init__(self, packed: Source, start: int, length: int, decoder: Decoder, size: int | None = None) -> None:
        self.name, self.remote, self.origin = packed.name, packed.remote, packed.origin + start
        self._packed, self._range, self._decoder = packed, (start, length), decoder
        self._cursors: list[_Cursor] = []
        self._delivered = 0
        self._lock = threading.Lock()
        self.size = self._measure() if size is None else size

    def read_into(self, offset: int, view: memoryview) -> None:
        cursor, end = self._take_cursor(offset), offset + len(view)
        while cursor.position < end:
            if not cursor.pending:
                piece = next(cursor.pieces, None)
                if piece is None:
                    raise DamagedError(f"{self.name}: its compressed data is shorter than it declares")
                cursor.pending = memoryview(piece)
            skipping = cursor.position < offset
            count = min(len(cursor.pending), (offset if skipping else end) - cursor.position)
            if not skipping:
                view[cursor.position - offset : cursor.position - offset + count] = cursor.pending[:count]
            cursor.pending = cursor.pending[count:]
            cursor.position += count
        with self._lock:
            self._delivered += len(view)
            self._cursors = [*self._cursors[1 - CURSORS :], cursor]
            if self._delivered >= self.size:  # a finished tensor must not keep its decoders
                self._delivered, self._cursors = 0, []

    def check_unchanged(self) -> None:
        self._packed.check_unchanged()

    def _take_cursor(self, offset: int) -> _Cursor:
        with self._lock:
            behind = [(cursor.position, i) for i, cursor in enumerate(self._cursors) if cursor.position <= offset]
            return self._cursors.pop(max(behind)[1]) if behind else _Cursor(self._pieces(), 0, memoryview(b""))

    def _pieces(self) -> Iterator[bytes]:
        try:
            yield from self._decoder(Stream(self._packed, *self._range))
        except ValueError as error:
            raise DamagedError(f"{self.name}: its compressed data is damaged ({error})") from None

    def _measure(self) -> int:
        size = 0
        for piece in self._pieces():
            size += len(piece)
            if size > limits.TENSOR_BYTES:
                raise EmacliError(f"{self.name}: unpacks to more than the limit of {limits.TENSOR_BYTES:,} bytes")
        return size
