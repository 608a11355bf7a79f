"""Takes out of a result's text what a shared page must not show: where files lie, and the evaluation's command."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Callable

from emacli.report.schema import Result, Tuning

_START = r"(?<![\w.:/\\…~*-])"
_ANY_FOLDER = re.compile(_START + r"(?:/|[A-Za-z]:\\)(?:[^\s/\\]+[/\\])+")


def censor(result: Result) -> Callable[[str], str]:
    """Paths under the working folder become relative. Of others, only the end is kept."""
    words = shlex.split(result.command_line)
    hidden = {result.command_line: shlex.join(_without_evaluation(words))}
    if isinstance(result, Tuning):
        hidden |= {own.error: "it failed" for own in (result.baseline, *result.stored, *result.candidates) if own.error}
    folders = dict.fromkeys(_folders(words), "…" + os.sep) | {os.getcwd() + os.sep: ""}
    known = sorted(folders.keys() - {os.sep, 2 * os.sep}, key=lambda folder: (bool(folders[folder]), -len(folder)))
    pattern = re.compile(_START + "(?:" + "|".join([*map(re.escape, known), "(?!)"]) + ")")

    def clean(text: str) -> str:
        for secret, shown in hidden.items():
            text = text.replace(secret, shown)
        if os.sep not in text:
            return text
        return _ANY_FOLDER.sub(lambda _: "…" + os.sep, pattern.sub(lambda found: folders[found[0]], text))

    return clean


def _without_evaluation(words: list[str]) -> list[str]:
    return ["…" if before == "--eval" else word for before, word in zip(["", *words], words, strict=False)]


def _folders(words: list[str]) -> set[str]:
    """What precedes the name of each path that was given. Paths of one name keep a folder, to tell them apart."""
    paths = [os.path.normpath(word) for word in map(os.path.expanduser, words) if os.path.isabs(word)]
    names = Counter(map(os.path.basename, paths))
    kept = [os.path.dirname(path) if names[os.path.basename(path)] > 1 else path for path in paths]
    return {os.path.join(form(os.path.dirname(path)), "") for path in kept for form in (str, os.path.realpath)}
