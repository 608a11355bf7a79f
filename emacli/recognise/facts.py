"""Looks things up in a save and beside it, for trainer files, `--step-from` and the general rules.

An expression is a dotted `PATH` in the save, `FILE:PATH` in a file of the save or beside it, or `name:REGEX`.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import translate
from functools import cached_property, lru_cache
from typing import Any

from emacli.base import limits
from emacli.base.errors import EmacliError
from emacli.formats.containers import read_container
from emacli.formats.files import is_container
from emacli.formats.sidecars import parse, parse_mapping, read_small
from emacli.recognise import words
from emacli.recognise.filenames import count, named_metric, read_name
from emacli.recognise.parts import Save
from emacli.recognise.words import WORDS
from emacli.storage.places import Place
from emacli.tensors.records import Deferred, entries, lookup, number

Path = tuple[Any, ...]
Section = dict[Any, Any]
_TEXT_SUFFIXES = (".json", ".yaml", ".yml")


def children(node: Any) -> Section:
    return dict(enumerate(node)) if type(node) in (list, tuple) else entries(node)


def find(node: Any, path: str, trail: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every value at a dotted path. A key may hold dots itself, `*` is a wildcard, and -1 is a list's last item."""
    if not path:
        yield trail, node.load() if isinstance(node, Deferred) else lookup(node)
        return
    inner = children(node)
    for key, position, rest in _first_keys(path) if inner else ():
        if "*" in key:
            keys = _matching(tuple(inner), key)
        else:
            position = len(inner) + position if position and position < 0 else position
            keys = [name for name in (key, position) if name is not None and name in inner]
        for name in keys:
            yield from find(inner[name], rest, (*trail, name))


@lru_cache(maxsize=1024)
def _first_keys(path: str) -> list[tuple[str, int | None, str]]:
    """Each key that a path may begin with, the list position that it spells if any, and the rest of the path."""
    pieces, found = path.split("."), []
    for length in range(1, len(pieces) + 1):
        key, rest = ".".join(pieces[:length]), ".".join(pieces[length:])
        if "*" not in key or length == 1 or not rest:
            found.append((key, int(key) if re.fullmatch(r"-?\d{1,9}", key) else None, rest))
    return found


@lru_cache(maxsize=32)  # the saves of a run have the same keys
def _matching(keys: tuple[Any, ...], pattern: str) -> list[Any]:
    matches = re.compile(translate(pattern)).match
    return [key for key in keys if matches(str(key))]


