"""Averages in the host's memory that take less time than starting threads would. They run on the caller's."""

from collections.abc import Sequence

from emacli.engine import devices
from emacli.engine.arithmetic import Tally, arithmetic_of
from emacli.engine.ranks import Team
from emacli.engine.sinks import Sink
from emacli.engine.tasks import stretches_of
from emacli.engine.worker import Shared, Worker
from emacli.plan.plan import Plan
from emacli.storage.checksums import Ledger
from emacli.storage.descriptors import Descriptors

MOST_BYTES = 16 << 20  # that are read


def is_small(plan: Plan) -> bool:
    return plan.is_in_memory and not plan.gpus and plan.bytes_to_read <= MOST_BYTES


class SmallJobs:
    """A plan that sums every input, cut up once for any number of calls."""

    def __init__(self, plan: Plan, sink: Sink) -> None:
        self._machine = devices.cpu_machine(plan, 1, Team())
        stretches = stretches_of(plan, self._machine, sink, Team(), Ledger())
        self._stretches = [(plan.jobs.index(stretch.job), stretch) for stretch in stretches]
        for _, stretch in self._stretches:
            stretch.open_handles(Descriptors(), with_crcs=False)

    def run(self, plan: Plan, read: Sequence[int], sink: Sink) -> Tally:
        """`plan` is the prepared one, cut down to the inputs in `read` and with their coefficients."""
        tally = Tally.zeros(plan)
        worker = Worker(Shared(self._machine, sink, tally, strict=True), is_waiting=False)
        try:
            for number, stretch in self._stretches:
                if (job := plan.jobs[number]).action != "copy":
                    stretch = stretch.reweighed(job, arithmetic_of(job, self._machine.dtypes), read)
                stop = 0
                while stop < stretch.starts[-1]:
                    start, stop = stop, stretch.slab_end(stop, self._machine.sizes.slab)
                    worker.run(stretch, start, stop)
        finally:
            worker.close()
        return tally
