"""File descriptors that all threads share, for reads from generated code."""

import os
import threading
from collections import Counter

from emacli.storage.sources import File, Source

MOST_SHARED = 1024


class Descriptors:
    """Holds at most a quarter of the process's limit. The other files are read through Python."""

    def __init__(self) -> None:
        limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "pread") else 0
        self._most = MOST_SHARED if limit < 0 else min(MOST_SHARED, limit // 4)
        self._open: dict[Source, int] = {}
        self._users: Counter[Source] = Counter()
        self._lock = threading.Lock()

    def acquire(self, source: Source) -> int | None:
        with self._lock:
            if source not in self._open:
                if not isinstance(source, File) or len(self._open) >= self._most:
                    return None
                self._open[source] = source.open_descriptor()
            self._users[source] += 1
            return self._open[source]

    def release(self, source: Source) -> None:
        with self._lock:
            self._users[source] -= 1
            if not self._users[source]:
                os.close(self._open.pop(source))

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])