class Facts:
    def __init__(self, save: Save) -> None:
        self.save, self.place = save, save.checkpoint.place
        self._files: dict[str, Any] = {}

    def matches(self, expression: str) -> Iterator[tuple[Path, Any]]:
        """Each value, with its path in the save if it lies there."""
        expression = expression.removeprefix("key:")  # as --step-from spells it
        where, colon, path = expression.partition(":")
        if colon and where == "name":
            found = re.search(path, self.place.real_name) or re.search(path, self.place.name)
            yield from [((), found[1] if found.groups() else True)] if found else []
        elif colon:
            yield from find(self.file(where), path)
        else:
            for trail, root in self.save.roots:
                yield from find(root, expression, trail)
            yield from find(self.metadata, expression)

    def get(self, *expressions: str) -> Any:
        """The first value that is there."""
        values = (value for expression in expressions for _, value in self.matches(expression))
        return next((value for value in values if value is not None), None)

    def number(self, *expressions: str) -> float | None:
        found = ((expression, value) for expression in expressions for _, value in self.matches(expression))
        # A pattern with no group says only that it matched.
        values = (value for expression, value in found if value is not True or not expression.startswith("name:"))
        numbers = (count(v) if isinstance(v, str) and number(v) is None else number(v) for v in values)
        return next((value for value in numbers if value is not None), None)

    def holds(self, condition: str) -> bool:
        """Whether a value is there and is not empty or false. `FILE:` asks for the file, and `!` for the opposite."""
        if condition.startswith("!"):
            return not self.holds(condition[1:])
        if condition.endswith(":"):
            return self._locate(condition[:-1]) is not None
        return any(v is not None and v is not False and v != {} for _, v in self.matches(condition))

    def file(self, name: str) -> Any:
        """What a file holds. One that cannot be read holds nothing, so it cannot stop a job that does not need it."""
        if name not in self._files:
            self._files[name] = None
            with suppress(EmacliError, OSError):
                self._files[name] = _contents(place) if (place := self._locate(name)) else None
        return self._files[name]

    def _locate(self, name: str) -> Place | None:
        if not self.place.is_folder:
            return self.place.beside(name) if "/" not in name else None
        place: Place | None = self.place
        for part in name.split("/"):
            place = place.children.get(part) if place and place.is_folder else None
        return place

    @cached_property
    def metadata(self) -> Section:
        """A safetensors file's. Its values are text, which may be JSON."""
        metadata: Section = dict(self.save.checkpoint.metadata)
        for key, text in metadata.items():
            with suppress(EmacliError):
                metadata[key] = parse_mapping(text, key) if text.startswith("{") and len(text) < 4096 else text
        return metadata

    def _sidecars(self) -> list[str]:
        if self.save.is_standard_file:
            return ["trainer_state.json"]
        if not self.place.is_folder:
            return [read_name(self.place.name).text + suffix for suffix in _TEXT_SUFFIXES]
        folders = [(f"{n}/", p) for n, p in self.place.children.items() if words.has(n, "sidecar") and p.is_folder]
        names = (prefix + name for prefix, folder in [("", self.place), *folders] for name in folder.children)
        return [n for n in names if n.endswith(_TEXT_SUFFIXES) and words.has(n.rpartition("/")[2], "sidecar")]

    def sections(self, *kinds: str) -> Iterator[tuple[str, Section]]:
        """The dicts that may hold counters or metrics, each with the start of its expression. Sidecars come last."""

        def within(prefix: str, root: Any) -> Iterator[tuple[str, Section]]:
            top = entries(root)
            yield prefix, top
            yield from ((f"{prefix}{key}.", entries(top[key])) for kind in kinds for key in WORDS[kind] if key in top)

        for _, root in self.save.roots:
            yield from within("", root)
        yield "", self.metadata
        yield from ((f"{key}.", value) for key, value in self.metadata.items() if isinstance(value, dict))
        for name in self._sidecars():
            yield from within(f"{name}:", self.file(name))

    def counters(self, kind: str) -> dict[str, float]:
        """The recorded steps or epochs, by expression, the most trusted first."""
        sections = [(prefix, section) for prefix, section in self.sections("section") if section]
        found = {prefix + key: number(held[key]) for key in WORDS[kind] for prefix, held in sections if key in held}
        return {key: value for key, value in found.items() if value is not None and 0 <= value <= limits.STEP}

    def nested_counters(self) -> dict[str, float]:
        """Steps in a dict of any name, as in `progress.iteration`. Settings and other objects' state do not count."""
        unrelated = ("optimizer", "training_state", "bookkeeping", "average", "other_average")
        tops = [entries(root) for _, root in self.save.roots]
        sections = [(name, entries(node)) for top in tops if len(top) < 100 for name, node in top.items()]
        found = {
            f"{name}.{key}": number(section[key])
            for name, section in sections
            if len(section) < 100 and not words.has(name, *unrelated)
            for key in WORDS["step_key"]
            if key in section
        }
        return {key: value for key, value in found.items() if value is not None and 0 <= value <= limits.STEP}

    def metric(self, name: str, known: list[Any]) -> float | None:
        """`known` holds the places where this trainer keeps its metrics."""
        sections = [*known, *(section for _, section in self.sections("section", "metric_section"))]
        values = (number(value) for section in sections for _, value in find(section, name))
        return next((value for value in values if value is not None), named_metric(self.place.name, name))

    def likely_metrics(self, known: list[Any]) -> dict[str, float]:
        """The recorded numbers whose names say that they are metrics."""
        sections = [*map(entries, known), *(section for _, section in self.sections("section", "metric_section"))]
        found = {
            name: number(value)
            for section in reversed(sections)
            for name, value in section.items()
            if isinstance(name, str) and "." not in name
            if name in WORDS["score"] or words.direction(name) is not None
        }
        return {name: value for name, value in found.items() if value is not None}


def _contents(place: Place) -> Any:
    source = place.open()
    if not place.name.endswith(_TEXT_SUFFIXES) and is_container(source.read(0, min(source.size, 9))):
        return read_container(place).tree
    return parse(read_small(place), place.path, as_yaml=not place.name.endswith(".json"))
