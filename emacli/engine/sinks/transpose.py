"""Puts tensors that were summed in their storage order back into row-major order.

A slab of a transposed matrix is a band of its columns, and writing that in place would take a call per row. So bands
go to a scratch file, and a second pass joins them like any other column shards.
"""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import numpy as np

from emacli.engine.ranks import Team
from emacli.plan.jobs import make_jobs
from emacli.plan.plan import Plan
from emacli.plan.tensors import Entry, copied_entries
from emacli.storage.sources import File
from emacli.tensors.gather import Bytes, element_type
from emacli.tensors.records import Piece, Sharded, Storage, Tensor, Weight, permute
from emacli.tensors.table import Table


def transpose(entry: Entry, data: Bytes) -> None:
    """Rearrange whole rows of the storage order, in place."""
    order, elements = entry.order or (), data.view(element_type(entry.dtype))
    rows = elements.reshape(-1, entry.row_length)
    # Rows that lie a multiple of a large power of two apart evict each other from the cache, which is 2 to 5x slower.
    padding = 0 if rows.strides[0] % 256 else 64 // rows.itemsize
    copy = np.empty((len(rows), entry.row_length + padding), rows.dtype)[:, : entry.row_length]
    copy[:] = rows
    rearranged = copy.reshape(-1, *permute(entry.shape, order)[1:]).transpose(np.argsort(order))
    elements.reshape(rearranged.shape)[:] = rearranged


class Spills:
    def __init__(self, plan: Plan, paths: list[Path], shared_disk: bool) -> None:
        self._plan, self._paths, self._shared_disk = plan, paths, shared_disk
        self._offsets = [0, *accumulate(entry.size if entry.order else 0 for entry in plan.entries)]
        self._bands: list[tuple[int, int, int]] = []  # entry, first element and element count

    def write(self, output: int, index: int, start: int, data: memoryview) -> None:
        size = self._plan.entries[index].dtype.size
        with open(os.open(self._paths[output], os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(self._offsets[index] + start * size)
            file.write(data)
            if self._shared_disk:
                file.flush()
                os.fsync(file.fileno())
        if not output:
            self._bands.append((index, start, len(data) // size))

    def plans(self, team: Team) -> Iterator[tuple[int, list[int], Plan]]:
        """For each output, the entries that were spilled and the plan that copies them into it."""
        bands = sorted(band for own in team.exchange(self._bands) for band in own)
        for output, path in enumerate(self._paths if bands else ()):
            source = File(str(path))
            pieces: dict[int, list[Piece]] = {}
            for index, start, count in bands:
                pieces.setdefault(index, []).append(self._piece(Storage(source, 0, source.size), index, start, count))
            wholes = [self._plan.entries[index] for index in pieces]
            tensors: dict[str, Weight] = {
                str(index): Sharded(entry.dtype, entry.shape, list, own)
                for entry, (index, own) in zip(wholes, pieces.items(), strict=True)
            }
            entries, layout = copied_entries(Table(tensors), None), self._plan.layouts[output]
            layout = replace(layout, places={new: layout.places[index] for new, index in enumerate(pieces)})
            yield output, list(pieces), Plan(entries, make_jobs(entries, [], np.ones((1, 0))), [], [layout], [])

    def _piece(self, storage: Storage, index: int, start: int, count: int) -> Piece:
        entry = self._plan.entries[index]
        cut, row = (entry.order or (0,))[0], entry.row_length
        corner = tuple(start // row * (dimension == cut) for dimension in range(len(entry.shape)))
        shape = tuple(count // row if dimension == cut else size for dimension, size in enumerate(entry.shape))
        return corner, Tensor(entry.dtype, shape, storage, self._offsets[index] + start * entry.dtype.size)
