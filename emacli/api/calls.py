"""What every API call is wrapped in."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from emacli.errors import EmacliError
from emacli.storage.sources import reading


@contextmanager
def call() -> Iterator[None]:
    """Close the files afterwards, and turn the system's errors into refusals."""
    try:
        with reading():
            yield
    except OSError as error:
        reason = error.strerror or str(error)
        raise EmacliError(f"{error.filename}: {reason}" if error.filename else reason) from error


@contextmanager
def allocating() -> Iterator[None]:
    """Describing makes millions of short-lived objects, and collecting among them as usual doubles its time."""
    usual = gc.get_threshold()
    gc.set_threshold(500_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
