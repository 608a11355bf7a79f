"""Least squares with coefficients that are not negative and sum to 1."""

import numpy as np

from emacli.profiles.schedules import Floats

RIDGE = 1e-12  # makes curves that coincide share their weight


def nearest_mixture(misses: Floats) -> Floats:
    """The mixture of the columns with the least norm, by Lawson and Hanson's active sets.

    Asking for a sum of 1 as one more row only scales the solution, so it is normalised at the end.
    """
    gram = misses.T @ misses
    count = len(gram)
    gram = gram / max(gram.diagonal().min(), 1e-9 * gram.diagonal().max(), 1e-300) + 1
    gram += RIDGE * np.diag(gram.diagonal())

    def solved(is_free: Floats) -> Floats:
        free, solution = np.flatnonzero(is_free), np.zeros(count)
        solution[free] = np.linalg.solve(gram[np.ix_(free, free)], np.ones(len(free)))
        return solution

    shares = solved(np.ones(count))
    while shares.min() < 0:  # a feasible start that is nearly the answer
        shares = solved(shares.clip(0))
    for _ in range(3 * count):
        gains = np.where(shares > 0, 0, 1 - gram @ shares)
        if gains.max() < 1e-9:
            break
        shares[gains.argmax()] = 1e-300
        while (trial := solved(shares)).min() < 0:
            blocked = np.flatnonzero(trial < 0)
            steps = shares[blocked] / (shares[blocked] - trial[blocked])
            shares = (shares + steps.min() * (trial - shares)).clip(0)
            shares[blocked[steps.argmin()]] = 0
        shares = trial
    return shares / shares.sum()
