"""The errors that emacli raises on purpose. Any other exception is a bug."""

from typing import Any

from emacli.base.answers import Answer, Change, portable


class EmacliError(Exception):
    """A refusal. The message names the file, the cause and the remedy. `answers` are whole calls that settle it."""

    changes: tuple[Change, ...] = ()
    answers: tuple[Answer, ...] = ()  # made from the changes as the error leaves the API

    def __init__(self, message: str = "", *changes: Change) -> None:
        super().__init__(message)
        self.changes = changes

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, vars(self) | {"answers": portable(self.answers)}


class UsageError(EmacliError):
    """The options are invalid or contradict each other, whatever the files hold."""


class DamagedError(EmacliError):
    """A checkpoint is cut short or lacks a part, as it does while a trainer is still writing it."""


class UnfinishedError(DamagedError):
    """A checkpoint folder lacks the file that its trainer writes last."""


class ChangedError(EmacliError):
    """An input was replaced or deleted while it was being read."""


class BadValuesError(EmacliError):
    """A tensor fails its CRC, or holds values that cannot be averaged."""


class WritingError(EmacliError):
    """The output's disk is full or failing."""


class DeviceError(EmacliError):
    """The GPU is full, or cannot run the kernel."""


class UndecidedError(EmacliError):
    """The evidence points two ways."""


class NoCheckpointsError(EmacliError):
    """A run folder has no checkpoint yet."""


class NoWeightsError(EmacliError):
    """A file is readable but does not hold the weights asked for."""


class RequestError(Exception):
    """A server gave no usable answer. The API passes it on as an `EmacliError`.

    It is not one itself, nor an `OSError`, so that no rule takes an outage for a file that is absent or unreadable.
    """
