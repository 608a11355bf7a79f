"""The one resolver. Rules propose claims, the strongest wins, and equals that disagree are a refusal."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from emacli.base.errors import UndecidedError
from emacli.recognise.explanation import NAME, SIGNATURE, STATED, STRUCTURE, Basis, Explanation

T = TypeVar("T")
ORDER = [NAME, STRUCTURE, SIGNATURE, STATED]


@dataclass(frozen=True)
class Claim(Generic[T]):
    answer: T
    strength: Basis
    evidence: str
    shown: str | None = None  # the answer in words, if it is not text

    def __str__(self) -> str:
        return str(self.answer) if self.shown is None else self.shown


def decide(explanation: Explanation, subject: object, question: str, claims: Iterable[Claim[T]], flag: str) -> T | None:
    proposed = list(claims)
    if not proposed:
        return None
    strength = max((claim.strength for claim in proposed), key=ORDER.index)
    winner, *equals = (claim for claim in proposed if claim.strength == strength)
    if rival := next((claim for claim in equals if claim.answer != winner.answer), None):
        raise conflict(subject, question, winner, rival, flag)
    record(explanation, subject, question, winner, flag)
    return winner.answer


def record(explanation: Explanation, subject: object, question: str, claim: Claim[T], flag: str) -> None:
    explanation.decided(subject, question, claim, claim.strength, claim.evidence, flag)


def conflict(subject: object, question: str, first: Claim[T], second: Claim[T], flag: str) -> UndecidedError:
    return UndecidedError(
        f"{subject}: the {question} may be {first} ({first.evidence}) or {second} ({second.evidence}). "
        f"Settle it with {flag}"
    )
