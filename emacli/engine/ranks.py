"""The processes that share a plan. They exchange small messages, and never a tensor."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, TypeVar

from emacli.base.answers import Change
from emacli.base.errors import EmacliError, RequestError

T = TypeVar("T")


class Team:
    """One process on its own."""

    rank, size, local_rank, local_size = 0, 1, 0, 1

    def exchange(self, value: T) -> list[T]:
        """Every rank's value, once all ranks have called."""
        return [value]

    def from_first(self, make: Callable[[], T]) -> T:
        """What the first rank makes, on every rank."""
        return self.exchange([] if self.rank else [make()])[0][0]

    def agree(self, plan: Callable[[], str]) -> None:
        if self.size > 1 and len(set(self.exchange(plan()))) > 1:
            raise EmacliError("the ranks made different plans. They need the same options, files and emacli version")

    def give_up(self, reason: str, changes: Sequence[Change] = ()) -> None:
        """Tell the other ranks, in the place of the next exchange."""


class Ranks(Team):
    """Several processes. `gather` gives every rank's message, once all have called it."""

    def __init__(self, rank: int, size: int, gather: Callable[[object], list[Any]]) -> None:
        self.rank, self.size, self._gather = rank, size, gather
        self.local_rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # Slurm binds each task to its own cores

    @staticmethod
    def of_group(group: Any) -> "Ranks":
        """The members of a torch process group. None is the default group."""
        from torch import distributed

        def gather(message: object) -> list[Any]:
            replies = [None] * distributed.get_world_size(group)
            distributed.all_gather_object(replies, message, group)
            return replies

        return Ranks(distributed.get_rank(group), distributed.get_world_size(group), gather)

    def give_up(self, reason: str, changes: Sequence[Change] = ()) -> None:
        with suppress(_PeerFailure):  # this rank's own reason says more
            self._replies(list(changes), reason)

    def exchange(self, value: T) -> list[T]:
        replies = self._replies(value, None)
        for rank, (changes, failure) in enumerate(replies):
            if failure is not None:
                raise _PeerFailure(f"rank {rank} failed: {failure}", *changes)
        return [value for value, _ in replies]

    def _replies(self, value: object, failure: str | None) -> list[tuple[Any, str | None]]:
        try:
            return self._gather((value, failure))
        except (RuntimeError, OSError):
            raise _PeerFailure("another rank stopped") from None


class _PeerFailure(EmacliError):
    pass


@contextmanager
def failing_together(team: Team) -> Iterator[Team]:
    """A rank that is refused tells the others at their next exchange. One that dies breaks its connections."""
    try:
        yield team
    except (EmacliError, OSError, RequestError) as error:
        if not isinstance(error, _PeerFailure):
            team.give_up(str(error), error.changes if isinstance(error, EmacliError) else ())
        raise


@contextmanager
def joined(distributed: bool) -> Iterator[Team]:
    """The ranks of the job, if `distributed`."""
    if distributed:
        from emacli.engine.launcher import find_launch
        from emacli.engine.messages import decode, encode
        from emacli.engine.rendezvous import connect

        if (launch := find_launch()).size > 1:
            with closing(connect(launch)) as group:

                def gather(message: object) -> list[Any]:
                    texts = group.gather(json.dumps(encode(message)).encode())
                    replies = [decode(json.loads(text)) for text in texts]
                    replies[launch.rank] = message  # not a copy: a report shares its notes with the run
                    return replies

                with failing_together(Ranks(launch.rank, launch.size, gather)) as team:
                    yield team
            return
    yield Team()
