"""Weighs the inputs of a series, and stops or warns when the request looks like a slip."""

import re
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from emacli import dtypes
from emacli.errors import EmacliError, UsageError
from emacli.notes import Notes
from emacli.options import AverageOptions, flag, numbers
from emacli.plan.method import Method, Setting
from emacli.profiles.schedules import BY_POSITION, Floats, Schedule, gamma_for
from emacli.profiles.solve import Fit, Problem
from emacli.series.load import Series, two_runs
from emacli.series.saves import Input
from emacli.text import listing

ROUNDING = {"bfloat16": 2**-9, "float16": 2**-12, "float32": 2**-25}


@dataclass
class Weighing:
    inputs: list[Input]  # oldest first
    coefficients: Floats  # outputs by inputs
    read: list[int]  # the inputs that the sum needs; differences are taken from the last
    fits: list[Fit] | None = None
    stored: list[Schedule | None] | None = None

    @staticmethod
    def alone(input: Input) -> "Weighing":
        return Weighing([input], np.ones((1, 1)), [0])


def weigh(series: Series, method: Method, options: AverageOptions, notes: Notes) -> Weighing:
    if refusal := next((save.refusal for save in series.saves if save.refusal), None):
        raise refusal
    if method.is_timed:
        return _timed(series, method, options, notes)
    inputs = series.inputs
    if len({input.is_average for input in inputs}) > 1:
        notes.warn(
            f"raw weights are mixed with files that hold only an EMA: {listing(i for i in inputs if i.is_average)}"
        )
    row = _by_hand(series, options, notes) if method.name == "coefficients" else BY_POSITION[method.name](len(inputs))
    return Weighing(inputs, row[None], np.flatnonzero(row).tolist())


def _by_hand(series: Series, options: AverageOptions, notes: Notes) -> Floats:
    given = numbers("coefficients", options["coefficients"])
    typed = sorted(position for save in series.saves for position in save.positions)
    if series.typed == len(given) == len(typed):
        row = [sum(given[position] for position in save.positions) for save in series.saves]
        if [save.positions[0] for save in series.saves] != sorted(save.positions[0] for save in series.saves):
            notes.note("--coefficients follow the order on the command line, which is not the order of the steps")
    elif len(given) == len(series.saves):
        row = given
    else:
        raise UsageError(f"--coefficients has {len(given)} values for {len(series.saves)} checkpoints")
    if not any(row):
        raise UsageError("--coefficients are all zero")
    if abs(sum(row) - 1) > 1e-6:
        notes.warn(f"--coefficients sum to {sum(row):.6g}, not 1, so every weight is scaled by that")
    return np.array(row)


def _timed(series: Series, method: Method, options: AverageOptions, notes: Notes) -> Weighing:
    paper = options.get("solver") == "paper"
    pairs = _usable(series, _stored_profiles(series, method, options, notes), method, paper, notes)
    inputs, stored = [input for input, _ in pairs], [schedule for _, schedule in pairs]
    start = options.get("start_step") or 0
    if options.get("per") == "checkpoint":
        times, start = list(range(1, len(inputs) + 1)), 0
    else:
        shift = series.clock.shift if not start and (not any(stored) or series.clock.unit == "epochs") else 0
        times = [(input.step or 0) + shift for input in inputs]
    if len(inputs) > 1 and times[-1] <= start:
        raise EmacliError(f"--start-step {start:,} leaves no steps to average over")
    for option, settings in (("decay", method.settings if any(stored) else []), ("stored_decay", method.stored)):
        for hint in filter(None, (_momentum_hint(flag(option), setting) for setting in settings if option in options)):
            notes.warn(hint.rstrip(". "))
    targets = [setting.schedule for setting in method.settings if setting.schedule]
    fits = Problem(times, stored, start).solve(targets, paper)
    for setting, fit in zip(method.settings, fits, strict=True):
        if len(inputs) > 1 and any(stored):
            _check_fit(inputs, method.describe(setting), fit, notes)
        elif len(inputs) > 1:
            _check_slips(series, method, setting, fit, options, notes)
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


