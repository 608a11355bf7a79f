"""Weighs the inputs of a series, and stops or warns when the request looks like a slip."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from emacli.base.errors import EmacliError, UsageError
from emacli.base.notes import Notes
from emacli.base.text import listing
from emacli.manifest import Clock, Manifest, Snapshot, two_runs
from emacli.profiles.schedules import BY_POSITION, Floats, Schedule, gamma_for
from emacli.profiles.solve import Fit, Problem
from emacli.settings.method import Method, Setting
from emacli.settings.options import flag
from emacli.settings.parse import Settings
from emacli.tensors import dtypes

ROUNDING = {"bfloat16": 2**-9, "float16": 2**-12, "float32": 2**-25}


@dataclass(frozen=True)
class Weighing:
    inputs: list[Snapshot]  # oldest first
    coefficients: Floats  # outputs by inputs
    read: list[int]  # the inputs that the sum needs; differences are taken from the last
    fits: list[Fit] | None = None
    stored: list[Schedule | None] | None = None

    @staticmethod
    def alone(input: Snapshot) -> "Weighing":
        return Weighing([input], np.ones((1, 1)), [0])


def weigh(manifest: Manifest, settings: Settings, notes: Notes) -> Weighing:
    method, inputs = settings.method, list(manifest.snapshots)
    if method.is_timed:
        return _timed(manifest, method, settings.reading.source is not None, notes)
    if len({input.is_average for input in inputs}) > 1:
        averages = listing(input for input in inputs if input.is_average)
        notes.warn(f"raw weights are mixed with files that hold only an EMA: {averages}")
    row = (
        _by_hand(manifest, method.coefficients, notes) if method.coefficients else BY_POSITION[method.name](len(inputs))
    )
    return Weighing(inputs, row[None], np.flatnonzero(row).tolist())


def _by_hand(manifest: Manifest, given: tuple[float, ...], notes: Notes) -> Floats:
    inputs = manifest.snapshots
    if manifest.typed == len(given) == sum(len(input.positions) for input in inputs):
        row = [sum(given[position] for position in input.positions) for input in inputs]
        if [input.positions[0] for input in inputs] != sorted(input.positions[0] for input in inputs):
            notes.note("--coefficients follow the order on the command line, which is not the order of the steps")
    elif len(given) == len(inputs):
        row = list(given)
    else:
        raise UsageError(f"--coefficients has {len(given)} values for {len(inputs)} checkpoints")
    if not any(row):
        raise UsageError("--coefficients are all zero")
    if abs(sum(row) - 1) > 1e-6:
        notes.warn(f"--coefficients sum to {sum(row):.6g}, not 1, so every weight is scaled by that")
    return np.array(row)


def _timed(manifest: Manifest, method: Method, has_source: bool, notes: Notes) -> Weighing:
    clock, start = manifest.clock, method.start_step
    pairs = _usable(manifest, _stored_profiles(manifest, method, has_source, notes), method, notes)
    inputs, stored = [input for input, _ in pairs], [schedule for _, schedule in pairs]
    if method.per == "checkpoint":
        times, start = list(range(1, len(inputs) + 1)), 0
    else:
        shift = clock.shift if not start and (not any(stored) or clock.unit == "epochs") else 0
        times = [(input.step or 0) + shift for input in inputs]
    if len(inputs) > 1 and times[-1] <= start:
        raise EmacliError(f"--start-step {start:,} leaves no steps to average over")
    for option, settings in (
        (method.name, method.settings if any(stored) else []),
        (method.stored_name, method.stored),
    ):
        for setting in settings if option in ("decay", "stored_decay") else ():
            if hint := _momentum_hint(flag(option or ""), setting):
                notes.warn(hint.rstrip(". "))
    targets = [setting.schedule for setting in method.settings if setting.schedule]
    fits = Problem(times, stored, start).solve(targets, method.paper)
    for setting, fit in zip(method.settings, fits, strict=True):
        if len(inputs) > 1 and any(stored):
            _check_fit(inputs, method.describe(setting), fit, notes)
        elif len(inputs) > 1:
            _check_slips(clock, method, setting, fit, notes)
    exact = any(dtype.real is dtypes.FLOAT64 for dtype in set(inputs[-1].table.layout.dtypes))
    matrix = np.array([_without_negligible(fit.coefficients, 1e-16 if exact else 1e-8) for fit in fits])
    read = [*np.flatnonzero(matrix[:, :-1].any(axis=0)).tolist(), len(inputs) - 1]
    return Weighing(inputs, matrix, read, fits, stored)


def _without_negligible(row: Floats, total: float) -> Floats:
    """Zero the smallest coefficients, up to a sum below the precision of the arithmetic. The newest takes the rest."""
    order = np.argsort(np.abs(row[:-1]), kind="stable")
    kept = row.copy()
    kept[order[np.cumsum(np.abs(row[order])) <= total]] = 0
    kept[-1] += row.sum() - kept.sum()
    return kept


def _stored_profiles(manifest: Manifest, method: Method, has_source: bool, notes: Notes) -> list[Schedule | None]:
    inputs = manifest.snapshots
    marked = [input.is_average or input.is_side_file for input in inputs]
    if method.stored and not any(marked):
        notes.note("the files do not mark their weights as averages; they are taken as the stored averages described")
        marked = [True] * len(inputs)
    profiles: list[Schedule | None] = []
    for input, is_average in zip(inputs, marked, strict=True):
        if not is_average or (method.per == "checkpoint" and has_source):
            profiles.append(None)
        elif method.stored:
            profiles.append(_stated_by_user(input, method.stored, notes))
        elif method.per != "checkpoint" and input.stored.sigma_rel:
            profiles.append(Schedule(gamma=gamma_for(input.stored.sigma_rel), debiased=False))
        elif input.stored.running_mean and has_source:
            profiles.append(Schedule(gamma=0, debiased=False))
        elif has_source or len(inputs) == 1 or not input.is_average:
            if input.is_average and len(inputs) > 1:
                notes.note("the EMAs are weighed as if they were raw weights; --stored-decay allows for their lag")
            profiles.append(None)
        else:
            raise EmacliError(
                f"{input.path}: it holds an average, not raw weights, and does not say with which profile. State it "
                "with --stored-decay, --stored-sigma-rel or --stored-gamma, or use --source ema to treat it as plain "
                "weights"
            )
    if any(profiles) and manifest.clock.origin == "position":
        raise EmacliError("stored averages need the step of each checkpoint. Give them with --steps")
    return profiles


def _stated_by_user(input: Snapshot, stated: list[Setting], notes: Notes) -> Schedule | None:
    """By the value that the file records or is named with, else in the order ema, ema2, ..."""
    known = input.stored
    by_value = input.is_alone and not known.is_indexed
    setting = next((own for value in known.decays for own in stated if by_value and own.value == value), None)
    if setting is None and known.index >= len(stated):
        if len(stated) > 1 or not by_value:
            raise UsageError(f"{input}: this is stored average {known.index + 1}, but only {len(stated)} are described")
        setting = stated[0]  # the one set that --source picked
    setting = setting or stated[known.index]
    assert setting.schedule
    if setting.schedule.rate and known.is_recorded and abs(known.decays[0] - (setting.value or 0)) > 1e-7:
        notes.warn(f"the files record a decay of {known.decays[0]:g}, but --stored-decay says {setting.label}")
    return replace(setting.schedule, debiased=known.debiased)


def _usable(
    manifest: Manifest, profiles: list[Schedule | None], method: Method, notes: Notes
) -> list[tuple[Snapshot, Schedule | None]]:
    """The inputs that say something, in order of time, with raw weights after the averages of their step."""
    pairs = list(zip(manifest.snapshots, profiles, strict=True))
    empty = [input for input, stored in pairs if stored and input.step == 0 and manifest.clock.unit != "epochs"]
    if empty and len(empty) < len(pairs):
        notes.note(f"left out averages of no steps: {listing(empty)}")
        pairs = [pair for pair in pairs if pair[0] not in empty]
    if method.paper and any(profiles):
        schedules = [*profiles, *(setting.schedule for setting in method.settings)]
        powers = all(s is None or (s.gamma is not None and s.max_decay == 1) for s in schedules)
        pairs = [(input, stored) for input, stored in pairs if bool(stored) == powers]
        if not pairs:
            raise UsageError("--solver paper needs Karras profiles, both stored and as the target, or raw weights")
    pairs.sort(key=lambda pair: (pair[0].step, pair[1] is None, -(pair[1].gamma or 0) if pair[1] else 0))
    kept = pairs[:1]
    for (a, first), (b, second) in pairwise(pairs):
        if a.step != b.step or first != second:
            kept.append((b, second))
        elif a.saved_at == b.saved_at:  # otherwise an average that was saved twice between its updates
            raise EmacliError(two_runs(a.path, b.path, a.step, a.is_average and b.is_average))
    return kept


def _momentum_hint(option: str, setting: Setting) -> str:
    if not setting.value or setting.value > 0.05:
        return ""
    return f"{option} {setting.label} looks like a momentum; as a decay, that is {option} {1 - setting.value:.15g}. "


def _check_slips(clock: Clock, method: Method, setting: Setting, fit: Fit, notes: Notes) -> None:
    asked, newest = f"--{method.describe(setting)}", fit.coefficients[-1]
    exponential = method.name in ("decay", "half_life")
    momentum = _momentum_hint("--decay", setting) if method.name == "decay" else ""
    if exponential and newest > 0.99 and not method.per:
        raise EmacliError(
            f"{momentum}{asked} applies at every training step, so the newest checkpoint would get {newest:.2%} of "
            "the weight. Add --per checkpoint to apply it once per checkpoint, or --per step if this is what you want"
        )
    if momentum:
        notes.warn(momentum.rstrip(". "))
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
    if fit.error > 0.25:
        notes.warn(
            f"the inputs cannot represent --{asked} well (fit error {fit.error:.2f}). "
            "Choose a target nearer to the stored profiles, or use more snapshots"
        )
    gain = float(np.linalg.norm(fit.coefficients))
    present = {dtype.name for input in inputs for dtype in set(input.table.layout.dtypes)}
    coarsest = next((name for name in ROUNDING if name in present), "float32")
    if gain > 2.5 and gain * ROUNDING[coarsest] > 1e-3:
        notes.warn(
            f"--{asked} needs large coefficients, which amplify the inputs' {coarsest} rounding {gain:.0f} times. "
            "Use fewer snapshots (--every), or store them in float32"
        )
