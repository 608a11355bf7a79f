"""Averages that need no streaming, since the inputs and the output lie on one GPU, in the same order.

Their addresses go there once. A call then uploads its coefficients, launches on the caller's stream, and waits once.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from emacli.engine import faults
from emacli.engine.arithmetic import Stat, Tally, arithmetic_of
from emacli.engine.gpu import launch
from emacli.engine.sinks.live import LiveSink, Targets
from emacli.plan.jobs import Job
from emacli.plan.plan import Plan
from emacli.plan.tensors import Entry
from emacli.storage.sources import Resident
from emacli.tensors.gather import Bytes, Gatherer
from emacli.tensors.table import OFFSET, SOURCE, START, Indices, Layout


class ResidentJobs:
    """The tensors of a plan that can be computed where they lie."""

    def __init__(self, plan: Plan, targets: Targets, device: str) -> None:
        self._device = launch.memory_of(device)
        self._gpu = torch.device(device).index if self._device != "cpu" else -1
        self._is_resident = np.zeros(len(plan.entries), bool)
        self._grids: list[tuple[int, launch.Grid]] = []  # with the number of the job
        for number, job in enumerate(plan.jobs):
            if len(positions := _resident_positions(job, targets, self._device)):
                self._is_resident[np.array(job.entries)[positions]] = True
                self._grids += [(number, grid) for grid in launch.grids(_ranges(job, positions, targets))]
        self.is_all = bool((self._is_resident | (targets.lengths == 0)).all())
        if self._grids:
            with launch.failures_named(self._device):
                uploaded = launch.uploaded([grid for _, grid in self._grids], self._device)
            self._grids = [(number, grid) for (number, _), grid in zip(self._grids, uploaded, strict=True)]

    def run(self, plan: Plan, read: Sequence[int], sink: LiveSink) -> Tally:
        """`plan` is the prepared one, cut down to the inputs in `read` and with their coefficients.

        The sink is told which tensors it need not stream.
        """
        tally = Tally.zeros(plan)
        if not self._grids:
            return tally
        arithmetics = {number: arithmetic_of(plan.jobs[number], launch.DTYPES) for number, _ in self._grids}
        sums = {number: arithmetic for number, arithmetic in arithmetics.items() if arithmetic}
        arrays = [np.zeros(tally.distances.size + tally.stats.size)]
        for number, arithmetic in sums.items():
            arrays += launch.terms_of(arithmetic, [0] if plan.jobs[number].action == "copy" else read)

        with launch.failures_named(self._device), torch.cuda.device(self._gpu):
            totals, *tables = launch.upload(arrays, self._device)
            terms = {number: tables[2 * n : 2 * n + 2] for n, number in enumerate(sums)}
            stats = totals[tally.distances.size :]
            for number, grid in self._grids:
                if number in sums:
                    keeps_invalid = not plan.jobs[number].averaged
                    launch.average(grid, sums[number], terms[number], totals, stats, keeps_invalid=keeps_invalid)
                else:
                    launch.copy(grid)
                sink.is_touched = True
            found = launch.download(totals)
        sink.is_done = self._is_resident

        tally = Tally(found[tally.distances.size :].reshape(tally.stats.shape), found[: tally.distances.size])
        for job in (plan.jobs[number] for number in sums):
            if tally.stats[:, :, Stat.INVALID].any():
                _refuse_faults(job, plan.entries, tally)
            if not job.averaged:
                tally.stats[job.entries] = 0
        return tally


def _resident_positions(job: Job, targets: Targets, device: str) -> Indices:
    """Those of a job's tensors that lie on the device in every input, densely and in their target's order."""
    if job.coefficients is not None and any(dtype.real not in launch.DTYPES for dtype in (job.dtype, *job.dtypes)):
        return np.zeros(0, np.int64)
    is_usable = (targets.is_dense & (targets.devices == device) & (targets.lengths > 0))[job.entries]
    layouts: dict[Layout, Indices] = {}
    for table, rows in zip(job.tables, job.rows, strict=True):
        is_here = np.array([isinstance(source, Resident) and source.device == device for source in table.sources])
        is_usable &= is_here[table.places[rows, SOURCE]]
        if table.special:
            is_usable &= [table.special[row] is None for row in rows]
        layouts[table.layout] = rows
    for layout, rows in layouts.items():
        pairs = zip(rows.tolist(), job.entries, strict=True)
        is_usable &= [layout.strides[row] == targets.strides[entry] for row, entry in pairs]
    return np.flatnonzero(is_usable)


def _ranges(job: Job, positions: Indices, targets: Targets) -> launch.Ranges:
    """Under FSDP2, a target holds only some rows, so the inputs are read from the first of those."""
    entries = np.array(job.entries)[positions]
    addresses = [targets.addresses[entries]]
    for table, rows, dtype in zip(job.tables, job.rows, job.dtypes, strict=True):
        places = table.places[rows[positions]]
        addresses.append(places[:, START] + places[:, OFFSET] + targets.firsts[entries] * dtype.size)
    sizes = [1 if job.coefficients is None else dtype.real.size for dtype in (job.dtype, *job.dtypes)]
    lengths = targets.lengths[entries] * (job.dtype.size // sizes[0])
    return launch.Ranges(entries, lengths, np.array(addresses), np.array(sizes))


def _refuse_faults(job: Job, entries: list[Entry], tally: Tally) -> None:
    if (position := faults.first_fault(job, tally.stats[job.entries])) is not None:
        read = partial(_read, job, position)
        raise faults.explain(job, entries[job.entries[position]], read, 0, int(job.lengths[position]))


def _read(job: Job, position: int, index: int, start: int, stop: int, out: Bytes) -> None:
    Gatherer(job.tables[index].tensor(job.rows[index][position])).read(start, stop, out)
