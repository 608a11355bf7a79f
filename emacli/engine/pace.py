"""How many cores there are to use, and whether a thread's reads leave them idle."""

import math
import os
from contextlib import suppress
from pathlib import Path
from time import perf_counter, process_time, thread_time

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
TIMED_EVERY = 8  # slabs; the CPU clocks are system calls that hold the GIL


def cores() -> int:
    """Those that the CPU affinity allows, and that a container's quota pays for."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *map(math.ceil, _quotas())])


def _quotas() -> list[float]:
    """In cores, for this process's control groups and those above them. A container sees its own as the top."""
    quotas = []
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # there is no such group here, or its quota is "max"
                text = " ".join((CGROUPS / controllers / folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
                quotas += [quota / period] if quota > 0 else []
    return quotas


class Pace:
    """Times a thread's reads. A slow disk or network shows as a thread that sleeps while cores are free."""

    def __init__(self, cores: int, is_waiting: bool) -> None:
        self._cores, self.slabs = cores, 0
        self._started: tuple[float, float, float] | None = None
        self.is_waiting = is_waiting

    def __enter__(self) -> None:
        is_due = self.is_waiting or self.slabs % TIMED_EVERY == 0
        self._started = (perf_counter(), thread_time(), process_time()) if is_due else None
        self.slabs += 1

    def __exit__(self, *_: object) -> None:
        if self._started:
            began, own, everyone = self._started
            wall = perf_counter() - began
            self.is_waiting = thread_time() - own < wall / 2 and process_time() - everyone < 0.8 * self._cores * wall
