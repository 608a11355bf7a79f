"""Runs a plan's tasks on threads, and on ranks."""

import threading
from collections.abc import Iterator
from functools import reduce
from operator import add
from pathlib import Path

import numpy as np

from emacli.engine.devices import Machine
from emacli.engine.kernel import Stat
from emacli.engine.ranks import Team
from emacli.engine.tasks import Work
from emacli.engine.transpose import Spills
from emacli.engine.worker import Shared, Tally, Worker
from emacli.options import Progress
from emacli.plan.plan import Plan
from emacli.storage.checksums import Ledger
from emacli.storage.sinks import Sinks
from emacli.storage.sources import reading

TICK_SECONDS = 0.1


def stream(
    plan: Plan,
    paths: list[list[Path]],
    scratch: list[Path],
    machine: Machine,
    team: Team,
    progress: Progress | None,
    strict: bool = True,
) -> Tally:
    """Fill in and flush the tensors of the files at `paths`, which exist.

    `scratch` is a free path beside each output. Without `strict`, NaN is only counted.
    """
    ledger, outputs = Ledger(), machine.sizes.outputs
    inputs = max((len(job.tables) for job in plan.jobs if job.averaged), default=1)
    tally = Tally(
        np.zeros((outputs, len(plan.entries), len(Stat))),
        np.zeros(inputs - 1),
        np.zeros((outputs, len(plan.entries)), np.int64),
    )
    shared = Shared(plan.layouts, paths, Sinks(), Spills(plan, scratch, shared_disk=team.size > 1), tally, strict)
    tasks = _share(plan, machine, team, ledger)
    errors: list[BaseException] = []
    taking = threading.Lock()

    def work() -> None:
        try:
            worker = None
            with reading(machine.threads):
                while not shared.stop.is_set():
                    with taking:
                        task = next(tasks, None)
                    if task is None:
                        return
                    worker = worker or Worker(machine.kernel(), machine.sizes, shared)
                    worker.run(*task)
        except BaseException as error:
            errors.append(error)
            shared.stop.set()

    threads = [threading.Thread(target=work, name=f"emacli-{index}") for index in range(machine.threads)]
    try:
        for thread in threads:
            thread.start()
        _supervise(threads, errors, shared, plan.bytes_to_read, team, progress)
        ledgers = team.exchange(ledger.open)
        ledger.merge(ledgers[: team.rank], ledgers[team.rank + 1 :])
        ledger.settle()
        if team.rank:  # the first rank flushes once it has written the headers too
            shared.sinks.flush(path for files in paths for path in files)
    finally:
        shared.stop.set()
        for thread in threads:
            if thread.ident:
                thread.join()
        shared.sinks.close()
    tally = reduce(add, team.exchange(tally))
    for output, indices, joining in shared.spills.plans(team):
        joined = stream(joining, [paths[output]], [], machine, team, None)
        tally.crcs[output, indices] = joined.crcs[0]
    return tally


def _share(plan: Plan, machine: Machine, team: Team, ledger: Ledger) -> Iterator[tuple[Work, int, int]]:
    """This rank's tasks: an equal stretch of each job, so that the ranks read equal bytes."""
    for job in plan.jobs:
        work = Work(job, plan.entries, machine.dtypes, machine.sizes, ledger)
        low, high = (work.boundary(job.values * rank // team.size) for rank in (team.rank, team.rank + 1))
        for start, stop in work.tasks(low, high):
            yield work, start, stop


def _supervise(
    threads: list[threading.Thread],
    errors: list[BaseException],
    shared: Shared,
    total: int,
    team: Team,
    progress: Progress | None,
) -> None:
    """Report progress until every rank is done. The regular exchange is also how a dead rank is noticed."""
    while True:
        running = next((thread for thread in threads if thread.is_alive()), None)
        if running:
            running.join(TICK_SECONDS)
        finished = not any(thread.is_alive() for thread in threads)
        if errors:
            raise errors[0]
        states = team.exchange((finished, shared.bytes_read))
        if progress:
            progress(sum(done for _, done in states), total)
        if all(finished for finished, _ in states):
            return
