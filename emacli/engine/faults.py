"""Names the input that made a result NaN or infinite."""

from collections.abc import Callable

import numpy as np

from emacli.base.answers import Change
from emacli.base.errors import BadValuesError
from emacli.base.spelling import option
from emacli.engine.arithmetic import Stat
from emacli.plan.jobs import Job
from emacli.plan.tensors import Entry
from emacli.profiles.schedules import Floats
from emacli.tensors import floats
from emacli.tensors.gather import Bytes

BLOCK = 1 << 22  # elements that are searched at a time
Read = Callable[[int, int, int, Bytes], None]  # an input's elements from `start` to `stop`, as they are stored


def first_fault(job: Job, stats: Floats) -> int | None:
    """Which of the tensors with these statistics must be refused, if any. A mere conversion lets NaN through."""
    faults = stats[:, :, Stat.INVALID if job.averaged else Stat.OVERFLOW].any(axis=1)
    return int(faults.argmax()) if faults.any() else None


def explain(job: Job, entry: Entry, read: Read, start: int, stop: int) -> BadValuesError:
    """The refusal for a tensor that has a fault between those elements."""

    def values(index: int, at: int) -> Floats:
        end = min(stop, at + BLOCK)
        data = np.empty((end - at) * job.dtypes[index].size, np.uint8)
        read(index, at, end, data)
        with np.errstate(invalid="ignore"):
            return floats.decode(data, job.dtypes[index].real).astype(np.float64)

    def file(index: int) -> str:
        table = job.tables[index]
        return table.file_of(table.layout.rows[entry.source_name])

    largest = 0.0
    for at in range(start, stop, BLOCK):
        newest = values(-1, at)
        for index in range(len(job.tables)):
            older = values(index, at)
            differing = (older != newest) & job.averaged
            for culprit, found in ((index, older), (-1, newest)):
                if len(bad := found[differing & ~np.isfinite(found)]):
                    return BadValuesError(
                        f"{file(culprit)}: '{entry.source_name}' holds "
                        f"{'NaN' if np.isnan(bad[0]) else 'an infinity'}, where a finite weight was expected. Leave "
                        f"that checkpoint out, or take the tensor from the newest input with {option('copy')}"
                    )
            largest = max(largest, np.abs(older[np.isfinite(older)]).max(initial=0))
    fits_float32 = entry.dtype.size < 4 and bool(largest < 1e30)  # with room for large coefficients
    return BadValuesError(
        f"{file(-1)}: '{entry.source_name}' overflows {entry.dtype}: its inputs reach {largest:.6g}. Use a wider "
        f"type, such as {option('dtype', 'float32')}",
        *[Change("write float32", {"dtype": "float32"})] * fits_float32,
    )
