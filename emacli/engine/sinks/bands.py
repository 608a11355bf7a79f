"""Joins the bands of each transposed tensor as soon as the last has come, so the disk holds only one or two."""

import math
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO

import numpy as np

from emacli.plan.plan import Plan
from emacli.plan.tensors import Entry
from emacli.storage.spool import scratch_failure
from emacli.tensors.gather import element_type

BLOCK = 16 << 20


@dataclass
class _Waiting:
    file: IO[bytes]
    bands: list[tuple[int, int]] = field(default_factory=list)  # first byte and size
    filled: int = 0


class Bands:
    def __init__(self, plan: Plan, deliver: Callable[[int, int, int, memoryview], None]) -> None:
        """`deliver` takes an output, an entry, a first element and whole rows from there."""
        self._entries, self._deliver = plan.entries, deliver
        self._waiting: dict[tuple[int, int], _Waiting] = {}
        self._lock = threading.Lock()  # held while joining too, so that no backlog builds up

    def write(self, output: int, index: int, start: int, data: memoryview) -> None:
        entry = self._entries[index]
        with self._lock:
            try:
                if (output, index) not in self._waiting:
                    self._waiting[output, index] = _Waiting(tempfile.TemporaryFile())  # noqa: SIM115
                own = self._waiting[output, index]
                own.file.seek(start * entry.dtype.size)
                own.file.write(data)
                own.file.flush()
            except OSError as error:
                raise scratch_failure(error) from None
            own.bands.append((start * entry.dtype.size, len(data)))
            own.filled += len(data)
            if own.filled == entry.size:
                with self._waiting.pop((output, index)).file:
                    for first, rows in _joined(entry, own):
                        self._deliver(output, index, first, rows)

    def close(self) -> None:
        for own in list(self._waiting.values()):
            own.file.close()


def _joined(entry: Entry, waiting: _Waiting) -> Iterator[tuple[int, memoryview]]:
    """Each band is in row-major order, and spans all of every dimension but the one that was cut."""
    cut, count = (entry.order or (0,))[0], entry.shape[0]
    step = max(1, BLOCK // (entry.size // count))
    for first in range(0, count, step):
        rows, pieces = min(step, count - first), []
        for at, size in sorted(waiting.bands):
            waiting.file.seek(at + first * (size // count))
            piece = np.frombuffer(waiting.file.read(rows * (size // count)), element_type(entry.dtype))
            pieces.append(piece.reshape(rows * math.prod(entry.shape[1:cut]), -1))
        yield first * math.prod(entry.shape[1:]), np.concatenate(pieces, axis=1).ravel().view(np.uint8).data
