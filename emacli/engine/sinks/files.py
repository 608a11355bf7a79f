"""Writes slabs to their places in the output's files."""

import threading
from collections.abc import Callable
from functools import reduce
from operator import xor
from typing import Protocol

import numpy as np

from emacli.engine.kernel import Slabs
from emacli.engine.ranks import Team
from emacli.engine.sinks import Sink
from emacli.engine.sinks.transpose import transpose
from emacli.engine.stretch import Part, Stretch
from emacli.plan.plan import Plan
from emacli.storage.checksums import contribution
from emacli.tensors.gather import Bytes
from emacli.tensors.table import Indices

Put = Callable[[int, int, int, memoryview], None]  # an output, a file's number in it, an offset, and the bytes


class BandStore(Protocol):
    def write(self, output: int, index: int, start: int, data: memoryview) -> None:
        """Keep a band of a transposed entry's columns, which has no one place in the file."""


class FileSink(Sink):
    def __init__(self, plan: Plan, bands: BandStore, put: Put) -> None:
        self._layouts, self._bands, self._put = plan.layouts, bands, put
        self._crcs = np.zeros((len(plan.layouts), len(plan.entries)), np.int64)
        self._lock = threading.Lock()

    def crcs(self, team: Team) -> Indices:
        """Of each output's entries, once every rank has written its share."""
        return reduce(xor, team.exchange(self._crcs))

    def write(self, stretch: Stretch, start: int, stop: int, slabs: Slabs) -> None:
        parts = list(stretch.parts(start, stop))
        for output, slab in enumerate(slabs):
            # The outputs of a plain copy share one slab, which is transposed only once.
            whole = self._in_row_order(parts, output, slab, rearrange=stretch.arithmetic is not None or not output)
            self._store(whole, output, slab.data)

    def _store(self, parts: list[Part], output: int, view: memoryview) -> None:
        if self._layouts[output].needs_crcs:
            self._add_crcs(parts, output, view)
        self._place(parts, output, view)

    def _in_row_order(self, parts: list[Part], output: int, slab: Bytes, rearrange: bool) -> list[Part]:
        """Transpose what needs it, and return the parts that then have one place in the file."""
        whole = []
        for part in parts:
            entry, size = part.entry, part.entry.dtype.size
            if part.walk and not entry.keep_order:
                data = slab[part.at * size : (part.at + part.length) * size]
                if rearrange:
                    transpose(entry, data)
                if part.walk[0] and len(data) < entry.size:
                    self._bands.write(output, part.index, part.start, data.data)
                    continue
            whole.append(part)
        return whole

    def _add_crcs(self, parts: list[Part], output: int, view: memoryview) -> None:
        crcs = []
        for _, entry, _, start, at, length in parts:
            size = entry.dtype.size
            crcs.append(contribution(view[at * size : (at + length) * size], entry.size - (start + length) * size))
        with self._lock:
            self._crcs[output, [part.index for part in parts]] ^= np.array(crcs, np.int64)

    def _place(self, parts: list[Part], output: int, view: memoryview) -> None:
        """Tensors that are neighbours in the file go out in one call."""
        places = self._layouts[output].places
        file, offset, begin, end = 0, 0, 0, 0  # the write that is being extended
        for index, entry, _, start, at, length in parts:
            size = entry.dtype.size
            for number, base in places[index]:
                if number != file or at * size != end or base + start * size != offset + end - begin:
                    if end > begin:
                        self._put(output, file, offset, view[begin:end])
                    file, offset, begin = number, base + start * size, at * size
                end = (at + length) * size
        if end > begin:
            self._put(output, file, offset, view[begin:end])
