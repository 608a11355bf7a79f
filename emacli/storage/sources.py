"""Sources of bytes that several threads can read at any offset."""

import io
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from emacli.base.errors import ChangedError, DamagedError

OPEN_FILES = 128  # over all threads; half of the smallest common process limit
CONNECTIONS = 128  # to one server


class Source:
    name: str  # for messages; free of credentials
    size: int
    remote = False
    written_ns = 0  # when it was last modified, if that is known
    origin = 0  # where in the named file a compressed stream begins

    def read_into(self, offset: int, view: memoryview) -> None:
        raise NotImplementedError

    def read(self, offset: int, size: int) -> bytes:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise DamagedError(f"{self.name}: cut short: it has {self.size:,} bytes, but needs {offset + size:,}")
        data = bytearray(size)
        self.read_into(offset, memoryview(data))
        return bytes(data)

    def check_unchanged(self) -> None:
        """Refuse if the bytes may differ from those that were described."""

    def changed(self) -> ChangedError:
        return ChangedError(f"{self.name}: changed or deleted while it was being read. Run again once it is stable")


class _Handles(threading.local):
    """Each thread keeps its own open files, so reading needs no lock."""

    def __init__(self) -> None:
        self.files: dict[File, io.FileIO] = {}
        self.most = 16


_handles = _Handles()


@contextmanager
def reading(threads: int = 8) -> Iterator[None]:
    """Let this thread hold its share of open files, and close them afterwards."""
    _handles.most = max(2, OPEN_FILES // threads)
    try:
        yield
    finally:
        _close_files()


def _close_files() -> None:
    while _handles.files:
        _handles.files.popitem()[1].close()


class File(Source):
    def __init__(self, path: str) -> None:
        self.name = path
        self.version = version(os.stat(path))
        self.size, self.written_ns = self.version[2:]

    def read_into(self, offset: int, view: memoryview) -> None:
        handle = _handles.files.get(self) or self._open()
        while view:
            count = _read_at(handle, view, offset)
            if not count:
                raise self.changed()
            view, offset = view[count:], offset + count

    def check_unchanged(self) -> None:
        try:
            now = version(os.stat(self.name))
        except FileNotFoundError:
            return  # every read was of the described file, so rotating it away afterwards does no harm
        if now != self.version:
            raise self.changed()

    def open_descriptor(self) -> int:
        try:
            descriptor = os.open(self.name, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        except FileNotFoundError:
            raise self.changed() from None
        if version(os.fstat(descriptor)) != self.version:
            os.close(descriptor)
            raise self.changed()
        return descriptor

    def _open(self) -> io.FileIO:
        if len(_handles.files) >= _handles.most:
            _close_files()
        handle = _handles.files[self] = io.FileIO(self.open_descriptor())
        return handle


class HeldFile(File):
    """A file that stays readable after it is deleted, for as long as this object lives."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._descriptor = super().open_descriptor()
        weakref.finalize(self, os.close, self._descriptor)

    def open_descriptor(self) -> int:
        return os.dup(self._descriptor)


def version(status: os.stat_result) -> tuple[int, int, int, int]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _read_at(handle: io.FileIO, view: memoryview, offset: int) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(handle.fileno(), (view,), offset)
    handle.seek(offset)
    return handle.readinto(view) or 0


class Memory(Source):
    def __init__(self, name: str, data: bytes) -> None:
        self.name, self.data, self.size = name, data, len(data)

    def read_into(self, offset: int, view: memoryview) -> None:
        view[:] = memoryview(self.data)[offset : offset + len(view)]


class Excerpt(Source):
    """A source, of which one range has been read already."""

    def __init__(self, source: Source, start: int, data: bytes | memoryview) -> None:
        self.name, self.size, self.origin = source.name, source.size, source.origin
        self._source, self._start, self._data = source, start, memoryview(data)

    def read_into(self, offset: int, view: memoryview) -> None:
        if self._start <= offset <= self._start + len(self._data) - len(view):
            view[:] = self._data[offset - self._start :][: len(view)]
        else:
            self._source.read_into(offset, view)


class Resident(Source):
    """The memory of one device, where a caller's tensors lie. Offsets are addresses."""

    device: str
    size = 1 << 62


class Stream(io.RawIOBase):
    """A byte range of a source as a file object, for libraries that want one."""

    def __init__(self, source: Source, start: int, size: int) -> None:
        self._source, self._start, self._size, self._position = source, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        count = max(0, min(len(buffer), self._size - self._position))
        self._source.read_into(self._start + self._position, memoryview(buffer)[:count])
        self._position += count
        return count
