"""Orders the work on tensors that many ranks saved, so that it runs through their files and not across them.

A rank's file holds one small chunk of each tensor. Tensor by tensor, every chunk would cost a request or an open
file. So a stretch takes the same few ranks' rows of many tensors, and its chunks are read into memory together.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from emacli.plan.jobs import Job
from emacli.plan.tensors import Entry
from emacli.tensors.preload import small_chunks
from emacli.tensors.records import Chunks
from emacli.tensors.table import Indices

# In bytes, over all inputs. Two stretches are being read while a third is summed.
REMOTE_BYTES, LOCAL_BYTES = 64 << 20, 16 << 20
BAND_BYTES = 256 << 20  # chunks that lie side by side in a tensor can only be taken together
CHUNK_BYTES = 2 << 10  # what a chunk costs beside its values
NEIGHBOURS = 32  # tensors that are half-written at once, which an upload must keep on disk
WIDEST_GROUP = 8  # ranks that cut the columns, as in tensor parallelism

Preloaded = dict[int, list[Chunks | None]]  # by position in the job: each input's chunks, if they are small


class Cut(NamedTuple):
    """What a stretch covers: elements `lows` to `highs` of the tensors at some positions in the job."""

    positions: Indices
    lows: Indices
    highs: Indices

    def part(self, which: slice | Indices) -> "Cut":
        return Cut(*(column[which] for column in self))


def preloaded_chunks(job: Job, entries: list[Entry]) -> Preloaded:
    if not any(table.special for table in job.tables):
        return {}
    found, limit = {}, BAND_BYTES // len(job.tables)
    for position, index in enumerate(job.entries):
        chunks = [
            small_chunks(table.special[rows[position]], limit) if table.special else None
            for table, rows in zip(job.tables, job.rows, strict=True)
        ]
        if any(chunks) and not entries[index].order:
            found[position] = chunks
    return found


def neighbours(job: Job, whole: Cut) -> Iterator[Cut]:
    """Groups of tensors to go through together: a few, or as many as fit in one stretch."""
    ends, first = np.append(0, np.cumsum(whole.highs - whole.lows)) * job.bytes_per_element, 0
    while first < len(whole.positions):
        last = max(first + NEIGHBOURS, int(ends.searchsorted(ends[first] + LOCAL_BYTES, "right")) - 1)
        yield whole.part(slice(first, last))
        first = last


def cut_by_bands(whole: Cut, preloaded: Preloaded) -> Iterator[Cut]:
    """Sort the bands of all these tensors by their files, and fill one stretch after another."""
    if not len(whole.positions):
        return
    inputs = [[own for own in preloaded[position] if own] for position in whole.positions.tolist()]
    each = [_bands(own, low, high) for own, low, high in zip(inputs, whole.lows, whole.highs, strict=True)]
    positions = np.repeat(whole.positions, [len(lows) for lows, *_ in each])
    lows, highs, files, costs = map(np.concatenate, zip(*each, strict=True))
    del each
    group = min(WIDEST_GROUP, max(own[-1].grid.widest_band for own in inputs))
    order = np.argsort(files // group, kind="stable")
    is_remote = any(chunks.remote for chunks in inputs[0])
    stretches = (np.cumsum(costs[order]) - 1) // (REMOTE_BYTES if is_remote else LOCAL_BYTES)
    bands = Cut(positions, lows, highs)
    for own in np.split(order, np.flatnonzero(np.diff(stretches)) + 1):
        yield _joined(bands.part(np.sort(own)))


def _bands(inputs: list[Chunks], low: int, high: int) -> tuple[Indices, Indices, Indices, Indices]:
    """As the newest input cuts a tensor: each band's first element, end, first file, and bytes over all inputs."""
    newest = inputs[-1]
    grid, total = newest.grid, int(newest.grid.counts.sum())
    edges = np.clip(np.append(grid.begins[grid.bands], total), low, high)
    kept = np.flatnonzero(np.diff(edges))
    per_element = sum(own.dtype.size + CHUNK_BYTES * len(own.grid) / total for own in inputs)
    costs = np.ceil(np.diff(edges)[kept] * per_element).astype(np.int64)
    return edges[kept], edges[kept + 1], newest.files[grid.bands[kept]], costs


def _joined(bands: Cut) -> Cut:
    """Join the bands that follow each other in a tensor. Where it still has several parts, they are set far apart."""
    positions, lows, highs = bands
    follows = (positions[1:] == positions[:-1]) & (lows[1:] == highs[:-1])
    firsts, lasts = np.append(True, ~follows), np.append(~follows, True)
    cut = Cut(positions[firsts], lows[firsts], highs[lasts])
    turns = np.arange(len(cut.positions)) - cut.positions.searchsorted(cut.positions)
    return cut.part(np.argsort(turns, kind="stable"))
