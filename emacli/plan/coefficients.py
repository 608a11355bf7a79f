"""Weighs the inputs of a series, and stops or warns when the request looks like a slip."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from emacli.base.answers import Change
from emacli.base.errors import EmacliError, UsageError
from emacli.base.notes import Notes
from emacli.base.spelling import option
from emacli.base.text import listing
from emacli.manifest import Clock, Manifest, Snapshot, two_runs
from emacli.plan import recorded, statistics
from emacli.profiles.schedules import BY_POSITION, Floats, Schedule
from emacli.profiles.solve import POOR_FIT, Fit, Problem, amplified_rounding
from emacli.settings.method import Method, Setting
from emacli.settings.parse import Settings
from emacli.tensors import dtypes

FIT = Change("with the default solver", {"solver": None})


@dataclass(frozen=True)
class Weighing:
    inputs: list[Snapshot]  # oldest first
    coefficients: Floats  # outputs by inputs
    read: list[int]  # the inputs that the sum needs; differences are taken from the last
    fits: list[Fit] | None = None
    stored: list[Schedule | None] | None = None
    own_statistics: Floats | None = None

    @property
    def statistics(self) -> Floats:
        """The coefficients of BatchNorm statistics."""
        return self.coefficients if self.own_statistics is None else self.own_statistics

    @cached_property
    def applied(self) -> tuple[Floats, Floats]:
        """What the inputs that are read get multiplied by, and their BatchNorm statistics."""
        weights, own = (recorded.as_stored(self.inputs, rows) for rows in (self.coefficients, self.statistics))
        return weights[:, self.read], own[:, self.read]

    @staticmethod
    def of_newest(manifest: Manifest) -> "Weighing":
        inputs = list(manifest.snapshots)
        return _of_terms(inputs, recorded.newest_row(inputs)) if inputs[-1].recorded else Weighing.alone(inputs[-1])

    @staticmethod
    def alone(input: Snapshot) -> "Weighing":
        return Weighing([input], np.ones((1, 1)), [0])


def weigh(manifest: Manifest, settings: Settings, notes: Notes) -> Weighing:
    method, inputs = settings.method, list(manifest.snapshots)
    if inputs[-1].recorded:
        return _recorded(inputs, settings, notes)
    if method.is_timed:
        return _timed(manifest, settings, notes)
    if len({input.is_average for input in inputs}) > 1:
        averages = listing(input for input in inputs if input.is_average)
        notes.warn(f"raw weights are mixed with files that hold only an EMA: {averages}")
    row = (
        _by_hand(manifest, method.coefficients, notes) if method.coefficients else BY_POSITION[method.name](len(inputs))
    )
    own = statistics.by_hand(row, inputs[-1], settings.tensors.buffers == "average", notes)
    return Weighing(inputs, row[None], np.flatnonzero(row).tolist(), own_statistics=own[None])


def _recorded(inputs: list[Snapshot], settings: Settings, notes: Notes) -> Weighing:
    method, buffers = settings.method, settings.tensors.buffers
    if not method.is_timed:
        rows = recorded.by_position(inputs, method, notes)
        return _of_terms(inputs, rows, statistics.by_hand(rows[0], inputs[-1], buffers == "average", notes)[None])
    rows, fits = recorded.fitted(inputs, method, notes)
    has_own = buffers != "copy" and statistics.has_statistics(inputs[-1])
    own = (
        np.array([_without_negligible(row, 1e-8) for row in recorded.fitted_statistics(inputs, method)])
        if has_own
        else None
    )
    return replace(_of_terms(inputs, np.array([_without_negligible(row, 1e-8) for row in rows]), own), fits=fits)


def _of_terms(inputs: list[Snapshot], rows: Floats, own: Floats | None = None) -> Weighing:
    stored = recorded.as_stored(inputs, rows if own is None else np.vstack([rows, own]))
    read = [*np.flatnonzero(stored[:, :-1].any(axis=0)).tolist(), len(inputs) - 1]
    return Weighing(inputs, rows, read, own_statistics=own)


def _by_hand(manifest: Manifest, given: tuple[float, ...], notes: Notes) -> Floats:
    inputs = manifest.snapshots
    if manifest.typed == len(given) == sum(len(input.positions) for input in inputs):
        row = [sum(given[position] for position in input.positions) for input in inputs]
        if [input.positions[0] for input in inputs] != sorted(input.positions[0] for input in inputs):
            notes.note("--coefficients follow the order on the command line, which is not the order of the steps")
    elif len(given) == len(inputs):
        row = list(given)
    else:
        raise UsageError(f"{option('coefficients')} has {len(given)} values for {len(inputs)} checkpoints")
    if not any(row):
        raise UsageError(f"{option('coefficients')} are all zero")
    if abs(sum(row) - 1) > 1e-6:
        notes.warn(f"--coefficients sum to {sum(row):.6g}, not 1, so every weight is scaled by that")
    return np.array(row)


def _timed(manifest: Manifest, settings: Settings, notes: Notes) -> Weighing:
    method, clock, start = settings.method, manifest.clock, settings.method.start_step
    _check_profiles_are_known(manifest, settings.reading.source is not None, notes)
    inputs = _usable(manifest, method, notes)
    stored = [input.profile for input in inputs]
    if method.per == "checkpoint":
        times, start = list(range(1, len(inputs) + 1)), 0
    else:
        shift = clock.shift if not start and (not any(stored) or clock.unit == "epochs") else 0
        times = [(input.step or 0) + shift for input in inputs]
    if len(inputs) > 1 and times[-1] <= start:
        raise EmacliError(f"{option('start_step', start)} leaves no steps to average over")
    for setting in method.settings if any(stored) and method.name == "decay" else ():
        if hint := setting.momentum_hint("decay"):
            notes.warn(hint)
    targets = [setting.schedule for setting in method.settings if setting.schedule]
    fits = Problem(times, stored, start).solve(targets, method.paper, max(input.noise for input in inputs))
    for setting, fit in zip(method.settings, fits, strict=True):
        if len(inputs) > 1 and any(stored):
            _check_fit(inputs, method.describe(setting), fit, notes)
        elif len(inputs) > 1:
            _check_slips(clock, method, setting, fit, notes)
    exact = any(dtype.real is dtypes.FLOAT64 for dtype in set(inputs[-1].table.layout.dtypes))
    matrix = np.array([_without_negligible(fit.coefficients, 1e-16 if exact else 1e-8) for fit in fits])
    own = None
    if any(stored) and settings.tensors.buffers != "copy" and statistics.has_statistics(inputs[-1]):
        own = np.array([_without_negligible(row, 1e-8) for row in statistics.fitted(inputs, times, start, targets)])
    rows = matrix if own is None else np.vstack([matrix, own])
    return Weighing(
        inputs, matrix, [*np.flatnonzero(rows[:, :-1].any(axis=0)).tolist(), len(inputs) - 1], fits, stored, own
    )


def _without_negligible(row: Floats, total: float) -> Floats:
    """Zero the smallest coefficients, up to a sum below the precision of the arithmetic. The newest takes the rest."""
    order = np.argsort(np.abs(row[:-1]), kind="stable")
    kept = row.copy()
    kept[order[np.cumsum(np.abs(row[order])) <= total]] = 0
    kept[-1] += row.sum() - kept.sum()
    return kept


def _check_profiles_are_known(manifest: Manifest, has_source: bool, notes: Notes) -> None:
    unknown = [input for input in manifest.snapshots if input.is_average and not input.profile]
    if not unknown or len(manifest.snapshots) == 1:
        return
    if not has_source:
        raise EmacliError(
            f"{unknown[0].path}: it holds an average, not raw weights, and does not say with which profile. State it "
            f"with {option('stored_decay')} (which may be auto), {option('stored_sigma_rel')} or "
            f"{option('stored_gamma')}, or use {option('source', 'ema')} to treat it as plain weights",
            Change("weigh the averages as plain weights", {"source": "ema"}),
        )
    notes.note("the EMAs are weighed as if they were raw weights; --stored-decay allows for their lag")


def _usable(manifest: Manifest, method: Method, notes: Notes) -> list[Snapshot]:
    """The inputs that say something, in order of time, with raw weights after the averages of their step."""
    inputs = list(manifest.snapshots)
    empty = [input for input in inputs if input.profile and input.step == 0 and manifest.clock.unit != "epochs"]
    if empty and len(empty) < len(inputs):
        notes.note(f"left out averages of no steps: {listing(empty)}")
        inputs = [input for input in inputs if input not in empty]
    if method.paper and any(input.profile for input in manifest.snapshots):
        schedules = [*(input.profile for input in inputs), *(setting.schedule for setting in method.settings)]
        powers = all(s is None or (s.gamma is not None and s.max_decay == 1) for s in schedules)
        if powers and any(s and (s.gamma or 0) + 1 <= s.every / 2 for s in schedules):
            raise UsageError(
                f"{option('solver', 'paper')} has no solution for averages that are updated so rarely. Drop it", FIT
            )
        inputs = [input for input in inputs if bool(input.profile) == powers]
        if not inputs:
            raise UsageError(
                f"{option('solver', 'paper')} needs Karras profiles, both stored and as the target, or raw weights", FIT
            )
    inputs.sort(key=lambda own: (own.step, own.profile is None, -(own.profile.gamma or 0) if own.profile else 0))
    kept = inputs[:1]
    for a, b in pairwise(inputs):
        if a.step != b.step or a.profile != b.profile:
            kept.append(b)
        elif a.saved_at == b.saved_at:  # otherwise an average that was saved twice between its updates
            raise EmacliError(two_runs(a.path, b.path, a.step, a.is_average and b.is_average))
    return kept


def _check_slips(clock: Clock, method: Method, setting: Setting, fit: Fit, notes: Notes) -> None:
    asked, newest = f"--{method.describe(setting)}", fit.coefficients[-1]
    exponential = method.name in ("decay", "half_life")
    momentum = setting.momentum_hint("decay") if method.name == "decay" else ""
    if exponential and newest > 0.99 and not method.per:
        raise EmacliError(
            f"{momentum and momentum + '. '}{option(method.name, setting.value)} applies at every training step, so "
            f"the newest checkpoint would get {newest:.2%} of the weight. Add {option('per', 'checkpoint')} to apply "
            f"it once per checkpoint, or {option('per', 'step')} if this is what you want",
            *[Change("it was a momentum", {"decay": setting.as_decay, "per": "step"})]
            * bool(momentum and len(method.settings) == 1),
            Change("apply it once per checkpoint", {"per": "checkpoint"}),
            Change("apply it at every step", {"per": "step"}),
        )
    if momentum:
        notes.warn(momentum)
    elif newest > 0.9:
        notes.warn(f"{asked} gives the newest checkpoint {newest:.1%}. Use a longer average, or save more often")
    if exponential and not clock.counts_steps and not method.per and fit.coverage < 0.2:
        notes.warn(
            f"the clock counts {clock.unit}, not steps, so {asked} is nearly a plain mean. "
            "Give --steps or --steps-per-epoch"
        )
    elif fit.coverage < 0.5:
        notes.warn(
            f"the checkpoints cover only {fit.coverage:.0%} of the profile of {asked}. "
            "Add earlier checkpoints, or use a shorter average"
        )


def _check_fit(inputs: list[Snapshot], asked: str, fit: Fit, notes: Notes) -> None:
    if fit.error > POOR_FIT:
        notes.warn(
            f"the inputs cannot represent --{asked} well (fit error {fit.error:.2f}). "
            "Choose a target nearer to the stored profiles, or use more snapshots"
        )
    present = {dtype.name for input in inputs for dtype in set(input.table.layout.dtypes)}
    if amplified := amplified_rounding(fit.coefficients, present):
        coarsest, gain = amplified
        notes.warn(
            f"--{asked} needs large coefficients, which amplify the inputs' {coarsest} rounding {gain:.0f} times. "
            "Use fewer snapshots (--every), or store them in float32"
        )
