"""Turns the changes that a refusal proposes into whole calls, by applying them to the user's."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from emacli.base.answers import CALLBACKS, MOST_ANSWERS, Answer, Change
from emacli.base.errors import EmacliError
from emacli.base.spelling import as_keyword, quoted
from emacli.base.text import printable
from emacli.report.sets import command_words
from emacli.settings.options import TIME_OPTIONS, AverageOptions, ExtractOptions, ReadOptions, TuneOptions, WatchOptions
from emacli.storage.places import Held, Place
from emacli.storage.urls import public, without_logins

ACCEPTED = {
    "average": {*AverageOptions.__annotations__},
    "extract-ema": {*ExtractOptions.__annotations__},
    "inspect": {"source", "frozen", "trainer", "step_from", "no_check", "report"},
    "load": {*ReadOptions.__annotations__, "device"},
    "tune": {*TuneOptions.__annotations__},
    "watch": {*WatchOptions.__annotations__},
}
PER_INPUT = ("steps", "coefficients")  # one value for each input, so they are wrong for any other inputs


@dataclass
class Call:
    """What the user asked for. It is empty until the arguments have been checked."""

    command: str = ""
    sources: Sequence[str | Place] = ()
    output: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)

    def remember(
        self, command: str, sources: Sequence[str | Place], output: Any, given: Mapping[str, Any], /, **others: Any
    ) -> None:
        """`others` are the function's further keywords, such as `progress`."""
        self.command, self.sources, self.output = command, sources, output
        self.options = {name: value for name, value in {**given, **others}.items() if _is_set(value)}

    def answer(self, error: EmacliError) -> None:
        """Give the error its answers, and a note on each for the traceback."""
        offered: list[Change] = []
        for change in error.changes if self.command else ():
            if len(offered) < MOST_ANSWERS and change not in offered and self._allows(change):
                offered.append(change)
        error.answers = tuple(map(self._applied, offered))
        if error.changes:  # a loaded run may raise the same error in a later call, so earlier notes go
            error.__notes__ = [f"answers[{n}]: {_summary(change)}" for n, change in enumerate(offered)]

    def _options(self, change: Change) -> dict[str, Any]:
        return {name: value for name, value in {**self.options, **change.options}.items() if _is_set(value)}

    def _allows(self, change: Change) -> bool:
        """Whether this command takes the change, beside the options that the user gave."""
        from emacli.settings.sweeps import variants  # it loads NumPy, which `inspect` does without

        options, accepted = self._options(change), ACCEPTED[self.command]
        if any(_is_set(value) and name not in accepted for name, value in change.options.items()):
            return False
        if change.output is not None and not isinstance(self.output, str | os.PathLike):
            return False
        if change.inputs is not None:
            if not change.inputs or any(name in options and name not in change.options for name in PER_INPUT):
                return False
            if self.command == "watch" and (len(change.inputs) > 1 or _is_pattern(change.inputs[0])):
                return False
        elif change.output is None and not _differ(options, self.options):
            return False
        searched = {name: 0.1 for name in TIME_OPTIONS if self.command == "tune" and _is_auto(options.get(name))}
        try:
            variants({name: value for name, value in options.items() if name in accepted} | searched)
        except EmacliError:
            return False
        return True

    def _applied(self, change: Change) -> Answer:
        sources = self.sources if change.inputs is None else change.inputs
        output, options = change.output or self.output, self._options(change)
        inputs = [source.value if type(source) is Held else source for source in sources]
        return Answer(change.meaning, inputs, output, options, self._command(sources, output, options))

    def _command(self, sources: Sequence[str | Place], output: Any, options: Mapping[str, Any]) -> str | None:
        paths = [path for source in sources for path in getattr(source, "given", [source])]  # of a loaded run
        needs_python = (
            self.command == "load"
            or any(isinstance(path, Held) for path in paths)
            or not isinstance(output, str | os.PathLike | None)
            or "model" in options
            or not isinstance(options.get("evaluate", ""), str)
        )
        if needs_python:
            return None
        flags = {name: value for name, value in options.items() if name not in CALLBACKS}
        return " ".join(quoted(without_logins(word)) for word in command_words(self.command, paths, flags, output))


def _is_set(value: object) -> bool:
    return value is not None and value is not False


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value.lower() == "auto"


def _is_pattern(path: str) -> bool:
    return any(mark in path for mark in "*?[") and not os.path.exists(path)


def _differ(new: Mapping[str, Any], old: Mapping[str, Any]) -> bool:
    """By their text, since `==` on an array is no truth value."""
    return new.keys() != old.keys() or any(new[k] is not old[k] and str(new[k]) != str(old[k]) for k in new)


def _summary(change: Change) -> str:
    parts: Iterable[tuple[str, object]] = (
        *([("inputs", list(map(public, change.inputs)))] if change.inputs else ()),
        *([("output", public(change.output))] if change.output else ()),
        *change.options.items(),
    )
    keywords = ", ".join(as_keyword(name, value) for name, value in parts if _is_set(value))
    return printable(without_logins(f"{change.meaning} ({keywords})" if keywords else change.meaning))
