"""The HTML report: one self-contained page, with no script and no network use."""

import math
import re
from importlib.resources import files
from itertools import accumulate, pairwise
from typing import Any

from jinja2 import Environment, StrictUndefined

from emacli.base.text import byte_size, natural_key, printable
from emacli.report import charts
from emacli.report.charts import Chart, Trace, chart
from emacli.report.private import censor
from emacli.report.schema import Inspection, OutputInfo, Report, Result, Tuning

MOST_LAYERS = 48


def render(result: Result) -> str:
    clean = censor(result)
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: "" if value is None else printable(clean(value)) if type(value) is str else value,
    )
    filters: dict[str, Any] = {
        "size": byte_size,
        "whole": lambda value: "" if value is None else f"{value:,}",
        "short": lambda value, digits=4: "" if value is None else f"{value:.{digits}g}",
        "percent": lambda value: "" if value is None else f"{100 * value:.3g}%",
    }
    environment.filters.update(filters)
    tuning = result if isinstance(result, Tuning) else None
    report = tuning.report if tuning else result if isinstance(result, Report) else None
    has_scores = tuning and any(own.score is not None for own in tuning.candidates)
    drawn = ([_scores(tuning)] if tuning and has_scores else []) + (_charts(report) if report else [])
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        result=result,
        report=report,
        tuning=tuning,
        inspection=result if isinstance(result, Inspection) else None,
        charts=drawn,
        layers=_layers(report.outputs[0]) if report else [],
        frame=charts,
    )


def _charts(report: Report) -> list[Chart]:
    if len(report.inputs) < 2 or report.command == "extract-ema":
        return []
    steps, unit = [float(input.step or 0) for input in report.inputs], report.clock_unit
    if len(set(steps)) == 1:
        steps, unit = [float(n) for n in range(1, len(steps) + 1)], "inputs"
    tips = [input.path for input in report.inputs]
    sweep = len(report.outputs) > 1
    profiles, shares = [], []
    for colour, output in enumerate(report.outputs):
        if output.curves:
            curves = output.curves
            profiles.append(
                Trace("" if sweep else "requested", curves.steps, curves.requested, "dashed", colour + (not sweep))
            )
            profiles.append(Trace(output.label if sweep else "achieved", curves.steps, curves.achieved, "line", colour))
        else:
            totals = [0, *accumulate(output.coefficients)]
            stairs = [total for pair in pairwise(totals) for total in pair]
            profiles.append(Trace("", [step for step in steps for _ in "ab"], stairs))
        if sweep:
            shares.append(Trace("", steps, output.coefficients, "marked" if len(steps) < 40 else "line", colour))
        else:  # a step's stored averages and raw weights get a colour each
            kinds = [
                input.stored_profile or (input.set if input.format == "recording" else "raw") for input in report.inputs
            ]
            for index, kind in enumerate(dict.fromkeys(kinds)):
                own = [i for i, other in enumerate(kinds) if other == kind]
                xs, ys, names = [steps[i] for i in own], [output.coefficients[i] for i in own], [tips[i] for i in own]
                several = len(own) < len(kinds)
                shares.append(Trace(kind * several, xs, ys, "marked" if several else "bars", index, names))
    dashes = " Dashed lines are what was requested." if sweep else ""
    result = [
        chart("Profile", f"Share of the average that comes from up to each point.{dashes}", unit, profiles),
        chart("Coefficients", "Each input's weight in the sum.", unit, shares),
    ]
    measured = [(step, input) for step, input in zip(steps, report.inputs, strict=True) if input.distance is not None]
    if measured:
        groups = [
            (measured, "marked" if len(measured) < 80 else "line", ""),
            ([m for m in measured if m[1].outlier], "flag", "far off the path"),
        ]
        drift = [
            Trace(label, [s for s, _ in own], [i.distance or 0 for _, i in own], style, 0, [i.path for _, i in own])  # type: ignore[arg-type]
            for own, style, label in groups
        ]
        result.append(chart("Drift", "Distance from each input to the newest.", unit, drift))
    return result


def _scores(tuning: Tuning) -> Chart:
    scored = [candidate for candidate in tuning.candidates if candidate.score is not None]
    method = next((c.name.split()[0] for c in scored if c.value is not None), None)
    by_value = len({candidate.value for candidate in scored}) > 1
    by_last = not by_value and len({candidate.last for candidate in scored}) > 1
    label = method if by_value and method else "last N checkpoints" if by_last else "evaluation"
    xs = [float((c.value if by_value else c.last if by_last else n) or 0) for n, c in enumerate(scored, 1)]
    if label == "decay":  # decays crowd below 1, so show how many steps they span
        xs, label = [1 / (1 - x) for x in xs], "steps spanned, 1 / (1 - decay)"

    def trace(name: str, style: Any, colour: int, own: list[int]) -> Trace:
        own = sorted(own, key=xs.__getitem__)
        return Trace(
            name,
            [xs[i] for i in own],
            [scored[i].score or 0 for i in own],
            style,
            colour,
            [scored[i].name for i in own],
        )

    lasts = list(dict.fromkeys(candidate.last for candidate in scored)) if by_value else [None]
    traces = [
        trace(
            f"last {last}" if last else "",
            "marked",
            colour,
            [i for i, c in enumerate(scored) if last in (None, c.last)],
        )
        for colour, last in enumerate(lasts)
    ]
    for colour, rival in enumerate([tuning.baseline, *tuning.stored], len(lasts)):
        if rival.score is not None:
            traces.append(Trace(rival.name, [min(xs), max(xs)], [rival.score] * 2, "dashed", colour))
    traces.append(trace("kept", "flag", 0, [i for i, candidate in enumerate(scored) if candidate.kept]))
    caption = f"{'Lower' if tuning.minimize else 'Higher'} is better."
    return chart("Score", caption, label, traces, from_zero=False, log_x=min(xs) > 0 and max(xs) / min(xs) > 50)


def _layers(output: OutputInfo) -> list[tuple[str, float, float]]:
    """Each layer's name, the root mean square of its tensors' relative changes, and that as a share of the largest."""
    changes: dict[str, list[float]] = {}
    for tensor in output.tensors:
        if tensor.relative_change is not None:
            numbered = re.match(r".+?\d+(?=[._])", tensor.name)
            layer = numbered[0] if numbered else tensor.name.rpartition(".")[0] or tensor.name
            layer = tensor.name if layer.isdigit() else layer
            changes.setdefault(layer, []).append(tensor.relative_change)
    names = sorted(changes, key=natural_key)
    size = -(-len(names) // MOST_LAYERS) or 1
    rows = []
    for at in range(0, len(names), size):
        group = names[at : at + size]
        values = [value for name in group for value in changes[name]]
        label = group[0] if len(group) == 1 else f"{group[0]} and {len(group) - 1} more"
        rows.append((label, math.sqrt(sum(value**2 for value in values) / len(values))))
    largest = max((value for _, value in rows), default=0)
    return [(label, value, value / largest) for label, value in rows] if largest else []
