"""What every API call is wrapped in."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from emacli.base.errors import EmacliError, RequestError, UsageError
from emacli.pipeline.answers import Call
from emacli.storage.locate import one_look
from emacli.storage.places import Held, Place
from emacli.storage.sources import reading


@contextmanager
def call() -> Iterator[Call]:
    """Close the files afterwards, turn the system's errors into refusals, and give a refusal its answers."""
    current = Call()
    try:
        with reading(), one_look():
            yield current
    except EmacliError as error:
        current.answer(error)
        raise
    except RequestError as error:
        raise EmacliError(str(error)) from None
    except OSError as error:
        reason = error.strerror or str(error)
        raise EmacliError(f"{error.filename}: {reason}" if error.filename else reason) from error


def is_in_memory(value: object) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "named_modules")


def paths(inputs: Any) -> list[str | Place]:
    """Each input, as a path or as the place that stands for a state dict or a loaded run."""
    given = [inputs] if isinstance(inputs, str | os.PathLike | Place) or is_in_memory(inputs) else list(inputs)
    if not given:
        raise UsageError("no inputs were given")
    return [
        item if isinstance(item, Place) else Held(item, position) if is_in_memory(item) else path_text(item)
        for position, item in enumerate(given)
    ]


def path_text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"expected a path, not a {type(value).__name__}")
    return os.fspath(value)