def _stored_profiles(series: Series, method: Method, options: AverageOptions, notes: Notes) -> list[Schedule | None]:
    inputs = series.inputs
    marked = [input.is_average or input.save.side_file for input in inputs]
    if method.stored and not any(marked):
        notes.note("the files do not mark their weights as averages; they are taken as the stored averages described")
        marked = [True] * len(inputs)
    profiles: list[Schedule | None] = []
    for input, is_average in zip(inputs, marked, strict=True):
        hints = input.save.hints
        if not is_average or (options.get("per") == "checkpoint" and "source" in options):
            profiles.append(None)
        elif method.stored:
            profiles.append(_stated_by_user(input, method.stored, notes))
        elif options.get("per") != "checkpoint" and input.index < len(hints.sigma_rels):
            profiles.append(Schedule(gamma=gamma_for(hints.sigma_rels[input.index]), debiased=False))
        elif hints.running_mean and "source" in options:
            profiles.append(Schedule(gamma=0, debiased=False))
        elif "source" in options or len(inputs) == 1 or not input.is_average:
            if input.is_average and len(inputs) > 1:
                notes.note("the EMAs are weighed as if they were raw weights; --stored-decay allows for their lag")
            profiles.append(None)
        else:
            raise EmacliError(
                f"{input.save}: it holds an average, not raw weights, and does not say with which profile. State it "
                "with --stored-decay, --stored-sigma-rel or --stored-gamma, or use --source ema to treat it as plain "
                "weights"
            )
    if any(profiles) and series.clock.origin == "position":
        raise EmacliError("stored averages need the step of each checkpoint. Give them with --steps")
    return profiles


def _stated_by_user(input: Input, stored: list[Setting], notes: Notes) -> Schedule | None:
    """By the value that the file records or is named with, else in the order ema, ema2, ..."""
    own = [input.decay] if input.decay else map(float, re.findall(r"(?<![\d.])0\.\d+", input.save.place.name))
    by_name = input.save.hints.profile_index is None and len(input.save.inputs) == 1
    setting = next((s for value in own for s in stored if by_name and s.value == value), None)
    if setting is None and input.index >= len(stored):
        if len(stored) > 1 or len(input.save.inputs) > 1 or input.save.hints.profile_index:
            raise UsageError(f"{input}: this is stored average {input.index + 1}, but only {len(stored)} are described")
        setting = stored[0]  # the one set that --source picked
    setting = setting or stored[input.index]
    assert setting.schedule
    if setting.schedule.rate and input.decay and abs(input.decay - (setting.value or 0)) > 1e-7:
        notes.warn(f"the files record a decay of {input.decay:g}, but --stored-decay says {setting.label}")
    return replace(setting.schedule, debiased=input.save.hints.debiased)


def _usable(
    series: Series, profiles: list[Schedule | None], method: Method, paper: bool, notes: Notes
) -> list[tuple[Input, Schedule | None]]:
    """The inputs that say something, in order of time, with raw weights after the averages of their step."""
    pairs = list(zip(series.inputs, profiles, strict=True))
    empty = [input for input, stored in pairs if stored and input.step == 0 and series.clock.unit != "epochs"]
    if empty and len(empty) < len(pairs):
        notes.note(f"left out averages of no steps: {listing(empty)}")
        pairs = [pair for pair in pairs if pair[0] not in empty]
    if paper and any(profiles):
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
        elif a.save.step == b.save.step:  # otherwise an average that was saved twice between its updates
            raise EmacliError(two_runs(a.save, b.save))
    return kept


def _momentum_hint(option: str, setting: Setting) -> str:
    if not setting.value or setting.value > 0.05:
        return ""
    return f"{option} {setting.label} looks like a momentum; as a decay, that is {option} {1 - setting.value:.15g}. "


def _check_slips(
    series: Series, method: Method, setting: Setting, fit: Fit, options: AverageOptions, notes: Notes
) -> None:
    asked, newest = f"--{method.describe(setting)}", fit.coefficients[-1]
    exponential = method.name in ("decay", "half_life")
    momentum = _momentum_hint("--decay", setting) if method.name == "decay" else ""
    if exponential and newest > 0.99 and "per" not in options:
        raise EmacliError(
            f"{momentum}{asked} applies at every training step, so the newest checkpoint would get {newest:.2%} of "
            "the weight. Add --per checkpoint to apply it once per checkpoint, or --per step if this is what you want"
        )
    if momentum:
        notes.warn(momentum.rstrip(". "))
    elif newest > 0.9:
        notes.warn(f"{asked} gives the newest checkpoint {newest:.1%}. Use a longer average, or save more often")
    if exponential and not series.clock.counts_steps and "per" not in options and fit.coverage < 0.2:
        notes.warn(
            f"the clock counts {series.clock.unit}, not steps, so {asked} is nearly a plain mean. "
            "Give --steps or --steps-per-epoch"
        )
    elif fit.coverage < 0.5:
        notes.warn(
            f"the checkpoints cover only {fit.coverage:.0%} of the profile of {asked}. "
            "Add earlier checkpoints, or use a shorter average"
        )


def _check_fit(inputs: list[Input], asked: str, fit: Fit, notes: Notes) -> None:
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
