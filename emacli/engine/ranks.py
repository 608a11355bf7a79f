"""The processes that share a plan. They exchange small messages, and never a tensor."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from emacli.errors import EmacliError, UsageError

T = TypeVar("T")


class Team:
    """One process on its own."""

    rank, size, local_rank, local_size = 0, 1, 0, 1

    def exchange(self, value: T) -> list[T]:
        """Every rank's value, once all ranks have called."""
        return [value]


class Ranks(Team):
    def __init__(self) -> None:
        env = os.environ
        if "RANK" in env and "WORLD_SIZE" in env:
            names = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
        elif "SLURM_PROCID" in env and "SLURM_NTASKS" in env:
            names = ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID")
            env.setdefault("MASTER_ADDR", first_host(env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", "")))
            env.setdefault("MASTER_PORT", str(20000 + int(env.get("SLURM_JOB_ID", 0)) % 10000))
        else:
            raise UsageError("--distributed needs a launcher: start it with torchrun or srun")
        self.rank, self.size, self.local_rank = (int(env.get(name, 0)) for name in names)
        self.local_size = int(env.get("LOCAL_WORLD_SIZE", 1))  # Slurm binds each task to its own cores
        from torch import distributed

        self._distributed = distributed
        try:
            distributed.init_process_group("gloo", rank=self.rank, world_size=self.size, timeout=timedelta(minutes=30))
        except (RuntimeError, ValueError) as error:
            raise EmacliError(f"--distributed: the ranks could not meet: {str(error).splitlines()[0]}") from None

    def exchange(self, value: T) -> list[T]:
        replies: list[tuple[T, str | None]] = self._gather((value, None))
        for rank, (_, failure) in enumerate(replies):
            if failure is not None:
                raise _PeerFailure(f"rank {rank} failed, so nothing was published: {failure}")
        return [value for value, _ in replies]

    def _gather(self, message: object) -> list:  # type: ignore[type-arg]
        replies = [None] * self.size
        try:
            self._distributed.all_gather_object(replies, message)
        except RuntimeError:
            raise _PeerFailure("another rank stopped, so nothing was published") from None
        return replies


class _PeerFailure(EmacliError):
    pass


def first_host(nodes: str) -> str:
    """`gpu07` for Slurm's `gpu[07-09,12],cpu3`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


@contextmanager
def joined(distributed: bool) -> Iterator[Team]:
    """A rank that is refused tells the others at their next exchange. One that dies breaks its connections."""
    if not distributed:
        yield Team()
        return
    ranks = Ranks()
    try:
        yield ranks
    except (EmacliError, OSError) as error:
        if not isinstance(error, _PeerFailure):
            ranks._gather((None, str(error)))
        raise
    finally:
        ranks._distributed.destroy_process_group()
