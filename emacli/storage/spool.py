"""Collects writes at any offset into the parts of objects, and sends each part as soon as it is full.

Unfinished parts wait in one nameless temporary file, whose space is reused. So memory holds only the parts in flight,
however many outputs there are, and even a killed run leaves nothing on the disk.
"""

import tempfile
import threading
from concurrent.futures import Future, wait
from dataclasses import dataclass

from emacli.base.errors import WritingError
from emacli.base.threads import in_background
from emacli.storage.multipart import Multipart, part_size

BYTES_IN_FLIGHT = 64 << 20
PARTS_IN_FLIGHT = 32
PATIENCE_SECONDS = 5.0  # for the parts in flight, after a fault or Ctrl-C


@dataclass
class _Part:
    at: int  # in the temporary file
    size: int
    filled: int = 0


class Spool:
    def __init__(self, largest: int) -> None:
        """`largest` is the size of the largest object."""
        self._part_size = part_size(largest)
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._filling: dict[tuple[Multipart, int], _Part] = {}
        self._free: list[int] = []
        self._end = 0
        self._lock = threading.Lock()
        most = BYTES_IN_FLIGHT // max(1, min(self._part_size, largest))
        self._senders = threading.Semaphore(min(max(2, most), PARTS_IN_FLIGHT))
        self._sending: set[Future[None]] = set()
        self._failure: BaseException | None = None

    def write(self, target: Multipart, size: int, offset: int, data: bytes | memoryview) -> None:
        """Each byte of an object of this `size` must be written once. Waits while the network is behind."""
        view = memoryview(data)
        while view or not size:
            number, within = divmod(offset, self._part_size)
            piece, view = view[: self._part_size - within], view[self._part_size - within :]
            length = min(self._part_size, size - number * self._part_size)
            if full := self._add((target, number), length, within, piece):
                self._start(target, number, full)
            if not size:  # an empty object is one empty part
                return
            offset += len(piece)

    def finish(self) -> None:
        """Wait until every part has been sent."""
        wait(self._sending.copy())
        if self._failure:
            raise self._failure
        assert not self._filling, "some bytes of an output were never written"

    def close(self) -> None:
        self._failure = self._failure or WritingError("the upload was given up")
        wait(self._sending.copy(), PATIENCE_SECONDS)
        with self._lock:
            self._file.close()

    def _add(self, key: tuple[Multipart, int], size: int, within: int, data: memoryview) -> _Part | None:
        """Returns the part if that filled it."""
        with self._lock:
            if self._failure:
                raise self._failure
            if key not in self._filling:
                if not self._free:
                    self._free.append(self._end)
                    self._end += self._part_size
                self._filling[key] = _Part(self._free.pop(), size)
            part = self._filling[key]
            part.filled += len(data)
            try:
                self._file.seek(part.at + within)
                while data:
                    data = data[self._file.write(data) :]
            except OSError as error:
                self._failure = scratch_failure(error)
                raise self._failure from None
            return self._filling.pop(key) if part.filled == size else None

    def _start(self, target: Multipart, number: int, part: _Part) -> None:
        self._senders.acquire()
        try:
            data = self._take(part)  # here, since memory that a short-lived thread allocates is seldom reused
        except BaseException:
            self._senders.release()
            raise
        sending = in_background(self._send, target, number, data)
        self._sending.add(sending)
        sending.add_done_callback(self._sending.discard)

    def _take(self, part: _Part) -> bytes:
        with self._lock:
            if self._failure:
                raise self._failure
            self._file.seek(part.at)
            data = self._file.read(part.size)
            self._free.append(part.at)
        if len(data) != part.size:
            raise WritingError("a temporary file gave back less than was written to it")
        return data

    def _send(self, target: Multipart, number: int, data: bytes) -> None:
        try:
            target.send(number, data)
        except BaseException as error:
            self._failure = self._failure or error
        finally:
            self._senders.release()


def scratch_failure(error: OSError) -> WritingError:
    return WritingError(
        f"{tempfile.gettempdir()}: {error.strerror}, so nothing was written. "
        "An upload keeps its unfinished parts there; set TMPDIR to another folder"
    )
