"""Refuses a trainer file with a path that leads nowhere, as a typo would otherwise go unnoticed."""

from difflib import get_close_matches
from typing import Any, NamedTuple

from emacli.base.errors import UsageError
from emacli.base.text import listing
from emacli.recognise.catalogue import EXPRESSIONS, Trainer
from emacli.recognise.facts import Facts, children

_CLOCK = ("step", "epoch")
_OF_A_LOG = ("metrics", "history")
_NUMBERS = (*_CLOCK, "decay", "profile", "average_step", "updates", "update_every")


class Lookup(NamedTuple):
    """One field of a trainer file, in one save."""

    field: str
    stated: str  # as a message quotes it
    problem: str | None = None
    looks_misspelt: bool = False


def look_up(trainer: Trainer, fields: dict[str, Any], facts: Facts) -> tuple[Lookup, ...]:
    lookups = []
    for field in (*EXPRESSIONS, "swapped"):
        stated = fields.get(field)
        if not isinstance(stated, list) or field == "submodules" or stated == ["unknown"]:
            continue
        # A condition with `!` or for a file asks whether something is absent, so that is no mistake.
        paths = [path.replace("{epoch}", "*") for path in stated]
        if not paths or (field == "swapped" and any(path.startswith("!") or path.endswith(":") for path in paths)):
            continue
        lookup = Lookup(field, f"{trainer.path}: {field} = '{listing(stated)}'")
        values = [value for path in paths for _, value in facts.matches(path)]
        if not values:
            lookup = _missing(lookup, paths[0], facts)
        elif field in _NUMBERS and None not in values and facts.number(*paths) is None:
            lookup = lookup._replace(problem=f"is not a number in {facts.place}", looks_misspelt=True)
        lookups.append(lookup)
    return tuple(lookups)


def _missing(lookup: Lookup, path: str, facts: Facts) -> Lookup:
    """Shows the keys at the point where the path leaves the save."""
    problem = "matches nothing in the checkpoints"
    file, colon, inner = path.rpartition(":")
    pieces = inner.split(".")
    for length in reversed(range(len(pieces))) if not path.startswith("name:") else ():
        parent = file + colon + ".".join(pieces[:length])
        if keys := [str(key) for key in children(facts.get(parent))]:
            similar = get_close_matches(pieces[length], keys[:1000], 1, cutoff=0.75)
            there = f"{parent or 'the top level'} of {facts.place}"
            hint = f"Did you mean '{similar[0]}'?" if similar else f"The keys in {there} are {listing(keys, 12)}"
            return lookup._replace(problem=f"{problem}. {hint}", looks_misspelt=bool(similar))
    return lookup._replace(problem=problem)


class PathCheck:
    """Collects the lookups of a series. A path need only be in one save, as an EMA may start late."""

    def __init__(self) -> None:
        self._found: set[str] = set()
        self._missing: dict[str, Lookup] = {}
        self._has_second_set = False

    def add(self, lookups: tuple[Lookup, ...], weight_sets: int) -> "PathCheck":
        self._found.update(lookup.stated for lookup in lookups if not lookup.problem)
        self._missing |= {lookup.stated: lookup for lookup in lookups if lookup.problem and weight_sets}
        self._has_second_set |= weight_sets > 1
        return self

    def check(self, needs_ema: bool = False) -> None:
        """An EMA or a score that is in no save yet is excused, unless it is needed or seems to be elsewhere."""
        for lookup in self._missing.values():
            may_be_there = lookup.looks_misspelt or (self._has_second_set and lookup.field not in _OF_A_LOG)
            is_needed = lookup.field in _CLOCK or (needs_ema and lookup.field not in _OF_A_LOG)
            if lookup.stated not in self._found and (may_be_there or is_needed):
                raise UsageError(f"{lookup.stated} {lookup.problem}")
