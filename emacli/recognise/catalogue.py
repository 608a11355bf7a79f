"""Trainers as data: one TOML file each, in `trainers/`. docs/trainers.md describes the format."""

import re
import tomllib
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from emacli.base.answers import Change
from emacli.base.errors import UsageError
from emacli.base.spelling import option
from emacli.base.text import listing
from emacli.storage.places import Place

# What a trainer or one of its variants may state. Expressions are one text or a list of alternatives.
EXPRESSIONS = (
    *("raw", "ema", "mirrors", "submodules", "step", "epoch", "decay", "sigma_rels", "profile", "average_step"),
    *("updates", "update_every", "metrics", "history"),
)
SWITCHES = ("only_average", "running_mean", "debiased", "needs_bundle")
FIELDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(EXPRESSIONS, (str, list)),
    **dict.fromkeys(SWITCHES, (bool,)),
    **{"swapped": (bool, str, list), "unit": (str,), "when": (list,), "warmup": (str,), "fixed_decay": (float,)},
}
TOP_FIELDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("name", "extends", "python", "written_last"), (str,)),
    **dict.fromkeys(("signature", "marks", "variant", "leave_out"), (list,)),
}
RULE_FIELDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("files", "beside", "holding", "reason"), (str,)),
    "is_copy": (bool,),
}
_IN_WORDS = {str: "text in quotes", list: "a list", bool: "true or false, without quotes", float: "a decimal number"}


class FileRule(NamedTuple):
    """Files that a trainer leaves among its weights, but that are not to be averaged with them."""

    files: str
    reason: str = "the trainer file says so"
    beside: str = "*"  # only if a neighbour matches this,
    holding: str | None = None  # and it is a folder with such a child
    is_copy: bool = False  # it holds the same weights again, so a bundle must rewrite it

    def matches(self, place: Place) -> bool:
        if not fnmatchcase(place.name, self.files):
            return False
        if self.holding and not (place.is_folder and any(fnmatchcase(name, self.holding) for name in place.children)):
            return False
        return any(fnmatchcase(name, self.beside) for name in place.parent.children)


@dataclass(frozen=True, eq=False)
class Trainer:
    name: str
    fields: dict[str, Any]
    signature: list[list[str]]  # it is this trainer if all the conditions of one list hold
    variants: list[dict[str, Any]]
    marks: list[str]  # files that make a folder one save
    leave_out: list[FileRule]
    extends: str | None
    python: str | None
    written_last: str | None
    path: Path


class Catalogue(NamedTuple):
    trainers: tuple[Trainer, ...]
    is_forced: bool = False

    def rule_for(self, place: Place) -> tuple[Trainer, FileRule] | None:
        return next(((t, rule) for t in self.trainers for rule in t.leave_out if rule.matches(place)), None)

    def mark_in(self, folder: Place) -> str | None:
        return next((name for trainer in self.trainers for name in trainer.marks if name in folder.children), None)


@cache
def built_in() -> dict[str, Trainer]:
    return {path.stem: read_trainer(path) for path in sorted(Path(__file__).with_name("trainers").glob("*.toml"))}


def catalogue(choice: str | None) -> Catalogue:
    """For a value of `--trainer`."""
    known = built_in()
    if choice is None or choice == "none":
        return Catalogue(tuple(known.values()) if choice is None else ())
    named = {**{trainer.name.lower(): trainer for trainer in known.values()}, **known}
    if choice.lower() not in named and not Path(choice).is_file():
        raise UsageError(
            f"{option('trainer', choice)}: expected a TOML file, none, or one of {listing(known, 99)}",
            *(Change(f"the trainer {name}", {"trainer": name}) for name in get_close_matches(choice.lower(), known, 2)),
        )
    trainer = named.get(choice.lower()) or read_trainer(Path(choice))
    if trainer.extends and trainer.extends not in known:
        raise UsageError(f"{choice}: it extends '{trainer.extends}', which is not one of {listing(known, 99)}")
    return Catalogue((trainer, known[trainer.extends]) if trainer.extends else (trainer,), is_forced=True)


def read_trainer(path: Path) -> Trainer:
    try:
        data = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: not a TOML file in UTF-8 ({error})") from None
    fields = _checked(path, data, FIELDS | TOP_FIELDS)
    rules = [_checked(path, rule, RULE_FIELDS) for rule in data.get("leave_out", [])]
    if not all("files" in rule for rule in rules):
        raise UsageError(f"{path}: each [[leave_out]] needs 'files'")
    return Trainer(
        name=data.get("name", path.stem),
        fields={name: value for name, value in fields.items() if name in FIELDS},
        signature=[_expressions(path, "signature", conditions) for conditions in data.get("signature", [])],
        variants=[_checked(path, variant, FIELDS) for variant in data.get("variant", [])],
        marks=_expressions(path, "marks", data.get("marks", [])),
        leave_out=[FileRule(**rule) for rule in rules],
        extends=data.get("extends"),
        python=data.get("python"),
        written_last=data.get("written_last"),
        path=path,
    )


def _checked(path: Path, table: Any, allowed: dict[str, tuple[type, ...]]) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise UsageError(f"{path}: expected a table, but found {table!r}")
    for name, value in table.items():
        if name not in allowed:
            raise UsageError(f"{path}: there is no field '{name}' here. The fields are {listing(allowed, 99)}")
        if not isinstance(value, allowed[name]):
            expected = ", or ".join(_IN_WORDS[kind] for kind in allowed[name])
            raise UsageError(f"{path}: '{name}' must be {expected}, but it is {value!r}")
    if isinstance(swapped := table.get("swapped"), str) and swapped.lower() in ("true", "false", "yes", "no", "1", "0"):
        raise UsageError(f"{path}: 'swapped' must be {_IN_WORDS[bool]}. In quotes, '{swapped}' is a key in the saves")
    if not 0 < table.get("fixed_decay", 0.5) < 1:
        raise UsageError(f"{path}: 'fixed_decay' must lie between 0 and 1, but it is {table['fixed_decay']}")
    if table.get("unit", "steps") not in ("steps", "images"):
        raise UsageError(f"{path}: 'unit' must be steps or images, not '{table['unit']}'")
    listed = (*EXPRESSIONS, "when", "swapped")
    return {k: _expressions(path, k, v) if k in listed and not isinstance(v, bool) else v for k, v in table.items()}


def _expressions(path: Path, name: str, value: Any) -> list[str]:
    texts = value if isinstance(value, list) else [value]
    for text in texts:
        if not isinstance(text, str):
            raise UsageError(f"{path}: '{name}' must hold text, not {text!r}")
        try:
            if text.lstrip("!").startswith("name:"):
                re.compile(text.partition(":")[2])
        except re.error as error:
            raise UsageError(f"{path}: '{text}' is not a regular expression ({error})") from None
    return texts
