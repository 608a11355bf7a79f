"""Reads one input's share of a stretch, as if the stretch's tensors were one long array."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from emacli.storage.checksums import CorruptError, Ledger
from emacli.storage.descriptors import Descriptors
from emacli.storage.sources import Resident, Source
from emacli.tensors.copies import HostMemory
from emacli.tensors.gather import Bytes, Gatherer
from emacli.tensors.preload import Want
from emacli.tensors.records import Chunks, Shape, dense_order
from emacli.tensors.table import OFFSET, SIZE, SOURCE, START, Indices, Layout, Table

GAP = 512  # a zip's header between two members; reading over it saves a call
SMALL = 1 << 15  # tensors that are cheaper to copy out of one larger read

# Elements that lie one after another in a source, from the stretch's element `begin` to the next run's.
RUN = np.dtype(
    [
        (name, np.int64)
        for name in ("begin", "source", "position", "storage", "storage_size", "crc", "handle", "found_crc")
    ]
)
GATHERED = -1  # as the source of a tensor whose elements lie in another order
THROUGH_PYTHON, IN_MEMORY = -1, -2  # as a handle, which is otherwise a file descriptor


class Windows(NamedTuple):
    """The part of each tensor that a stretch covers."""

    offsets: Indices  # where each begins in the stretch, and then the end
    skips: Indices  # the tensor's elements before it
    walks: list[Shape | None]  # the order of dimensions in which those are counted


def irregular_entries(layout: Layout, rows: Indices, walks: list[Shape | None]) -> Indices:
    """Those whose elements do not lie in the order in which the job walks them."""
    if not any(walks) and not layout.has_strides:
        return np.zeros(0, np.int64)
    orders = [(strides := layout.strides[row]) and (dense_order(layout.shapes[row], strides) or ()) for row in rows]
    return np.flatnonzero([order != walk for order, walk in zip(orders, walks, strict=True)])


class Column:
    """A table of runs, each of which costs one read. Generated code walks it too."""

    def __init__(
        self,
        table: Table,
        rows: Indices,
        windows: Windows,
        irregular: Indices,
        ledger: Ledger,
        preloaded: list[Chunks | None],
        memory: Bytes,
    ) -> None:
        """The tensors that have `preloaded` chunks are read from their places in `memory`."""
        self._memory = memory
        self._table, self._rows, self._windows, self._ledger = table, rows, windows, ledger
        self._size = table.layout.dtypes[rows[0]].size
        self._sources = list(table.sources)
        self._gatherers: dict[int, Gatherer] = {}
        self._opened: list[Source] = []
        runs, places = np.zeros(len(rows), RUN), table.places[rows]
        runs["begin"], runs["source"], runs["crc"] = windows.offsets[:-1], places[:, SOURCE], table.crcs[rows]
        runs["storage"], runs["storage_size"] = places[:, START], places[:, SIZE]
        runs["position"] = places[:, START] + places[:, OFFSET] + windows.skips * self._size
        runs["source"][irregular] = GATHERED
        self._preloaded = {position: chunks for position, chunks in enumerate(preloaded) if chunks}
        if self._preloaded:
            self._sources.append(HostMemory(table.sources[0].name, self._memory))
            held = list(self._preloaded)
            runs["source"][held] = len(self._sources) - 1
            runs["position"][held] = self._memory.ctypes.data + runs["begin"][held] * self._size
        if table.special:
            runs = self._with_pieces(runs)
        end = np.zeros(1, RUN)
        end["begin"] = windows.offsets[-1]
        self._runs = np.concatenate([self._merged(runs), end])
        self._runs["handle"] = THROUGH_PYTHON
        self._begins = self._runs["begin"].tolist()
        self.runs_address = self._runs.ctypes.data

    def wants(self) -> Iterator[Want]:
        """What must be read into this column's memory before anything is read from it."""
        offsets, skips, _ = self._windows
        for position, chunks in self._preloaded.items():
            low, high, skip = offsets.item(position), offsets.item(position + 1), skips.item(position)
            yield Want(chunks, skip, skip + high - low, self._memory[low * self._size : high * self._size])

    def _with_pieces(self, runs: np.ndarray) -> np.ndarray:
        """A tensor that is sharded by rows is a run per piece. Remote pieces are looked up later, by many threads."""
        special = [position for position, row in enumerate(self._rows.tolist()) if self._table.special[row]]
        special = [position for position in special if position not in self._preloaded]
        runs["source"][special] = GATHERED
        if not special or self._table.remote:
            return runs
        numbers = {source: number for number, source in enumerate(self._sources)}
        offsets, skips, _ = self._windows
        replaced, pieces = [], []
        for position in special:
            low = int(skips[position])
            high, shift = low + int(offsets[position + 1] - offsets[position]), int(offsets[position]) - low
            if (found := self._gatherer(position).plain_runs(low, high)) is None:
                continue
            replaced.append(position)
            for begin, offset, storage in found:
                number = numbers.setdefault(storage.source, len(numbers))
                pieces.append((begin + shift, number, storage.start + offset, storage.start, storage.size, storage.crc))
        self._sources = list(numbers)
        runs = np.concatenate([np.delete(runs, replaced), np.array([(*piece, 0, 0) for piece in pieces], RUN)])
        return runs[np.argsort(runs["begin"])]

    def _merged(self, runs: np.ndarray) -> np.ndarray:
        """Join tensors that follow each other in a source, unless each has a CRC of its own."""
        before, after = runs[:-1], runs[1:]
        follows = after["position"] - before["position"] == (after["begin"] - before["begin"]) * self._size
        follows &= (after["source"] == before["source"]) & (after["source"] != GATHERED)
        follows &= (after["storage"] == before["storage"]) | ((after["crc"] | before["crc"]) == 0)
        return runs[np.append(True, ~follows)] if follows.any() else runs

    def open_handles(self, descriptors: Descriptors, with_crcs: bool) -> int:
        """Let generated code read the runs that it can, and return how many elements that covers."""
        runs = self._runs[:-1]
        handles = np.full(len(self._sources) + 1, THROUGH_PYTHON)  # the last is for GATHERED
        for number in set(runs["source"].tolist()) - {GATHERED}:
            source = self._sources[number]
            if isinstance(source, Resident) and source.device == "cpu":
                handles[number] = IN_MEMORY
            elif (descriptor := descriptors.acquire(source)) is not None:
                handles[number] = descriptor
                self._opened.append(source)
        runs["handle"] = np.where(with_crcs | (runs["crc"] == 0), handles[runs["source"]], THROUGH_PYTHON)
        return int(np.diff(self._runs["begin"])[runs["handle"] != THROUGH_PYTHON].sum())

    def close_handles(self, descriptors: Descriptors) -> None:
        """Check the CRCs that generated code has gathered, once it has read every run."""
        while self._opened:
            descriptors.release(self._opened.pop())
        runs, lengths = self._runs[:-1], np.diff(self._runs["begin"]) * self._size
        is_sound = (lengths == runs["storage_size"]) & (runs["found_crc"] == runs["crc"])
        open_runs = (runs["handle"] >= 0) & (runs["crc"] != 0) & ~is_sound
        try:
            for run, length in zip(runs[open_runs].tolist(), lengths[open_runs].tolist(), strict=True):
                _, number, position, storage, storage_size, crc, _, found = run
                self._ledger.add(self._sources[number], storage, storage_size, crc, position - storage, length, found)
        except CorruptError as error:
            raise self._named(error) from None

    def is_on(self, device: str) -> bool:
        """Whether every run lies in that device's memory."""
        numbers = set(self._runs["source"][:-1].tolist())
        sources = [self._sources[number] for number in numbers]
        return GATHERED not in numbers and all(isinstance(s, Resident) and s.device == device for s in sources)

    def addresses(self, elements: Indices) -> Indices:
        """Of a column that is in memory."""
        runs = self._runs[np.searchsorted(self._runs["begin"], elements, "right") - 1]
        return runs["position"] + (elements - runs["begin"]) * self._size

    def read(self, start: int, stop: int, out: Bytes) -> None:
        try:
            self._read(start, stop, out)
        except CorruptError as error:
            raise self._named(error) from None

    def _read(self, start: int, stop: int, out: Bytes) -> None:
        begins, size, sources, view = self._begins, self._size, self._sources, out.data
        first, last = bisect_right(begins, start) - 1, bisect_left(begins, stop)
        batch: list[tuple[int, int, int]] = []  # neighbours in one file: position, and range in the buffer
        checks = []
        source, batch_end = GATHERED, 0
        for run, end in zip(self._runs[first:last].tolist(), begins[first + 1 : last + 1], strict=True):
            begin, number, position, storage, storage_size, crc, _, _ = run
            low, high = max(begin, start), min(end, stop)
            if number == GATHERED:
                self._gather(low, high, out[(low - start) * size :])
                continue
            position += (low - begin) * size
            low, high = (low - start) * size, (high - start) * size
            is_small = (high - low < SMALL and not isinstance(sources[number], Resident)) or sources[number].remote
            if batch and not (is_small and number == source and 0 <= position - batch_end <= GAP):
                self._fetch(source, batch, view)
                batch = []
            batch.append((position, low, high))
            source, batch_end = number, position + high - low if is_small else -GAP - 1
            if crc:
                checks.append((sources[number], storage, storage_size, crc, position - storage, view[low:high]))
        if batch:
            self._fetch(source, batch, view)
        for check in checks:
            self._ledger.record(*check)

    def _fetch(self, number: int, batch: list[tuple[int, int, int]], view: memoryview) -> None:
        source, (base, low, high) = self._sources[number], batch[0]
        if len(batch) == 1:
            source.read_into(base, view[low:high])
            return
        scratch = np.empty(batch[-1][0] + batch[-1][2] - batch[-1][1] - base, np.uint8).data
        source.read_into(base, scratch)
        for position, low, high in batch:
            view[low:high] = scratch[position - base : position - base + high - low]

    def _gather(self, start: int, stop: int, out: Bytes) -> None:
        offsets, skips, _ = self._windows
        position = int(offsets.searchsorted(start, "right")) - 1
        shift = int(skips[position] - offsets[position])
        self._gatherer(position).read(start + shift, stop + shift, out)

    def _gatherer(self, position: int) -> Gatherer:
        if position not in self._gatherers:
            tensor = self._table.tensor(self._rows[position])
            self._gatherers[position] = Gatherer(tensor, self._ledger, self._windows.walks[position])
        return self._gatherers[position]

    def _named(self, error: CorruptError) -> CorruptError:
        table = self._table
        rows = np.flatnonzero(table.places[:, START] == error.start)
        names = (table.layout.names[row] for row in rows if table.sources[table.places[row, SOURCE]] is error.source)
        return CorruptError(error.source, error.start, next(names, None))
