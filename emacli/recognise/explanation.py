"""What recognition decided and what it left out, with the reasons. `inspect --explain` prints it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from emacli.base.notes import Notes
from emacli.base.text import listing
from emacli.manifest import Decision, LeftOut

T = TypeVar("T")
Basis = Literal["stated", "signature", "structure", "name"]
STATED: Basis = "stated"  # by a flag, or in a record that emacli wrote
SIGNATURE: Basis = "signature"  # keys or files that only one trainer writes
STRUCTURE: Basis = "structure"  # shapes, counters and values
NAME: Basis = "name"  # a word or number in the name of a file or a key


class Exclusion(NamedTuple):
    """Why something does not go in."""

    reason: str
    basis: Basis
    is_weights: bool = True
    tell: Literal["nobody", "note", "warning"] = "note"


@dataclass
class Explanation:
    notes: Notes = field(default_factory=Notes)
    decisions: list[Decision] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)

    def decided(self, subject: object, question: str, answer: object, basis: Basis, evidence: str, flag: str) -> None:
        """`flag` is the one that overrides the decision."""
        decision = Decision(str(subject), question, str(answer), basis, evidence, flag)
        if decision not in self.decisions:
            self.decisions.append(decision)

    def leave_out(self, subjects: Iterable[object], exclusion: Exclusion) -> None:
        names = list(map(str, subjects))
        self.left_out += [LeftOut(name, exclusion.reason, exclusion.basis, exclusion.is_weights) for name in names]
        if names and exclusion.tell != "nobody":
            tell = self.notes.warn if exclusion.tell == "warning" else self.notes.note
            tell(f"left out {listing(names)}: {exclusion.reason}")

    def sift(self, items: list[T], verdicts: Iterable[tuple[T, Exclusion]]) -> list[T]:
        """The items that have no verdict. Each of the others is left out for the first reason given."""
        reasons: dict[int, Exclusion] = {}
        for item, exclusion in verdicts:
            reasons.setdefault(id(item), exclusion)
        for exclusion in dict.fromkeys(reasons.values()):
            self.leave_out((item for item in items if reasons.get(id(item)) == exclusion), exclusion)
        return [item for item in items if id(item) not in reasons]

    def adopt(self, other: "Explanation") -> None:
        self.decisions += other.decisions
        self.left_out += other.left_out
        for text in other.notes.notes:
            self.notes.note(text)
        for text in other.notes.warnings:
            self.notes.warn(text)
