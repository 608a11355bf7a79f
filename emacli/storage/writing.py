"""Output files that several threads write at any offset."""

import os
import threading
from collections.abc import Iterable
from pathlib import Path

from emacli.storage.sources import OPEN_FILES

LARGE_WRITE = 1 << 18
CACHED_BYTES = 32 << 20
HUGE_PAGE = 2 << 20


class OpenFiles:
    """Writes into existing files. A sharded sweep has more files than may be open, so only some stay open."""

    def __init__(self) -> None:
        self._open: dict[Path, int] = {}
        self._lock = threading.Lock()

    def write(self, path: Path, offset: int, data: bytes | memoryview) -> None:
        descriptor = self._open.get(path)
        if descriptor is None:
            with self._lock:
                descriptor = self._open.get(path) or _open(path)
                if len(self._open) < OPEN_FILES // 4:
                    self._open[path] = descriptor
        try:
            done = self._write_at(descriptor, data, offset)
            while done < len(data):
                done += self._write_at(descriptor, memoryview(data)[done:], offset + done)
            if done >= LARGE_WRITE and hasattr(os, "posix_fadvise"):
                # On Linux the first call starts the write-back, so flushing overlaps the work. The second frees what
                # has reached the disk by now, so a large output reuses a few pages and evicts no input from the cache.
                os.posix_fadvise(descriptor, offset, done, os.POSIX_FADV_DONTNEED)
                if offset > CACHED_BYTES:
                    os.posix_fadvise(descriptor, offset - CACHED_BYTES, done + HUGE_PAGE, os.POSIX_FADV_DONTNEED)
        finally:
            if path not in self._open:
                os.close(descriptor)

    def flush(self, paths: Iterable[Path]) -> None:
        for path in paths:
            descriptor = self._open.pop(path, None) or _open(path)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])

    def _write_at(self, descriptor: int, data: bytes | memoryview, offset: int) -> int:
        if hasattr(os, "pwrite"):
            return os.pwrite(descriptor, data, offset)
        with self._lock:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.write(descriptor, data)


def create(path: Path, size: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.truncate(size)


def _open(path: Path) -> int:
    return os.open(path, os.O_WRONLY | getattr(os, "O_BINARY", 0))
