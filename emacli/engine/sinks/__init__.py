"""Where results go: files, live tensors, or nowhere."""

from collections.abc import Sequence

import numpy as np

from emacli.engine.kernel import Slabs
from emacli.engine.ranks import Team
from emacli.engine.stretch import Share, Stretch
from emacli.plan.jobs import Job
from emacli.plan.tensors import Entry


class Sink:
    """The interface, and the sink that keeps nothing."""

    gpus: Sequence[str] = ()  # that hold the output, and to which its slabs go
    is_touched = False

    def share(self, job: Job, entries: list[Entry], team: Team) -> Share:
        """By default an equal part of each job, so that the ranks read equal bytes."""
        ends = np.cumsum(job.lengths)
        starts = ends - job.lengths

        def boundary(rank: int) -> int:
            at = job.values * rank // team.size
            position = int(np.searchsorted(ends, at))
            return at - (at - int(starts[position])) % entries[job.entries[position]].row_length

        low, high = boundary(team.rank), boundary(team.rank + 1)
        return Share(np.clip(low - starts, 0, job.lengths), np.clip(high - starts, 0, job.lengths))

    def write(self, stretch: Stretch, start: int, stop: int, slabs: Slabs) -> None:
        """Take elements `start` to `stop` of each output. Several threads call this at once."""
