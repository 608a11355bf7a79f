"""Messages are written with flags. A caller from Python reads them with keyword arguments."""

import re
from typing import get_args

from emacli.settings.options import AverageOptions, ExtractOptions, TuneOptions, WatchOptions, choices

_DECLARED = {
    name: annotation
    for options in (AverageOptions, ExtractOptions, TuneOptions, WatchOptions)
    for name, annotation in options.__annotations__.items()
}
_PARAMETERS = {"": "output", "eval": "evaluate", "interval": "interval"}
_WORD = r"""'[^']*'|(?!--?[a-z])\S+?(?=[.,;:)]?(?:\s|$))"""
_FLAG = re.compile(rf"(?<![^\s(])(?:-o|--([a-z]+(?:-[a-z]+)*))(?![\w/=-]|\.\w)(?: ({_WORD}))?")
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e-?\d+)?")
_VALUE = re.compile(r".*[\d./:*].*|ema|raw|cpu|cuda|auto|none")  # and not the sentence's next word


def with_keywords(message: str) -> str:
    """`Add --force or --source ema` becomes `Add force=True or source='ema'`."""

    def spell(found: re.Match[str]) -> str:
        name, word = (found[1] or "").replace("-", "_"), found[2] or ""
        rest = f" {word}" if word else ""
        if name in _PARAMETERS:
            return _PARAMETERS[name] + rest
        if name not in _DECLARED:
            return found[0]
        if get_args(_DECLARED[name])[0] is bool:
            return f"{name}=True{rest}"
        if _NUMBER.fullmatch(word) or word.startswith("'") or word.isupper():
            return f"{name}={word}"
        is_quoted_back = message[found.end() :].startswith(": ") and found.start() == 0
        if word in choices(_DECLARED[name]) or _VALUE.fullmatch(word) or (word and is_quoted_back):
            return f"{name}={word!r}"
        return f"{name}=...{rest}"

    return _FLAG.sub(spell, message)
