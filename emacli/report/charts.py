"""Geometry for the page's charts. The template draws them, and escapes every label."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

WIDTH, HEIGHT = 520, 250
LEFT, RIGHT, TOP, BOTTOM = 52, 14, 10, 40
COLOURS = 8


@dataclass
class Trace:
    label: str
    xs: Sequence[float]
    ys: Sequence[float]
    style: Literal["line", "dashed", "marked", "bars", "flag"] = "line"
    colour: int = 0
    tips: Sequence[str] = ()
    points: list[tuple[float, float]] = field(default_factory=list)


@dataclass
class Chart:
    title: str
    caption: str
    x_label: str
    traces: list[Trace]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    baseline: float
    bar_width: float


def chart(
    title: str, caption: str, x_label: str, traces: list[Trace], from_zero: bool = True, log_x: bool = False
) -> Chart:
    traces = [trace for trace in traces if trace.xs]
    scale = math.log10 if log_x else float
    xs = sorted({scale(x) for trace in traces for x in trace.xs})
    ys = [y for trace in traces for y in trace.ys] + [0.0] * from_zero
    gap = min((b - a for a, b in itertools.pairwise(xs)), default=1.0)
    margin = max(gap * 0.6 * any(trace.style == "bars" for trace in traces), (xs[-1] - xs[0] or 1) * 0.02)
    left, right = xs[0] - margin, xs[-1] + margin
    room = (max(ys) - min(ys) or abs(ys[0]) or 1) * 0.06
    low, high = min(ys) - room * (min(ys) != 0), max(ys) + room

    def across(x: float) -> float:
        return round(LEFT + (x - left) / (right - left) * (WIDTH - LEFT - RIGHT), 1)

    def up(y: float) -> float:
        return round(HEIGHT - BOTTOM - (y - low) / (high - low) * (HEIGHT - TOP - BOTTOM), 1)

    for trace in traces:
        trace.points = [(across(scale(x)), up(y)) for x, y in zip(trace.xs, trace.ys, strict=True)]
    x_ticks = [(across(x), short(10**x if log_x else x)) for x in _ticks(left, right, all(x.is_integer() for x in xs))]
    y_ticks = [(up(y), short(y)) for y in _ticks(low, high, False)]
    width = min(28.0, max(1.0, 0.8 * gap / (right - left) * (WIDTH - LEFT - RIGHT)))
    return Chart(title, caption, x_label, traces, x_ticks, y_ticks, up(0), round(width, 1))


def _ticks(low: float, high: float, whole: bool) -> list[float]:
    rough = (high - low) / 6
    step = next(s for factor in (1, 2, 5, 10) if (s := factor * 10.0 ** math.floor(math.log10(rough))) >= rough)
    step = max(step, 1) if whole else step
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def short(value: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size * (10 if suffix == "k" else 1):
            return f"{value / size:.6g}{suffix}"
    return f"{value:.6g}"
