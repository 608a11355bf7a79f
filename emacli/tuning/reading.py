"""Finds the score in what an evaluation printed, and never picks one of several numbers by chance."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from emacli.base.spelling import option

_VALUE = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|(?:nan|inf(?:inity)?)\b)"
_NUMBER = re.compile(r"(?<![\w.])" + _VALUE, re.I | re.ASCII)
_COLOUR = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_TENSOR_REMARKS = re.compile(r", (?:device='[^']*'|grad_fn=<[^>]*>)")
_DURATION = re.compile(r"\d ?(?:m?s|secs?|seconds?|min|minutes?|h|hours?)\b")
_WRAPPERS = r"(?:[\[(\"']|(?:tensor|array|np\.float\d+)\()*"


class Reading(NamedTuple):
    score: float
    line: str | None = None  # that it was read from


class UnclearScore(Exception):
    pass


def read_score(printed: str, logged: str, key: str | None) -> Reading:
    """From standard output. A `key` is looked for in standard error too, where logging writes."""
    if key is None:
        return _only_number((_lines(printed) or [""])[-1])
    for text in (printed, logged):
        for line in _candidates(text):
            if (score := _keyed(line, key)) is not None:
                return Reading(score, _shown(line))
    last = (_lines(printed) or _lines(logged) or [""])[-1]
    raise UnclearScore(f"it printed nothing that {option('score', key)} finds. Its last line is: {_shown(last)}")


def field(values: Any, key: str) -> Any:
    """`a.b` is a key of its own, or a path."""
    if isinstance(values, Mapping) and key not in values:
        first, _, rest = key.partition(".")
        return field(values.get(first), rest) if rest else None
    return values[key] if isinstance(values, Mapping) else None


def _lines(text: str) -> list[str]:
    return [line.strip() for line in _COLOUR.sub("", text).splitlines() if line.strip()]


def _shown(line: str) -> str:
    line = " ".join(line.split())
    return line if len(line) <= 200 else line[:200] + "..."


def _only_number(line: str) -> Reading:
    numbers = _NUMBER.findall(_TENSOR_REMARKS.sub("", line))
    if len(numbers) == 1 and not _DURATION.search(line):
        return Reading(float(numbers[0]), _shown(line))
    found = "no number" if not numbers else "a duration" if len(numbers) == 1 else f"{len(numbers)} numbers"
    raise UnclearScore(
        f"the last line that it printed has {found}: {_shown(line) or '(nothing)'}. "
        f"Name the score with {option('score', 'KEY')}: a JSON field, a label or a regular expression"
    )


def _candidates(text: str) -> Iterator[str]:
    """From the end. Indented JSON counts as one line."""
    for line in reversed(re.findall(r"^\{$.*?^\}|[^\r\n]+", _COLOUR.sub("", text).replace("\r\n", "\n"), re.M | re.S)):
        yield line.strip()


def _keyed(line: str, key: str) -> float | None:
    with suppress(ValueError, TypeError, RecursionError):
        return float(field(json.loads(line[line.index("{") :]), key))
    label = rf"(?<![\w/@.-]){re.escape(key)}(?![\w/@-])[\"']?[\s:=|]*{_WRAPPERS}({_VALUE})(?![,\d]\d)"
    found = re.findall(label, line, re.I)
    with suppress(re.error):
        if not found and re.compile(key).groups == 1:
            found = re.findall(key, line)
    if len(set(found)) > 1:
        raise UnclearScore(
            f"{option('score', key)} finds {len(found)} numbers in: {_shown(line)}. Give a path or a pattern"
        )
    try:
        return float(found[0]) if found else None
    except ValueError:
        raise UnclearScore(f"{option('score', key)} finds '{found[0]}', which is not a number") from None
