"""Reads many small chunks into memory at once, file by file, so that neighbours in a file cost one request."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from emacli.base.threads import in_background
from emacli.storage.ranges import REQUEST, merged
from emacli.storage.sources import Source, reading
from emacli.tensors.gather import Bytes, element_type, overlaps
from emacli.tensors.records import Chunks, Sharded, Weight

SMALL_LOCAL = 256 << 10  # bytes; a longer chunk is worth a read of its own, straight into the kernel's buffer
MALLOC_KEEPS = 32 << 20  # bytes; pages that are never touched cost nothing
REMOTE_THREADS, LOCAL_THREADS = 32, 4


class Want(NamedTuple):
    """Elements `start` to `stop` of a tensor, and where they go."""

    chunks: Chunks
    start: int
    stop: int
    out: Bytes


Range = tuple[int, int, tuple[Want, int]]  # in a file, and the chunk that it holds


def small_chunks(weight: Weight | None, band_limit: int) -> Chunks | None:
    """A tensor's chunks, if they are best read whole, and those that share rows stay within so many bytes."""
    chunks = weight.chunks if isinstance(weight, Sharded) else None
    if chunks is None:
        return None
    longest = max(int(chunks.lengths.max()), int(chunks.grid.counts.max()) * chunks.dtype.size)
    is_small = longest <= (REQUEST if chunks.remote else SMALL_LOCAL)
    return chunks if is_small and longest * chunks.grid.widest_band <= band_limit else None


def returnable(size: int) -> Bytes:
    """Memory that goes back to the system when freed. malloc would keep a smaller block for its thread alone."""
    return np.empty(max(size, MALLOC_KEEPS), np.uint8)[:size]


class Preload:
    """Starts reading at once."""

    def __init__(self, wants: Iterable[Want]) -> None:
        by_file: dict[Source, list[Range]] = {}
        for want in wants:
            indices = want.chunks.grid.overlapping(want.start, want.stop)
            for index, (source, start, end) in zip(indices, want.chunks.places(indices), strict=True):
                by_file.setdefault(source, []).append((start, end, (want, index)))
        self._requests = deque((source, *request) for source, own in by_file.items() for request in merged(own))
        threads = REMOTE_THREADS if any(source.remote for source in by_file) else LOCAL_THREADS
        self._threads = [in_background(self._work) for _ in range(min(threads, len(self._requests)))]

    def wait(self) -> None:
        for thread in self._threads:
            thread.result()
        self._threads = []

    def cancel(self) -> None:
        self._requests.clear()

    def _work(self) -> None:
        buffer = returnable(REQUEST).data
        try:
            with reading(REMOTE_THREADS):
                while request := self._next():
                    _serve(*request, buffer)
        except BaseException:
            self.cancel()
            raise

    def _next(self) -> tuple[Source, int, int, list[Range]] | None:
        try:
            return self._requests.popleft()
        except IndexError:
            return None


def _serve(source: Source, first: int, last: int, ranges: list[Range], buffer: memoryview) -> None:
    source.read_into(first, buffer[: last - first])
    for start, end, (want, index) in ranges:
        _place(want, index, want.chunks.values(index, source, start, buffer[start - first : end - first]))


def _place(want: Want, index: int, values: memoryview) -> None:
    chunks, start, stop, out = want
    grid, size = chunks.grid, chunks.dtype.size
    if grid.is_by_rows:
        at = (grid.begins.item(index) - start) * size
        low, high = max(at, 0), min(at + len(values), len(out))
        out.data[low:high] = values[low - at : high - at]
        return
    corner, sizes = grid.box(index)
    kind = element_type(chunks.dtype)
    block = np.frombuffer(values, kind).reshape(sizes)
    for _, within, target in overlaps(grid.shape, start, stop, out.view(kind), [(corner, sizes)]):
        target[...] = block[tuple(slice(low, low + length) for low, length in zip(within, target.shape, strict=True))]
