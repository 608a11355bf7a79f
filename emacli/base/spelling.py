"""Options in messages. The command line shows them as flags, and the Python API as keyword arguments.

A message is final once it is made, so nothing ever searches it for options. The spelling belongs to the process, as the
command line does, and so holds in every thread. Call `option` when the message is needed, never at import.
"""

import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Spelling = Callable[[str, object], str]


def option(name: str, value: object = ...) -> str:
    """For the message of an error: `option("source", "ema")`, a switch as `option("force", True)`, or a bare name."""
    return _spelling(name, os.fspath(value) if isinstance(value, os.PathLike) else value)


def flag(name: str) -> str:
    return {"output": "-o", "evaluate": "--eval"}.get(name) or "--" + name.replace("_", "-")


def as_flag(name: str, value: object) -> str:
    if value is ... or value is True:
        return flag(name)
    items = value if isinstance(value, list | tuple) else [value]
    return f"{flag(name)} {quoted(','.join(map(_typed, items)))}"


def as_keyword(name: str, value: object) -> str:
    if value is ...:
        return name
    return f"{name}={value!r}" if isinstance(value, str) else f"{name}={_typed(value)}"


def _typed(value: object) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def quoted(word: str) -> str:
    """One word for the shell, on one line, and with nothing in it that could drive the terminal."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = (
        c if c.isprintable() and c not in "\\'!" else "".join(f"\\{byte:03o}" for byte in _encoded(c)) for c in word
    )
    return f"$'{''.join(escaped)}'"


def _encoded(character: str) -> bytes:
    try:
        return os.fsencode(character)
    except UnicodeEncodeError:  # it cannot be in a path, but may be in a tensor's name
        return character.encode("utf-8", "surrogatepass")


_spelling: Spelling = as_keyword


@contextmanager
def spelled(spelling: Spelling) -> Iterator[None]:
    """For the command line's entry point. The API never changes the spelling."""
    global _spelling
    before, _spelling = _spelling, spelling
    try:
        yield
    finally:
        _spelling = before
