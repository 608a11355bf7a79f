"""Hands a plan's slabs to the threads, one at a time."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from emacli.engine.arithmetic import arithmetic_of
from emacli.engine.devices import Machine
from emacli.engine.ranks import Team
from emacli.engine.sinks import Sink
from emacli.engine.stretch import Stretch, cut
from emacli.plan.plan import Plan
from emacli.storage.checksums import Ledger
from emacli.storage.descriptors import Descriptors
from emacli.storage.sources import reading


class Task(NamedTuple):
    stretch: Stretch
    start: int
    stop: int


class Tasks:
    """Prepares each stretch while the one before it is being summed, and closes it after its last slab."""

    def __init__(self, plan: Plan, machine: Machine, sink: Sink, team: Team, ledger: Ledger) -> None:
        self._machine, self._descriptors = machine, Descriptors()
        self._stretches = self._cut(plan, sink, team, ledger)
        self._preparing = ThreadPoolExecutor(1, "emacli-prepare")
        self._upcoming = self._preparing.submit(self._prepare)
        self._ready: list[Task] = []
        self._unfinished: dict[Stretch, int] = {}
        self._taking, self._finishing = threading.Lock(), threading.Lock()

    def take(self) -> Task | None:
        with self._taking:
            if not self._ready and (tasks := self._upcoming.result()):
                self._ready, self._unfinished[tasks[0].stretch] = tasks[::-1], len(tasks)
                self._upcoming = self._preparing.submit(self._prepare)
            return self._ready.pop() if self._ready else None

    def finish(self, task: Task) -> None:
        with self._finishing:
            self._unfinished[task.stretch] -= 1
            if self._unfinished[task.stretch]:
                return
            del self._unfinished[task.stretch]
        task.stretch.close_handles(self._descriptors)

    def close(self) -> None:
        self._preparing.shutdown()
        self._descriptors.close()

    def _prepare(self) -> list[Task]:
        with reading():
            stretch = next(self._stretches, None)
        if stretch is None:
            return []
        if self._machine.native_reads:
            stretch.open_handles(self._descriptors, self._machine.native_crcs)
        return [Task(stretch, start, stop) for start, stop in stretch.slabs(self._machine.sizes.slab)]

    def _cut(self, plan: Plan, sink: Sink, team: Team, ledger: Ledger) -> Iterator[Stretch]:
        outputs = self._machine.sizes.outputs
        for job in plan.jobs:
            arithmetic, share = arithmetic_of(job, self._machine.dtypes), sink.share(job, plan.entries, team)
            for positions in cut(job, share, outputs):
                yield Stretch(job, arithmetic, plan.entries, share, positions, outputs, ledger)
