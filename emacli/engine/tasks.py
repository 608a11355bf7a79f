"""Hands a plan's slabs to the threads, one at a time."""

import threading
from collections.abc import Iterator
from typing import NamedTuple

from emacli.base.threads import in_background
from emacli.engine.arithmetic import arithmetic_of
from emacli.engine.devices import Machine
from emacli.engine.file_order import preloaded_chunks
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
        self._stretches = stretches_of(plan, machine, sink, team, ledger)
        self._upcoming = in_background(self._prepare)
        self._current: Stretch | None = None
        self._position = 0
        self._unfinished: dict[Stretch, int] = {}  # elements
        self._taking, self._finishing = threading.Lock(), threading.Lock()

    def take(self, size: int) -> Task | None:
        with self._taking:
            if self._current is None or self._position == self._current.starts[-1]:
                self._current, self._position = self._upcoming.result(), 0
                if self._current is None:
                    return None
                self._unfinished[self._current] = self._current.starts[-1]
                self._upcoming = in_background(self._prepare)
            self._current.preload.wait()
            start, self._position = self._position, self._current.slab_end(self._position, size)
            return Task(self._current, start, self._position)

    def finish(self, task: Task) -> None:
        with self._finishing:
            self._unfinished[task.stretch] -= task.stop - task.start
            if self._unfinished[task.stretch]:
                return
            del self._unfinished[task.stretch]
        task.stretch.close(self._descriptors)

    def close(self) -> None:
        is_prepared = self._upcoming.exception() is None  # waits, as it may be opening files
        for stretch in filter(None, (self._current, self._upcoming.result() if is_prepared else None)):
            stretch.preload.cancel()
        self._descriptors.close()

    def _prepare(self) -> Stretch | None:
        with reading():
            stretch = next(self._stretches, None)
        if stretch and self._machine.native_reads:
            stretch.open_handles(self._descriptors, self._machine.native_crcs)
        return stretch


def stretches_of(plan: Plan, machine: Machine, sink: Sink, team: Team, ledger: Ledger) -> Iterator[Stretch]:
    """This rank's share of the plan."""
    for job in plan.jobs:
        arithmetic, share = arithmetic_of(job, machine.dtypes), sink.share(job, plan.entries, team)
        preloaded = preloaded_chunks(job, plan.entries)
        for covered in cut(job, share, plan.outputs, preloaded):
            yield Stretch(job, arithmetic, plan.entries, covered, preloaded, plan.outputs, ledger)
