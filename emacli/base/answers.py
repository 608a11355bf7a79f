"""A refusal is a question, and these are its answers: the user's call, changed so that it is no longer in doubt."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

MOST_ANSWERS = 4
CALLBACKS = ("progress", "on_score", "on_update", "on_problem", "stop")  # keywords that have no flag


@dataclass(frozen=True)
class Change:
    """What the code that refuses proposes. It does not know the rest of the call."""

    meaning: str  # for the user, as in "the run named small"
    options: Mapping[str, object] = field(default_factory=dict)  # by keyword; None drops one
    inputs: Sequence[str] | None = None  # paths or patterns, in the place of the user's
    output: str | None = None


@dataclass(frozen=True)
class Answer:
    """A whole call that settles a refusal: `emacli.average(answer.inputs, answer.output, **answer.options)`.

    It is for the function that refused. `inspect` and `load` take no output, so theirs is None.
    """

    meaning: str
    # Left out of the repr, since a URL may hold credentials and a state dict is large.
    inputs: list[Any] = field(repr=False)
    output: Any = field(repr=False)
    options: dict[str, Any] = field(repr=False)
    command: str | None  # the same for a shell, unless the call needs Python objects


def portable(answers: Iterable[Answer]) -> tuple[Answer, ...]:
    """What another process can use: no callbacks, and no answer that holds a model, a state dict or a function."""
    bare = (replace(a, options={k: v for k, v in a.options.items() if k not in CALLBACKS}) for a in answers)
    return tuple(answer for answer in bare if _is_plain([answer.inputs, answer.output, *answer.options.values()]))


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | range | PurePath | None) or type(value).__module__ == "numpy"
