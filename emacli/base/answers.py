"""A refusal is a question, and these are its answers: the user's call, changed so that it is no longer in doubt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

MOST_ANSWERS = 4


@dataclass(frozen=True)
class Change:
    """What the code that refuses proposes. It does not know the rest of the call."""

    meaning: str  # for the user, as in "the run named small"
    options: Mapping[str, object] = field(default_factory=dict)  # by keyword; None drops one
    inputs: Sequence[str] | None = None  # paths or patterns, in the place of the user's
    output: str | None = None
