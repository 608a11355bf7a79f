"""Words and numbers for messages."""

import re
from collections.abc import Iterable


def printable(text: str) -> str:
    """Spell out control characters, so that a path or a tensor name cannot drive the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def listing(items: Iterable[object], most: int = 5) -> str:
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def byte_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} TB"


def natural_key(name: str) -> list[tuple[str, int]]:
    """A sort key under which `step_9` comes before `step_10`."""
    return [(words, int(digits or -1)) for words, digits in re.findall(r"([^0-9]*)([0-9]{0,30})", name)]


def shared_folders(paths: list[list[str]]) -> int:
    """How many leading folders these split paths have in common."""
    levels = list(zip(*(path[:-1] for path in paths), strict=False))
    return next((depth for depth, names in enumerate(levels) if len(set(names)) > 1), len(levels))
