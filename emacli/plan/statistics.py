"""The coefficients of BatchNorm statistics. None may be negative, or a variance could be."""

from collections.abc import Sequence

import numpy as np

from emacli.base.notes import Notes
from emacli.manifest import Snapshot
from emacli.profiles.schedules import Floats, Schedule
from emacli.profiles.solve import Problem
from emacli.tensors.names import BATCH_NORM

MOST_INPUTS = 200  # of a longer series, the fit takes the newest and an even spread of the rest


def has_statistics(input: Snapshot) -> bool:
    return any(name.endswith(BATCH_NORM) for name in input.table.layout.names) or bool(input.model.buffers)


def fitted(inputs: Sequence[Snapshot], times: Sequence[int], start: int, targets: Sequence[Schedule]) -> Floats:
    """Their own fit to each target, from the inputs whose statistics follow the run."""
    # Of inputs that hold the same statistics, the last is kept: the raw weights.
    curves = {
        (time, input.curve if input.statistics == "averaged" else None): index
        for index, (input, time) in enumerate(zip(inputs, times, strict=True))
        if input.statistics != "stale" or index == len(inputs) - 1
    }
    kept = sorted(curves, key=curves.__getitem__)
    half = MOST_INPUTS // 2
    kept = kept[: -half : max(1, -(-(len(kept) - half) // half))] + kept[-half:]
    problem = Problem([time for time, _ in kept], [profile for _, profile in kept], start)
    matrix = np.zeros((len(targets), len(inputs)))
    matrix[:, [curves[key] for key in kept]] = problem.mixtures(targets)
    return matrix


def by_hand(row: Floats, newest: Snapshot, is_averaged: bool, notes: Notes) -> Floats:
    """With a negative coefficient there is no profile to fit. They are copied, unless asked to be averaged."""
    if row.min() >= 0:
        return row
    if not is_averaged or row.max() <= 0:
        shares, outcome = np.eye(1, len(row), np.flatnonzero(row)[-1])[0], "come from the newest input"
    else:
        shares, outcome = row.clip(0) / row.clip(0).sum(), "are averaged over the positive coefficients only"
    if has_statistics(newest):
        tell = notes.warn if is_averaged else notes.note
        tell(f"BatchNorm statistics {outcome}, as a variance must not be negative. --average GLOB overrides that")
    return shares
