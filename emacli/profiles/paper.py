"""Karras et al., Algorithm 3: match the densities of power functions, in least squares. Normalised, as in EDM2.

The paper solves the normal equations. Here each gap between two times gives a few rows with the same products, so the
work is linear in the snapshots.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from emacli.profiles.curves import distinct
from emacli.profiles.schedules import Floats, Schedule
from emacli.profiles.stages import UNKNOWNS, LeastSquares, Stage

RANK_TOLERANCE = 3e-8  # the products are rounded, so the rows have only half of float64's digits


def algorithm_3(times: Floats, stored: Sequence[Schedule], target: Schedule) -> Floats:
    own = np.array([_gamma(schedule) for schedule in stored])
    gammas = distinct(own)
    roots = _roots(times, np.append(gammas, _gamma(target)))
    wanted = roots[:, :, -1] * _density(times, times[-1], _gamma(target))[:, None]
    largest = np.sqrt(np.max((own + 1) ** 2 / (2 * own + 1) / times))
    stages = _stages(times, own, gammas, roots[:, :, :-1])
    solution = LeastSquares(stages, RANK_TOLERANCE * largest).solve(wanted.ravel(), np.zeros(len(times)))
    return solution / solution.sum()


def _gamma(schedule: Schedule) -> float:
    return ((schedule.gamma or 0) + 1) / schedule.every - 1


def _density(t: Floats, end: Floats, gamma: Floats | float) -> Floats:
    return (gamma + 1) / end * np.minimum(t / end, 1) ** gamma


def _roots(times: Floats, gammas: Floats) -> Floats:
    """For the gap before each time `T`, a matrix whose columns have the products that `(t/T)^gamma` have over it."""
    powers = np.add.outer(gammas, gammas) + 1
    with np.errstate(divide="ignore"):
        logs = np.log1p(-np.diff(times, prepend=0) / times)
    values, vectors = np.linalg.eigh(-np.expm1(logs[:, None, None] * powers) / powers * times[:, None, None])
    roots: Floats = np.sqrt(values.clip(0))[:, :, None] * vectors.transpose(0, 2, 1)
    return roots


def _stages(times: Floats, own_gammas: Floats, gammas: Floats, roots: Floats) -> Iterator[Stage]:
    """The state is the later snapshots' density at the stage's last time, for each gamma."""
    for first in range(0, len(times), UNKNOWNS):
        chosen = slice(first, first + UNKNOWNS)
        count, t = len(times[chosen]), np.append(times[max(first - 1, 0)], times[chosen])
        own = np.triu(_density(t[:, None], times[chosen], own_gammas[chosen]), -1)  # 0 in the gaps after its own
        later = (t[:, None] / t[-1]) ** gammas
        # By time, gamma and column. The first time is the last of the stage before.
        densities = np.hstack([own, later])[:, None] * (gammas[:, None] == np.append(own_gammas[chosen], gammas))
        yield Stage(count, np.vstack(roots[chosen] @ densities[1:]), densities[0])
