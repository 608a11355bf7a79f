"""Makes the report of a plan, and of its run if there was one."""

import math
from functools import partial

import numpy as np

from emacli.base.notes import Notes
from emacli.base.text import listing
from emacli.engine.arithmetic import Stat, Tally
from emacli.plan.coefficients import Weighing
from emacli.plan.plan import Plan
from emacli.profiles.schedules import Floats
from emacli.profiles.solve import Fit
from emacli.report import findings
from emacli.report.contents import Contents
from emacli.report.schema import Curves, InputInfo, OutputInfo, Statistics
from emacli.settings.method import Method


def root(square: float) -> float:
    """Six digits: the last ones depend on the order in which threads finish."""
    return float(f"{math.sqrt(square):.6g}") if math.isfinite(square) else 1e38


def input_infos(weighing: Weighing, tally: Tally | None, notes: Notes) -> list[InputInfo]:
    read = set(weighing.read)
    stored = weighing.stored or [None] * len(weighing.inputs)
    infos = [
        InputInfo(
            *(input.path, input.format, input.name, input.location, input.step, input.metric),
            stored_profile=str(schedule) if schedule else None,
            read=index in read,
        )
        for index, (input, schedule) in enumerate(zip(weighing.inputs, stored, strict=True))
    ]
    if tally is None or len(tally.distances) + 1 != len(read) or weighing.inputs[-1].recorded:
        return infos
    summed = [infos[index] for index in weighing.read]
    for info, square in zip(summed, [*tally.distances, 0], strict=True):
        info.distance = root(square)
    distances, times = np.sqrt(tally.distances), np.array([info.step or 0 for info in summed], np.float64)
    if len(summed) > 2 and not any(stored):  # an average lags its step, so its distance says little
        strays = findings.stray_inputs(distances, times)
        moved = math.sqrt(tally.stats[:, 0, Stat.INTENDED].sum())
        if (
            len(summed) > 3
            and not strays
            and findings.newest_is_stray(distances, times, weighing.coefficients[0, weighing.read], moved)
        ):
            strays = [-1]
        for index in strays:
            summed[index].outlier = True
    if outliers := [info.path for info in infos if info.outlier]:
        notes.warn(f"far off the run's path: {listing(outliers)}. If that is a loss spike or another run, leave it out")
    return infos


def output_infos(
    plan: Plan,
    outputs: list[tuple[str, int]],
    weighing: Weighing,
    method: Method,
    contents: Contents,
    tally: Tally | None,
    notes: Notes,
) -> list[OutputInfo]:
    infos = []
    for k, ((path, size), setting) in enumerate(zip(outputs, method.settings, strict=True)):
        fit = weighing.fits[k] if weighing.fits else None
        has_stats = any(job.averaged for job in plan.jobs) and not weighing.inputs[-1].lacks_trained_weights
        stats = tally.stats[:, k] if tally and has_stats else None
        copies_statistics = not weighing.statistics[k, weighing.read[:-1]].any()
        infos.append(
            OutputInfo(
                path=path,
                method=method.name,
                value=setting.value,
                bytes=size,
                coefficients=weighing.coefficients[k].tolist(),
                fit_error=partial(_fit_error, fit),
                statistics=None if stats is None else _statistics(plan, path, stats, notes),
                curves=partial(_curves, fit),
                tensors=partial(contents.tensors, stats, copies_statistics),
            )
        )
    return infos


def _statistics(plan: Plan, path: str, stats: Floats, notes: Notes) -> Statistics:
    totals = stats.sum(axis=0)
    undone = max(0.0, 1 - totals[Stat.CHANGED] / totals[Stat.MOVED]) if totals[Stat.MOVED] else 0.0
    coarse = max((job for job in plan.jobs if job.averaged), key=lambda job: job.values).dtype
    if undone > 0.8 and coarse.real.size < 4:
        notes.warn(
            f"rounding to {coarse} undid {undone:.0%} of the changes, so {path} is nearly identical to the newest "
            f"input in {coarse}. Use --dtype float32 to keep them"
        )
    newest, result, distance = (root(totals[stat]) for stat in (Stat.NEWEST, Stat.RESULT, Stat.DISTANCE))
    return Statistics(newest, result, distance, round(float(undone), 6))


def _fit_error(fit: Fit | None) -> float | None:
    return float(f"{fit.error:.4g}") if fit else None


def _curves(fit: Fit | None) -> Curves | None:
    return Curves(*(curve.round(8).tolist() for curve in (fit.times, fit.requested, fit.achieved))) if fit else None
