"""Reorders a plan's work so that the output is written from front to back, give or take a window."""

from dataclasses import replace

import numpy as np

from emacli.plan.jobs import Job
from emacli.plan.plan import Plan


def front_to_back(plan: Plan, window: int) -> Plan:
    """A job's tensors lie all over the output. So cut the jobs, and finish each `window` bytes before the next."""
    layout = plan.layouts[0]  # the others differ only in their headers
    starts = np.cumsum([0, *(file.size for file in layout.files)]).tolist()
    pieces = []
    for number, job in enumerate(plan.jobs):
        offsets = np.array([min(starts[file] + at for file, at in layout.places[index]) for index in job.entries])
        # By its end, so that a long tensor waits for the short ones before it, and they do not wait for it.
        windows = (offsets + job.lengths * job.dtype.size - 1) // window
        order = np.argsort(offsets, kind="stable")
        for positions in np.split(order, np.flatnonzero(np.diff(windows[order])) + 1):
            pieces.append((int(windows[positions[0]]), int(offsets[positions[0]]), number, positions.tolist()))

    runs: list[tuple[int, list[int]]] = []  # a job, and positions in it
    for _, _, number, own in sorted(pieces):
        if runs and runs[-1][0] == number:
            runs[-1][1].extend(own)
        else:
            runs.append((number, own))
    return replace(plan, jobs=[_part_of(plan.jobs[number], own) for number, own in runs])


def _part_of(job: Job, positions: list[int]) -> Job:
    entries, chosen = [job.entries[position] for position in positions], np.array(positions)
    return replace(job, entries=entries, rows=[rows[chosen] for rows in job.rows], lengths=job.lengths[chosen])
