"""Describes each save of a series, and keeps only what the series needs of it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from emacli.base.errors import EmacliError
from emacli.manifest import Clock, WeightSet
from emacli.recognise.clock import Stamp
from emacli.recognise.discover import Found
from emacli.recognise.filenames import Name, read_name
from emacli.recognise.traits import Traits
from emacli.storage.places import Place
from emacli.storage.sources import Source
from emacli.tensors.table import Table

if TYPE_CHECKING:
    pass

Purpose = Literal["file", "folder", "bundle"]  # a file, or a model in memory, holds one network


class Term(NamedTuple):
    weights: WeightSet  # without its tensors, which are in the table
    table: Table


class Pair(NamedTuple):
    raw: Table
    ema: Table
    locations: tuple[str, str]


@dataclass(eq=False)
class Member:
    found: Found
    positions: list[int]  # on the command line, with those of its repeats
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
    terms: list[Term] = field(default_factory=list)
    others: dict[str, Table] = field(default_factory=dict)  # the other networks, where the output can hold them
    exact: Table | None = None  # for a bundle: master weights to read in place of some of those, and `extras`
    extras: frozenset[str] = frozenset()  # the tensors that only a copy of its weights has
    buckets: frozenset[str] = frozenset()  # those of them that are flat buffers of master weights
    has_lead: bool = True  # if not, the one term is among the others
    beside: list[Term] = field(default_factory=list)  # raw weights and averages that only serve as evidence
    pair: Pair | None = None
    is_side_file: bool = False  # named as the EMA of its neighbours
    refusal: EmacliError | None = None  # raised if it is selected
    is_unreadable: bool = False
    step: int | None = None  # on the series' clock

    @property
    def place(self) -> Place:
        return self.found.place

    @property
    def name(self) -> Name:
        return read_name(self.place.name)

    def __str__(self) -> str:
        return self.place.path

    def step_of(self, term: Term, clock: Clock) -> int | None:
        """An average may lag its save."""
        own = term.weights.step if clock.counts_steps and clock.origin not in ("given", "rule") else None
        return own if own is not None and (self.step is None or own <= self.step) else self.step

    def holds_less_than(self, other: "Member") -> bool:
        """Whether the job would read other sets from it, or fewer networks."""

        def sets(member: Member) -> object:
            return [(term.weights.is_average, term.table.layout.rows.keys()) for term in member.terms]

        return sets(self) != sets(other) or self.others.keys() < other.others.keys()
