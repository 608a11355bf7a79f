"""What the statistics of a run say about its inputs and result."""

import numpy as np

from emacli.profiles.schedules import Floats

FAR = 3.0
NEIGHBOURS = 3


def stray_inputs(distances: Floats, times: Floats) -> list[int]:
    """Older inputs that lie much farther from the newest than their neighbours allow.

    Weights move away from the newest no faster than in a straight line, so each neighbour's distance, scaled up to
    the input's age, bounds the input's own. Early training moves fastest, so the oldest gets more room.
    """
    ages = np.maximum(times[-1] - times[:-1], 1)
    strays = []
    for index, distance in enumerate(distances):
        near = [j for j in range(max(0, index - NEIGHBOURS), min(len(distances), index + NEIGHBOURS + 1)) if j != index]
        bounds = sorted(distances[j] * max(1, ages[index] / ages[j]) for j in near if distances[j])
        if bounds and distance > FAR * (1 if index else 2) * bounds[(len(bounds) - 1) // 2]:
            strays.append(index)
    return strays


def newest_is_stray(distances: Floats, times: Floats, coefficients: Floats, moved: float) -> bool:
    """Whether the others huddle together, far from the newest. `moved` is the result's distance to the newest.

    The others' spread about their own mean follows from those distances, without comparing them pairwise.
    """
    others = coefficients[:-1]
    if (others < 0).any() or abs(coefficients.sum() - 1) > 1e-6 or others.sum() < 1e-3:
        return False
    weights = others / others.sum()
    independent = 1 - weights @ weights
    if independent < 0.05:
        return False
    away = moved / others.sum()
    spread = np.sqrt(max(weights @ distances**2 - away**2, 0) / independent)
    middle = weights @ times[:-1]
    time_spread = np.sqrt(weights @ (times[:-1] - middle) ** 2 / independent)
    expected = max(1.0, (times[-1] - middle) / time_spread) if time_spread else 1.0
    return bool(away > FAR * expected * spread)
