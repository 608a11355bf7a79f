"""Weighs the terms of a recording."""

from itertools import pairwise

import numpy as np

from emacli.base.errors import EmacliError, UsageError
from emacli.base.notes import Notes
from emacli.base.spelling import option
from emacli.base.text import listing
from emacli.manifest import Recorded, Snapshot
from emacli.plan import statistics
from emacli.profiles.schedules import BY_POSITION, Floats
from emacli.profiles.solve import POOR_FIT, Fit, Problem
from emacli.settings.method import Method


def _recorded(input: Snapshot) -> Recorded:
    assert input.recorded
    return input.recorded


def _means(inputs: list[Snapshot]) -> list[int]:
    return [index for index, input in enumerate(inputs) if input.name == "mean"]


def as_stored(inputs: list[Snapshot], coefficients: Floats) -> Floats:
    """The coefficients of what the files hold, which is each term less an earlier one, times a scale."""
    stored = coefficients.copy()
    for index, input in reversed(list(enumerate(inputs))):
        if input.recorded and input.recorded.less is not None:
            stored[:, input.recorded.less] += stored[:, index]
            stored[:, index] /= input.recorded.scale
    for index, input in enumerate(inputs):
        if input.recorded and input.recorded.completes is not None:
            stored[:, index] = stored[:, input.recorded.completes]
    return stored


def newest_row(inputs: list[Snapshot]) -> Floats:
    """The newest weights or, where they were not kept, the newest interval's mean."""
    return np.eye(1, len(inputs), len(inputs) - 1 if _recorded(inputs[-1]).has_weight else _means(inputs)[-1])


def by_position(inputs: list[Snapshot], method: Method, notes: Notes) -> Floats:
    """Each interval's mean is a checkpoint, and a short interval counts for less."""
    means, row = _means(inputs), np.zeros((1, len(inputs)))
    if method.coefficients and len(method.coefficients) != len(means):
        raise UsageError(f"{option('coefficients')} has {len(method.coefficients)} values for {len(means)} intervals")
    lengths = np.array([(inputs[index].step or 0) - _recorded(inputs[index]).first + 1 for index in means])
    shares = BY_POSITION["mean" if method.coefficients else method.name](len(means)) * lengths
    row[0, means] = method.coefficients or shares
    if method.name == "mean" and _recorded(inputs[0]).has_weight and inputs[0].step:
        row[0, 0] = shares[0] / lengths[0]  # the base's own step
    row /= 1 if method.coefficients else row.sum()
    _tell_of_gaps(inputs, notes)
    return row


def fitted(inputs: list[Snapshot], method: Method, notes: Notes) -> tuple[Floats, list[Fit]]:
    used = [index for index, input in enumerate(inputs) if _recorded(input).has_weight]
    times = [inputs[index].step or 0 for index in used]
    if times[-1] <= method.start_step:
        raise EmacliError(f"{option('start_step', method.start_step)} leaves no steps to average over")
    targets = [setting.schedule for setting in method.settings if setting.schedule]
    fits = Problem(times, [inputs[index].curve for index in used], method.start_step).solve(targets)
    matrix = np.zeros((len(fits), len(inputs)))
    matrix[:, used] = [fit.coefficients for fit in fits]
    _tell_of_gaps(inputs, notes)
    first = _recorded(inputs[1]).first
    for setting, fit in zip(method.settings, fits, strict=True):
        if method.name == "decay" and (hint := setting.momentum_hint("decay")):
            notes.warn(hint)
        before = float(np.interp(first - 1, fit.times, fit.requested)) if first > method.start_step + 2 else 0
        if before > 0.05:
            notes.warn(
                f"{before:.0%} of --{method.describe(setting)} lies before step {first:,}, where the intervals begin "
                f"(fit error {fit.error:.2f}). --start-step {first - 1:,} starts the profile there"
            )
        elif fit.error > POOR_FIT:
            notes.warn(
                f"the recording cannot represent --{method.describe(setting)} well (fit error {fit.error:.2f}). "
                "Use a longer average, or record with a smaller save_every"
            )
    return matrix, fits


def fitted_statistics(inputs: list[Snapshot], method: Method) -> Floats:
    """From the terms that give no sample a negative weight."""
    used = [index for index, own in enumerate(inputs) if _recorded(own).has_weight and own.name != "curvature"]
    terms = [inputs[index] for index in used]
    targets = [setting.schedule for setting in method.settings if setting.schedule]
    matrix = np.zeros((len(targets), len(inputs)))
    matrix[:, used] = statistics.fitted(terms, [term.step or 0 for term in terms], method.start_step, targets)
    return matrix


def _tell_of_gaps(inputs: list[Snapshot], notes: Notes) -> None:
    terms = [inputs[index] for index in _means(inputs)]
    spans = [(inputs[0].step or 0,) * 2] if _recorded(inputs[0]).has_weight else []
    spans += [(_recorded(term).first, term.step or 0) for term in terms]
    if gaps := [f"{end + 1:,} to {first - 1:,}" for (_, end), (first, _) in pairwise(spans) if first > end + 1]:
        notes.warn(f"no snapshot covers steps {listing(gaps)}, so the others take their weight")
