"""The processes that share a plan. They exchange small messages, and never a tensor."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from emacli.base.errors import EmacliError, UsageError

T = TypeVar("T")


class Team:
    """One process on its own."""

    rank, size, local_rank, local_size = 0, 1, 0, 1

    def exchange(self, value: T) -> list[T]:
        """Every rank's value, once all ranks have called."""
        return [value]

    def agree(self, plan: Callable[[], str]) -> None:
        if self.size > 1 and len(set(self.exchange(plan()))) > 1:
            raise EmacliError("the ranks made different plans. They need the same options, files and emacli version")

    def give_up(self, reason: str) -> None:
        """Tell the other ranks, in the place of the next exchange."""


class Ranks(Team):
    """The members of a torch process group."""

    def __init__(self, group: Any = None) -> None:
        from torch import distributed

        self._distributed, self._group = distributed, group
        self.rank, self.size = distributed.get_rank(group), distributed.get_world_size(group)
        self.local_rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # Slurm binds each task to its own cores

    def give_up(self, reason: str) -> None:
        self._gather((None, reason))

    def exchange(self, value: T) -> list[T]:
        replies: list[tuple[T, str | None]] = self._gather((value, None))
        for rank, (_, failure) in enumerate(replies):
            if failure is not None:
                raise _PeerFailure(f"rank {rank} failed: {failure}")
        return [value for value, _ in replies]

    def _gather(self, message: object) -> list:  # type: ignore[type-arg]
        replies = [None] * self.size
        try:
            self._distributed.all_gather_object(replies, message, self._group)
        except RuntimeError:
            raise _PeerFailure("another rank stopped") from None
        return replies


class _PeerFailure(EmacliError):
    pass


def first_host(nodes: str) -> str:
    """`gpu07` for Slurm's `gpu[07-09,12],cpu3`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


@contextmanager
def failing_together(team: Team) -> Iterator[Team]:
    """A rank that is refused tells the others at their next exchange. One that dies breaks its connections."""
    try:
        yield team
    except (EmacliError, OSError) as error:
        if not isinstance(error, _PeerFailure):
            team.give_up(str(error))
        raise


@contextmanager
def joined(distributed: bool) -> Iterator[Team]:
    """The ranks that a launcher started, if `distributed`."""
    if not distributed:
        yield Team()
        return
    env, meeting = os.environ, "env://"
    if "RANK" in env and "WORLD_SIZE" in env:
        rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
    elif "SLURM_PROCID" in env and "SLURM_NTASKS" in env:
        rank, size = int(env["SLURM_PROCID"]), int(env["SLURM_NTASKS"])
        host = env.get("MASTER_ADDR") or first_host(env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", ""))
        port = env.get("MASTER_PORT") or 20000 + int(env.get("SLURM_JOB_ID", 0)) % 10000
        meeting = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
    else:
        raise UsageError("--distributed needs a launcher: start it with torchrun or srun")
    from torch.distributed import destroy_process_group, init_process_group

    try:
        init_process_group("gloo", meeting, rank=rank, world_size=size, timeout=timedelta(minutes=30))
    except (RuntimeError, ValueError) as error:
        raise EmacliError(f"--distributed: the ranks could not meet: {str(error).splitlines()[0]}") from None
    try:
        with failing_together(Ranks()) as team:
            yield team
    finally:
        destroy_process_group()
