"""Runs a plan's tasks on threads, and on ranks."""

import threading
from concurrent.futures import wait
from functools import reduce
from operator import add

from emacli.base.threads import in_background
from emacli.engine.arithmetic import Tally
from emacli.engine.devices import Machine
from emacli.engine.ranks import Team
from emacli.engine.sinks import Sink
from emacli.engine.tasks import Tasks
from emacli.engine.worker import Shared, Worker
from emacli.plan.plan import Plan
from emacli.settings.options import Progress
from emacli.storage.checksums import Ledger
from emacli.storage.sources import reading

TICK_SECONDS = 0.1
PATIENCE_SECONDS = 1.0  # for threads to stop after a fault or Ctrl-C


def stream(
    plan: Plan,
    sink: Sink,
    machine: Machine,
    team: Team,
    progress: Progress | None,
    strict: bool = True,
    earlier: Tally | None = None,
) -> Tally:
    """Compute the sink's share of the plan, and add to the `earlier` tally. Without `strict`, NaN is only counted."""
    tally = earlier or Tally.zeros(plan)
    ledger = Ledger()
    crew = _Crew(Shared(machine, sink, tally, strict), Tasks(plan, machine, sink, team, ledger))
    try:
        for _ in range(machine.threads):
            crew.hire(extra=False)
        crew.supervise(plan.bytes_to_read, team, progress)
    finally:
        crew.dismiss()
    ledgers = team.exchange(ledger.open)
    ledger.merge(ledgers[: team.rank], ledgers[team.rank + 1 :])
    ledger.settle()
    return reduce(add, team.exchange(tally))


class _Crew:
    """The threads. While reads leave the cores idle, extra ones keep more reads in flight."""

    def __init__(self, shared: Shared, tasks: Tasks) -> None:
        self._shared, self._tasks = shared, tasks
        self._errors: list[BaseException] = []
        self._running = self._extras = 0
        self._changed = threading.Condition()

    def hire(self, extra: bool) -> None:
        with self._changed:
            if extra and self._extras >= self._shared.machine.extra_threads:
                return
            threading.Thread(target=self._work, args=(extra,), name="emacli-worker", daemon=True).start()
            self._running += 1
            self._extras += extra

    def _work(self, extra: bool) -> None:
        shared = self._shared
        worker = Worker(shared, is_waiting=extra or shared.machine.remote)
        try:
            with reading(shared.machine.threads + shared.machine.extra_threads):
                while not shared.halt and (task := self._tasks.take(worker.appetite)):
                    worker.run(*task)
                    self._tasks.finish(task)
                    if worker.pace.is_waiting:
                        self.hire(extra=True)
        except BaseException as error:
            self._errors.append(error)
            shared.halt.value = 1
        finally:
            worker.close()
            with self._changed:
                self._running -= 1
                self._changed.notify()

    def supervise(self, total: int, team: Team, progress: Progress | None) -> None:
        """Report progress until every rank is done. The regular exchange is also how a dead rank is noticed."""
        while True:
            with self._changed:
                finished = self._changed.wait_for(lambda: not self._running, TICK_SECONDS)
            if self._errors:
                raise self._errors[0]
            states = team.exchange((finished, self._shared.bytes_read))
            if progress:
                progress(min(total, sum(done for _, done in states)), total)
            if all(finished for finished, _ in states):
                return

    def dismiss(self) -> None:
        """A thread whose read has stalled is left behind. It keeps its files open, and writes nothing more."""
        self._shared.halt.value = 1
        wait([in_background(self._close)], PATIENCE_SECONDS)

    def _close(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._running)
        self._tasks.close()
