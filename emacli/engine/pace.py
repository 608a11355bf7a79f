"""How many cores and how much memory there are to use, and whether a thread's reads leave them idle."""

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
    quotas = _limits("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    return min([allowed, *(math.ceil(quota / period) for quota, period in quotas)])


def host_memory() -> int | None:
    """The machine's bytes, or a container's limit on them. None where the system does not say."""
    if not hasattr(os, "sysconf"):
        return None
    limits = _limits("memory", ["memory.limit_in_bytes"], ["memory.max"])
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(limit for (limit,) in limits)])


def _limits(controller: str, version_1: list[str], version_2: list[str]) -> list[list[int]]:
    """The numbers in these files, for this process's control groups and those above. A container's own is the top."""
    limits = []
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        files, group = version_1 if controllers else version_2, Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # there is no such group here, or its limit is "max"
                text = " ".join((CGROUPS / controllers / folder / name).read_text() for name in files)
                limits.append([int(word) for word in text.split()])
    return [numbers for numbers in limits if numbers and numbers[0] > 0]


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
