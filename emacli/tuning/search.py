"""Finds the best width of an average in a few evaluations. Positions run from 0 to 1, over the log of the width."""

import math
from dataclasses import dataclass

from emacli.base.errors import EmacliError

SEARCHED = ("sigma_rel", "decay", "half_life")
WIDEST_SIGMA_REL = 0.28
OPENING = {3: (0.55, 0.9, 0.2), 4: (0.65, 0.9, 0.4, 0.15)}
TOO_NEAR = 0.015
GOLDEN = 0.382


@dataclass(frozen=True)
class Range:
    option: str
    narrowest: float  # a sigma_rel, or else a half-life
    widest: float

    @staticmethod
    def of(option: str, times: list[float], has_stored: bool) -> "Range":
        """From about the newest checkpoint alone to about the mean of all. A stored average sees between the saves."""
        if len(times) < 2:
            raise EmacliError("a search needs checkpoints from two or more steps")
        gap, span = times[-1] - times[-2], times[-1] - times[0]
        shortest = min(gap / 2, span / 8) / (8 if has_stored else 1)
        if option != "sigma_rel":
            return Range(option, shortest, span)
        widest = min(WIDEST_SIGMA_REL, span / times[-1] / 2)
        return Range(option, min(shortest / times[-1], widest / 4), widest)

    def value(self, position: float) -> float:
        """To three digits, which a user can type again."""
        width = self.narrowest * (self.widest / self.narrowest) ** position
        if self.option != "decay":
            return float(f"{width:.3g}")
        return round(1 - float(f"{min(0.999, -math.expm1(-math.log(2) / width)):.3g}"), 15)


def opening(trials: int) -> tuple[float, ...]:
    """Spread over the range, so that one noisy score cannot lead the search astray."""
    return OPENING[4 if trials >= 6 else 3][:trials]


def next_position(losses: dict[float, float]) -> float:
    """The foot of the parabola through the best position and its neighbours, or a golden step if that says nothing."""
    known = sorted(losses)
    index = min(range(len(known)), key=lambda i: losses[known[i]])
    best = known[index]
    low, high = known[index - 1] if index else 0.0, known[index + 1] if index + 1 < len(known) else 1.0
    first = max(0, min(index - 1, len(known) - 3))
    foot = _foot([(position, losses[position]) for position in known[first : first + 3]])
    if foot is None and index in (0, len(known) - 1):
        foot = 1.0 if index else 0.0
    if foot is not None and all(abs(min(max(foot, low), high) - position) > TOO_NEAR for position in known):
        return min(max(foot, low), high)
    return best + GOLDEN * (high - best if high - best > best - low else low - best)


def _foot(points: list[tuple[float, float]]) -> float | None:
    if len(points) < 3 or not all(math.isfinite(loss) for _, loss in points):
        return None
    (a, at_a), (b, at_b), (c, at_c) = points
    left, right = (at_b - at_a) / (b - a), (at_c - at_b) / (c - b)
    return (a + b) / 2 - left * (c - a) / (2 * (right - left)) if right > left else None
