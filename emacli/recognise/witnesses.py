"""What a sample of the weights says about a run, whatever anything is called.

Training moves the weights along a path, so saves that are close in time are close in space. Each function takes
samples from `values.path`, a row for each save.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from emacli.profiles.schedules import Floats

FITS = 1.25  # the detour of a true order is below 1.12 in most real runs, and up to 1.35 in GANs
SHUFFLES = 50
Position = Literal["copy", "combination", "off the path", "before", "older", "lagging", "unclear", "later"]


def distances(rows: Floats) -> Floats:
    return np.array([np.linalg.norm(rows - row, axis=1) for row in rows])


def detour(between: Floats, order: Sequence[int]) -> float:
    """How badly an order fits: 1 at best. It is the same for the reverse order.

    For each gap, this is its length over the least distance from any save before it to any save after it. The worst
    gap counts.
    """
    ordered = between[np.ix_(order, order)]
    from_earlier = np.minimum.accumulate(ordered, axis=0)
    shortest = np.minimum.accumulate(from_earlier[:, ::-1], axis=1)[:, ::-1].diagonal(1)
    moved = shortest > 0  # a trainer may go back to its best weights
    return float((ordered.diagonal(1)[moved] / shortest[moved]).max(initial=1))


def is_telling(between: Floats) -> bool:
    """Whether few orders fit by chance. Any fits a short series, or one that only jitters around a minimum."""
    random = np.random.default_rng(0)
    fitting = sum(detour(between, random.permutation(len(between)).tolist()) <= FITS for _ in range(SHUFFLES))
    return fitting <= SHUFFLES // 8


def chain(between: Floats) -> list[int]:
    """The order that the values suggest by themselves, in either direction."""

    def from_one_end(start: int) -> list[int]:
        order = [start]
        while rest := [index for index in range(len(between)) if index not in order]:
            order.append(min(rest, key=lambda index: between[order[-1], index]))
        return order

    return min(map(from_one_end, range(len(between))), key=lambda order: detour(between, order))


def are_apart(first: Floats, second: Floats) -> bool:
    """Whether two groups of saves are much farther from each other than any save is from its nearest fellow."""
    between, count = distances(np.vstack([first, second])), len(first)
    np.fill_diagonal(between, np.inf)
    within = max(between[:count, :count].min(axis=1).max(), between[count:, count:].min(axis=1).max())
    return bool(between[:count, count:].min() > 2 * within)


def lag(raw: Floats, average: Floats) -> Floats:
    """For each gap: below 1 if the average is nearer to the previous raw weights than they are to its previous self."""
    return _lengths(average[1:] - raw[:-1]) / _lengths(raw[1:] - average[:-1]).clip(1e-30)


def is_average_of(raw: Floats, average: Floats) -> bool | None:
    """Whether the second path is a moving average of the first. None if the values cannot tell."""
    if not np.ptp(average, axis=0).any():
        return False
    pulls = [_pull(raw[at : at + 2], average[at : at + 2]) for at in range(len(raw) - 1)]
    ratio, pull = np.median(lag(raw, average)), np.median(pulls)
    moves, raw_moves = (np.median(_lengths(np.diff(rows, axis=0))) for rows in (average, raw))
    if _lengths(raw - average[-1]).argmin() == 0 and moves > raw_moves / 2 and ratio < 0.8:
        return None  # an earlier stage of the run lags too, and heads the same way
    if ratio < 0.97 and pull > 0.5:  # a run with a lower learning rate lags too, but is not pulled along
        return True
    if len(raw) > 2:  # where the raw weights only jitter, the average is what they jitter around
        centres = (raw[:-2] + raw[2:]) / 2
        if np.median(_lengths(average[1:-1] - centres) / _lengths(raw[1:-1] - centres).clip(1e-30)) < 0.85:
            return True
    return False if ratio > 1.03 or pull < 0.1 else None


def _pull(raw: Floats, average: Floats) -> float:
    """The share of the average's move over one gap that goes towards the raw weights at the gap's two ends."""
    move, towards = average[1] - average[0], (raw - average[0]).T
    explained = towards @ np.linalg.lstsq(towards, move, rcond=None)[0]
    return float(explained @ explained / (move @ move)) if move.any() else 0.0


def position(path: Floats, others: Floats, sample: Floats) -> Position:
    """Where some weights lie, beside a run's saves in order. `others` are the run's other sets, such as its EMAs."""
    known = np.vstack([path, others])
    if not _lengths(known - sample).all():
        return "copy"
    if _is_convex_combination(known, sample):
        return "combination"
    to_saves, last_gap = _lengths(path - sample), float(np.linalg.norm(path[-1] - path[-2]))
    if to_saves[-1] > 1.15 * to_saves.min():
        is_before = to_saves.argmin() == 0 and to_saves[1] > np.linalg.norm(path[1] - path[0])
        return "before" if is_before else "older"
    if to_saves.min() > 1.5 * _lengths(path - path[-1]).max():
        return "off the path"
    if to_saves[-2] < 0.9 * last_gap:
        return "lagging"
    is_past_the_end = to_saves[:-1].min() > 1.1 * to_saves[-1] and to_saves[-2] > 1.1 * last_gap
    return "later" if is_past_the_end else "unclear"


def _is_convex_combination(rows: Floats, sample: Floats) -> bool:
    if rows.shape[1] < 4 * len(rows):  # anything would fit
        return False
    spans, target = (rows[1:] - rows[0]).T, sample - rows[0]
    shares = np.linalg.lstsq(spans, target, rcond=None)[0]
    is_exact = np.linalg.norm(spans @ shares - target) < 0.1 * _lengths(rows - sample).min()
    shares = np.append(shares, 1 - shares.sum())
    return bool(is_exact and shares.min() > -0.02 and shares.max() < 0.95)


def correlations(a: Floats, b: Floats) -> Floats:
    """A save with no variation at all, as when a LoRA starts, counts as neither related nor unrelated."""
    sizes = _lengths(a) * _lengths(b)
    return np.divide((a * b).sum(axis=1), sizes, out=np.full(len(a), 0.5), where=sizes > 0)


def _lengths(rows: Floats) -> Floats:
    return np.linalg.norm(rows, axis=1)
