"""Least squares in time and memory linear in the unknowns, for problems that split into stages.

The rows of a stage involve its own unknowns, and those of all later stages only through a few sums, the state. So one
small QR per stage eliminates its unknowns, and leaves a triangle that says what the past asks of the state. The normal
equations are avoided, since dense snapshots make them ill-conditioned.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from emacli.profiles.schedules import Floats

UNKNOWNS = 24  # in a stage; fewer cost more Python, and more cost more arithmetic
HEAVY = 1e30  # a first row with this weight holds exactly: QR then only substitutes it into the others


class Stage(NamedTuple):
    """The columns of both matrices are its own unknowns, and then the state."""

    unknowns: int
    rows: Floats
    handover: Floats  # gives the state that the stage before sees


class _Factored(NamedTuple):
    rows: slice
    unknowns: slice
    basis: Floats
    own: Floats  # a triangle
    on_state: Floats
    handover: Floats


class LeastSquares:
    """Minimises `|rows @ x - wanted|^2 + noise * |x - centre|^2`. The factors serve any number of `wanted`.

    Directions that the rows show much less than `cutoff` stay at the centre. With `sums_to_zero`, the first entry of
    the state must be the plain sum of the unknowns.
    """

    def __init__(self, stages: Iterable[Stage], cutoff: float, noise: float = 0, sums_to_zero: bool = False) -> None:
        self._ridge, self._noise_share = np.sqrt(cutoff**2 + noise), noise / (cutoff**2 + noise)
        self._stages: list[_Factored] = []
        past, row, unknown = None, 0, 0
        for count, rows, handover in stages:
            if past is None:
                past = np.eye(1, len(handover)) * (HEAVY if sums_to_zero else 0)
            ridge = self._ridge * np.eye(count, rows.shape[1])
            basis, triangle = np.linalg.qr(np.vstack([past @ handover, rows, ridge]))
            own, on_state, past = triangle[:count, :count], triangle[:count, count:], triangle[count:, count:]
            spans = slice(row, row + len(rows)), slice(unknown, unknown + count)
            self._stages.append(_Factored(*spans, basis, own, on_state, handover))
            row, unknown = row + len(rows), unknown + count

    def solve(self, wanted: Floats, centre: Floats) -> Floats:
        """The cutoff is a ridge. A second pass, drawn to the first, takes its bias out of all that is well above it."""
        first = self._drawn_to(wanted, centre)
        return self._drawn_to(wanted, first + self._noise_share * (centre - first))

    def _drawn_to(self, wanted: Floats, centre: Floats) -> Floats:
        past, projections = np.zeros(1), []
        for stage in self._stages:
            projected = np.concatenate([past, wanted[stage.rows], self._ridge * centre[stage.unknowns]]) @ stage.basis
            projections.append(projected[: len(stage.own)])
            past = projected[len(stage.own) :]
        solution, state = np.empty(len(centre)), np.zeros(self._stages[-1].on_state.shape[1])
        for stage, projected in zip(self._stages[::-1], projections[::-1], strict=True):
            solution[stage.unknowns] = np.linalg.solve(stage.own, projected - stage.on_state @ state)
            state = stage.handover @ np.concatenate([solution[stage.unknowns], state])
        return solution
