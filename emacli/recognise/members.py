"""The record of one save in a series. It keeps a few bytes for each tensor, so that thousands of saves fit."""

import os
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from emacli.base.errors import EmacliError
from emacli.manifest import Clock, WeightSet
from emacli.recognise.counters import Stamp
from emacli.recognise.discover import Found
from emacli.recognise.filenames import Name, read_name
from emacli.recognise.traits import Traits
from emacli.storage.places import Place
from emacli.storage.sources import Source
from emacli.tensors.table import Table

Purpose = Literal["file", "folder", "bundle"]  # a file, or a model in memory, holds one network


class Term(NamedTuple):
    weights: WeightSet  # without its tensors, which are in the table
    table: Table


class Pair(NamedTuple):
    """Two weight sets of one save with the same names and shapes, of which one may be the other's EMA."""

    first: Table
    second: Table
    locations: tuple[str, str]


@dataclass(frozen=True, eq=False)
class Member:
    found: Found
    positions: tuple[int, ...]  # on the command line, with those of its repeats
    stamp: Stamp
    format: str = ""
    files: list[Source] = field(default_factory=list)
    traits: Traits = field(default_factory=Traits)
    metric: float | None = None
    recipe: dict[str, Any] | None = None
    adapter: dict[str, Any] = field(default_factory=dict)
    contents: frozenset[str] = frozenset()  # the names of its parts, or of its top-level entries
    config_folder: Place | None = None
    last_logged: Any = None  # the newest training entry of its trainer's log
    refusal: EmacliError | None = None  # raised if it is selected
    is_unreadable: bool = False
    # What the job reads:
    terms: list[Term] = field(default_factory=list)
    others: dict[str, Table] = field(default_factory=dict)  # the other networks, where the output can hold them
    exact: Table | None = None  # for a bundle: master weights to read in place of some of those, and `extras`
    extras: frozenset[str] = frozenset()  # the tensors that only a copy of its weights has
    buckets: frozenset[str] = frozenset()  # those of them that are flat buffers of master weights
    has_lead: bool = True  # if not, the one term is among the others
    # What only serves as evidence:
    beside: list[Term] = field(default_factory=list)  # its other raw weights and averages
    pair: Pair | None = None  # its raw weights and their EMA, as they are named
    mirrors: tuple[Pair, ...] = ()  # sets whose names do not say which is the EMA
    # What the series shows:
    is_side_file: bool = False  # it is the EMA of a neighbour
    is_final: bool = False  # it has no step, but comes after all that have
    step: int | None = None  # on the series' clock

    @property
    def place(self) -> Place:
        return self.found.place

    @property
    def name(self) -> Name:
        return read_name(self.place.name)

    @property
    def folder(self) -> str:
        return os.path.dirname(self.place.path.rstrip("/"))

    @property
    def written(self) -> float:
        """When it was last modified, in seconds. 0 if that is unknown."""
        return max((file.written_ns for file in self.files), default=0) / 1e9

    @property
    def probe(self) -> Table | None:
        """The weights that show where in the run it lies: the raw ones, if it has those."""
        raw = (term.table for term in (*self.terms, *self.beside) if term.weights.name == "raw")
        return next(raw, self.terms[-1].table if self.terms else self.mirrors[0].first if self.mirrors else None)

    @property
    def dtypes(self) -> frozenset[object]:
        return self.probe.layout.kinds if self.probe else frozenset()

    def __str__(self) -> str:
        return self.place.path

    def step_of(self, term: Term, clock: Clock) -> int | None:
        """An average may lag its save."""
        updated = term.weights.step if clock.counts_steps and clock.origin not in ("given", "rule") else None
        return updated if updated is not None and (self.step is None or updated <= self.step) else self.step

    def holds_less_than(self, other: "Member") -> bool:
        """Whether the job would read other sets from it, or fewer networks."""

        def sets(member: Member) -> object:
            return [(term.weights.is_average, term.table.layout.rows.keys()) for term in member.terms]

        return sets(self) != sets(other) or self.others.keys() < other.others.keys()
