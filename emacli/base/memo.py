"""Keeps what repeated calls have in common, so that each is prepared only once."""

from collections.abc import Callable
from typing import Any, TypeVar

from emacli.base.notes import Notes

T = TypeVar("T")
KEPT = 16  # an average keeps four results, so a few models or settings can take turns


class Memo:
    """The results that were used last. Threads may share it; at worst, two of them make the same result."""

    def __init__(self) -> None:
        self._kept: list[tuple[object, Any, Notes]] = []

    def get(self, key: object, notes: Notes, make: Callable[[Notes], T]) -> T:
        """What `make` gave for an equal key, or gives now. Either way, `notes` gets what it noted."""
        kept = self._kept
        found = next((entry for entry in kept if entry[0] == key), None)
        if found is None:
            noted = Notes()
            found = (key, make(noted), noted)
        self._kept = [found, *(entry for entry in self._kept if entry is not found)][:KEPT]
        _, result, noted = found
        for text in noted.notes:
            notes.note(text)
        for text in noted.warnings:
            notes.warn(text)
        return result
