"""Which rank this process is, and where the first one can be reached, as its launcher tells."""

import os
import re
from dataclasses import dataclass
from typing import Any

from torch import distributed

from emacli.base.answers import Change
from emacli.base.errors import UsageError
from emacli.base.spelling import option

FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers a batch script and salloc's shell from here on

ALONE = Change("in this process alone", {"distributed": None})


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    host: str | None  # of the first rank, as this one reaches it
    port: int = 0  # of the store,
    store: Any = None  # unless the job has one open


def find_launch() -> Launch:
    """From the job's process group, or else from the launcher's variables."""
    env = os.environ
    if distributed.is_available() and distributed.is_initialized():
        store = inner = distributed.distributed_c10d._get_default_store()
        while hasattr(inner, "underlying_store"):
            inner = inner.underlying_store
        host = getattr(inner, "host", None) or env.get("MASTER_ADDR")
        return Launch(distributed.get_rank(), distributed.get_world_size(), host, store=store)
    if "RANK" in env and "WORLD_SIZE" in env:
        launch = Launch(_number("RANK"), _number("WORLD_SIZE"), env.get("MASTER_ADDR"), _number("MASTER_PORT"))
    elif "SLURM_PROCID" in env and "SLURM_NTASKS" in env:
        launch = _under_slurm()
    else:
        raise UsageError(f"{option('distributed', True)} needs a launcher: start it with torchrun or srun", ALONE)
    if launch.rank >= launch.size:
        raise UsageError(
            f"{option('distributed', True)}: a job of {launch.size} has no rank {launch.rank}. Check the launcher"
        )
    if launch.size > 1 and not (launch.host and 0 < launch.port < 1 << 16):
        raise UsageError(
            f"{option('distributed', True)}: set MASTER_ADDR to the first rank's host, and MASTER_PORT to a free port"
        )
    return launch


def _under_slurm() -> Launch:
    env, size = os.environ, _number("SLURM_NTASKS")
    # A batch script has the job's variables too, as if it were the first task. Only srun sets those of a step.
    is_step = any(name.startswith("SLURM_STEP") for name in env) and _number("SLURM_STEP_ID") < FIRST_SPECIAL_STEP
    if size > 1 and "SLURM_JOB_ID" in env and not is_step:
        raise UsageError(
            f"{option('distributed', True)}: this Slurm job has {size} tasks, but srun did not start this process, so "
            f"the others would never come. Put srun before the command, or leave out {option('distributed', True)}",
            ALONE,
        )
    host = env.get("MASTER_ADDR") or first_host(env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", ""))
    port = _number("MASTER_PORT") or 20000 + _number("SLURM_JOB_ID") % 10000
    return Launch(_number("SLURM_PROCID"), size, host, port)


def first_host(nodes: str) -> str:
    """`gpu07` for Slurm's `gpu[07-09,12],cpu3`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _number(variable: str) -> int:
    text = os.environ.get(variable, "").strip() or "0"
    if not text.isdecimal():
        raise UsageError(f"{option('distributed', True)}: {variable} is '{text}', where a whole number was expected")
    return int(text)
