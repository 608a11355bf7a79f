"""The one resolver. Rules propose claims, the strongest wins, and equals that disagree are a refusal."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Generic, Literal, NamedTuple, TypeVar

from emacli.base.errors import UndecidedError
from emacli.base.notes import Notes
from emacli.base.text import listing
from emacli.manifest import Decision, LeftOut

T = TypeVar("T")


class Strength(IntEnum):
    NAME = 1  # a word or number in a file's or a key's name
    STRUCTURE = 2  # names and shapes that mirror each other; a counter that rises; the values
    SIGNATURE = 3  # keys or files that only one trainer writes
    STATED = 4  # a flag, or a record that emacli wrote


NAME, STRUCTURE, SIGNATURE, STATED = Strength


@dataclass(frozen=True)
class Claim(Generic[T]):
    answer: T
    strength: Strength
    evidence: str
    shown: str | None = None  # the answer in words, if it is not text

    def __str__(self) -> str:
        return str(self.answer) if self.shown is None else self.shown


class Exclusion(NamedTuple):
    """A claim that something does not go in."""

    reason: str
    strength: Strength
    is_weights: bool = True
    tell: Literal["nobody", "note", "warning"] = "note"


@dataclass
class Resolver:
    """Decides, and keeps the reasons for `inspect --explain`."""

    notes: Notes = field(default_factory=Notes)
    decisions: list[Decision] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)

    def decide(self, subject: object, question: str, claims: Iterable[Claim[T]], flag: str) -> T | None:
        proposed = list(claims)
        if not proposed:
            return None
        strength = max(claim.strength for claim in proposed)
        winner, *equals = (claim for claim in proposed if claim.strength == strength)
        if rival := next((claim for claim in equals if claim.answer != winner.answer), None):
            raise self.conflict(subject, question, winner, rival, flag)
        self.record(subject, question, winner, flag)
        return winner.answer

    def record(self, subject: object, question: str, claim: Claim[T], flag: str) -> None:
        decision = Decision(str(subject), question, str(claim), claim.strength.name.lower(), claim.evidence, flag)
        if decision not in self.decisions:
            self.decisions.append(decision)

    @staticmethod
    def conflict(subject: object, question: str, first: Claim[T], second: Claim[T], flag: str) -> UndecidedError:
        return UndecidedError(
            f"{subject}: the {question} may be {first} ({first.evidence}) or {second} ({second.evidence}). "
            f"Settle it with {flag}"
        )

    def adopt(self, earlier: "Resolver") -> None:
        self.decisions += earlier.decisions
        self.left_out += earlier.left_out
        for tell, texts in ((self.notes.note, earlier.notes.notes), (self.notes.warn, earlier.notes.warnings)):
            for text in texts:
                tell(text)

    def leave_out(self, subjects: Iterable[object], exclusion: Exclusion) -> None:
        names = list(map(str, subjects))
        strength = exclusion.strength.name.lower()
        self.left_out += [LeftOut(name, exclusion.reason, strength, exclusion.is_weights) for name in names]
        if names and exclusion.tell != "nobody":
            tell = self.notes.warn if exclusion.tell == "warning" else self.notes.note
            tell(f"left out {listing(names)}: {exclusion.reason}")

    def sift(self, items: list[T], verdicts: Iterable[tuple[T, Exclusion]]) -> list[T]:
        """The items that no rule excludes. Each of the others is recorded under its strongest reason."""
        strongest: dict[int, Exclusion] = {}
        for item, exclusion in verdicts:
            if id(item) not in strongest or exclusion.strength > strongest[id(item)].strength:
                strongest[id(item)] = exclusion
        for exclusion in dict.fromkeys(strongest.values()):
            self.leave_out((item for item in items if strongest.get(id(item)) == exclusion), exclusion)
        return [item for item in items if id(item) not in strongest]
