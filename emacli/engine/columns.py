"""Reads one input's share of a job, as if the job's tensors were one long array."""

import threading
from bisect import bisect_left, bisect_right

import numpy as np

from emacli.dtypes import DType
from emacli.gather import Bytes, Gatherer
from emacli.records import Shape, dense_order
from emacli.series.table import OFFSET, SOURCE, START, Indices, Layout, Table
from emacli.storage.checksums import CorruptError, Ledger

GAP = 512  # a zip's header between two members; reading over it saves a call
SMALL = 1 << 15  # tensors that are cheaper to copy out of one larger read


def irregular_entries(layout: Layout, rows: Indices, walks: list[Shape | None]) -> Indices:
    """Those whose elements do not lie in the order in which the job walks them."""
    if not any(walks) and not any(layout.strides):
        return np.zeros(0, np.int64)
    orders = [(strides := layout.strides[row]) and (dense_order(layout.shapes[row], strides) or ()) for row in rows]
    return np.flatnonzero([order != walk for order, walk in zip(orders, walks, strict=True)])


class Column:
    """Tensors that follow each other in a file are merged into runs, and each run costs one read."""

    def __init__(
        self,
        table: Table,
        rows: Indices,
        dtype: DType,
        starts: Indices,
        walks: list[Shape | None],
        odd: Indices,
        ledger: Ledger,
    ) -> None:
        self._table, self._size, self._walks, self._ledger = table, dtype.size, walks, ledger
        places = table.places[rows]
        irregular = np.zeros(len(rows), bool)
        irregular[odd] = True
        if table.special:
            irregular |= np.array(list(map(bool, table.special)))[rows]
        where = places[:, START] + places[:, OFFSET] - starts[:-1] * dtype.size
        follows = (np.diff(where) == 0) & (np.diff(places[:, SOURCE]) == 0) & ~irregular[1:] & ~irregular[:-1]
        follows &= (np.diff(places[:, START]) == 0) | (table.crcs[rows[1:]] == 0)
        heads = np.flatnonzero(np.append(True, ~follows))
        self._rows = rows if len(heads) == len(rows) else rows[heads]
        self._begins = (starts if len(heads) == len(rows) else np.append(starts[heads], starts[-1])).data
        self._irregular = irregular[heads] if irregular.any() else None
        self._heads = heads if irregular.any() else None
        self._gatherers: dict[int, tuple[int, Gatherer]] = {}

    def read(self, start: int, stop: int, out: Bytes) -> None:
        try:
            self._read(start, stop, out)
        except CorruptError as error:
            raise self._named(error) from None

    def _read(self, start: int, stop: int, out: Bytes) -> None:
        begins, size, sources, view = self._begins, self._size, self._table.sources, out.data
        first, last = bisect_right(begins, start) - 1, bisect_left(begins, stop)
        batch: list[tuple[int, int, int]] = []  # neighbours in one file: position, and range in the buffer
        checks = []
        source, batch_end = -1, 0
        rows = self._rows[first:last]
        runs = zip(range(first, last), self._table.places[rows].tolist(), self._table.crcs[rows].tolist(), strict=True)
        for run, (number, storage, length, offset), crc in runs:
            begin = begins[run]
            low, high = begin if begin > start else start, begins[run + 1] if run + 1 < last else stop
            if self._irregular is not None and self._irregular[run]:
                self._gatherer(run).read(low - begin, high - begin, out[(low - start) * size :])
                continue
            offset += (low - begin) * size
            low, high = (low - start) * size, (high - start) * size
            position = storage + offset
            is_small = high - low < SMALL or sources[number].remote
            if batch and not (is_small and number == source and 0 <= position - batch_end <= GAP):
                self._fetch(source, batch, view)
                batch = []
            batch.append((position, low, high))
            source, batch_end = number, position + high - low if is_small else -GAP - 1
            if crc:
                checks.append((sources[number], storage, length, crc, offset, view[low:high]))
        if batch:
            self._fetch(source, batch, view)
        for check in checks:
            self._ledger.record(*check)

    def _fetch(self, number: int, batch: list[tuple[int, int, int]], view: memoryview) -> None:
        source, (base, low, high) = self._table.sources[number], batch[0]
        if len(batch) == 1:
            source.read_into(base, view[low:high])
            return
        scratch = np.empty(batch[-1][0] + batch[-1][2] - batch[-1][1] - base, np.uint8).data
        source.read_into(base, scratch)
        for position, low, high in batch:
            view[low:high] = scratch[position - base : position - base + high - low]

    def _gatherer(self, run: int) -> Gatherer:
        """Finding a sharded tensor's pieces costs reads, so each thread remembers its latest."""
        assert self._heads is not None
        thread = threading.get_ident()
        known = self._gatherers.get(thread)
        if known is None or known[0] != run:
            tensor = self._table.tensor(self._rows[run])
            known = self._gatherers[thread] = (run, Gatherer(tensor, self._ledger, self._walks[self._heads[run]]))
        return known[1]

    def _named(self, error: CorruptError) -> CorruptError:
        table = self._table
        rows = np.flatnonzero(table.places[:, START] == error.start)
        names = (table.layout.names[row] for row in rows if table.sources[table.places[row, SOURCE]] is error.source)
        return CorruptError(error.source, error.start, next(names, None))
