"""How the ranks of a job find each other: the first leaves its port in a torch store, where the others look it up.

That is the store of the job's own process group, or torchrun's, or else one that the first rank serves until all have
come. No process group is made or used, so a call leaves the job's own as it was.
"""

import os
import re
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from emacli.base.errors import EmacliError, UsageError
from emacli.engine import links

FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers a batch script and salloc's shell from here on
POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    host: str | None  # of the first rank, as this one reaches it
    port: int = 0  # of the store,
    store: Any = None  # unless the job has one open


def find_launch() -> Launch:
    """From the job's process group, or else from the launcher's variables."""
    env, distributed = os.environ, sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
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
        raise UsageError("--distributed needs a launcher: start it with torchrun or srun")
    if launch.rank >= launch.size:
        raise UsageError(f"--distributed: a job of {launch.size} has no rank {launch.rank}. Check the launcher")
    if launch.size > 1 and not (launch.host and 0 < launch.port < 1 << 16):
        raise UsageError("--distributed: set MASTER_ADDR to the first rank's host, and MASTER_PORT to a free port")
    return launch


def _under_slurm() -> Launch:
    env, size = os.environ, _number("SLURM_NTASKS")
    # A batch script has the job's variables too, as if it were the first task. Only srun sets those of a step.
    is_step = any(name.startswith("SLURM_STEP") for name in env) and _number("SLURM_STEP_ID") < FIRST_SPECIAL_STEP
    if size > 1 and "SLURM_JOB_ID" in env and not is_step:
        raise UsageError(
            f"--distributed: this Slurm job has {size} tasks, but srun did not start this process, so the others "
            "would never come. Put srun before the command, or leave out --distributed"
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
        raise UsageError(f"--distributed: {variable} is '{text}', where a whole number was expected")
    return int(text)


@contextmanager
def meeting(launch: Launch) -> Iterator[Callable[[object], list[Any]]]:
    """Waits for all ranks. The function gives every rank's message, once all have called it."""
    with ExitStack() as stack:
        try:
            end = _follow(launch, stack) if launch.rank else _lead(launch, stack)
        except (RuntimeError, OSError) as error:
            reason = str(error).partition("\n")[0] or "the first rank stopped"
            raise EmacliError(
                f"--distributed: the ranks could not meet: {reason}. All must reach the first rank's host "
                "(MASTER_ADDR), where MASTER_PORT must be free"
            ) from None
        yield end.gather


def _lead(launch: Launch, stack: ExitStack) -> links.Leader:
    leader, store = stack.enter_context(closing(links.Leader())), _store(launch)
    key = _next_key(store, launch)
    store.set(key, f"{leader.port} {leader.secret.hex()} {socket.gethostname()}")
    leader.admit(launch.size)
    return leader


def _follow(launch: Launch, stack: ExitStack) -> links.Follower:
    try:
        invitation = _invitation(launch)
    except RuntimeError:  # that may have been the store of a process group which the first rank was still closing
        invitation = _invitation(launch)
    port, secret, name = invitation.split()
    connection = socket.create_connection((launch.host or name, int(port)), links.PATIENCE_SECONDS)
    follower = stack.enter_context(closing(links.Follower(connection)))
    follower.greet(bytes.fromhex(secret), launch.rank)
    return follower


def _invitation(launch: Launch) -> str:
    """Polls, since Ctrl-C and SIGTERM cannot end torch's own waits."""
    deadline = time.monotonic() + links.PATIENCE_SECONDS

    def wait_until(is_ready: Callable[[], bool]) -> None:
        pause = POLL_SECONDS
        while not is_ready():
            if time.monotonic() > deadline:
                raise TimeoutError("the first rank did not come")
            time.sleep(pause := min(1.1 * pause, 1))

    wait_until(lambda: launch.store is not None or _is_listening(launch))
    store = _store(launch)
    key = _next_key(store, launch)
    wait_until(lambda: store.check([key]))
    return str(store.get(key).decode())


def _is_listening(launch: Launch) -> bool:
    try:
        socket.create_connection((launch.host, launch.port), links.GREETING_SECONDS).close()
    except (ConnectionError, TimeoutError):
        return False
    return True


def _store(launch: Launch) -> Any:
    if launch.store is not None:
        return launch.store
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    serves = launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    patience = timedelta(seconds=links.PATIENCE_SECONDS)
    return TCPStore(str(launch.host), launch.port, None, serves, patience, wait_for_workers=False, multi_tenant=True)


def _next_key(store: Any, launch: Launch) -> str:
    """A store can outlive a call, and even the process, so it counts each rank's calls."""
    prefix = f"emacli/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    return f"{prefix}/call {store.add(f'{prefix}/calls of {launch.rank}', 1)}"
