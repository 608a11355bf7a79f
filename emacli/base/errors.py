"""The errors that emacli raises on purpose. Any other exception is a bug."""

from emacli.base.answers import Change


class EmacliError(Exception):
    """A refusal. The message names the file, the cause and the remedy."""

    _with_flags: str | None = None

    def __init__(self, message: str = "", *changes: Change) -> None:
        super().__init__(message)
        self.changes = changes

    @property
    def with_flags(self) -> str:
        """The message as the command line shows it."""
        return self._with_flags or str(self)

    def respell(self, message: str) -> None:
        self._with_flags, self.args = self.with_flags, (message,)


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
