import os
from collections.abc import Sequence
from typing import Any

import emacli
from emacli.base.text import byte_size, counted, listing
from emacli.cli.flags import INPUTS, JSON, Command, Option, flags_of
from emacli.cli.terminal import Cell, Styled, fields, line, print_json, progress_bar, remarks, table
from emacli.report.schema import CheckpointInfo, Inspection, SeriesInfo
from emacli.settings.options import AverageOptions
from emacli.tensors.records import lookup

EXAMPLES = (
    "emacli inspect last.ckpt",
    "emacli inspect last.ckpt --stats --tensors '*attn*'",
    "emacli inspect runs/my-run --explain",
)
OPTIONS = (
    Option("--tensors", metavar="GLOB", help="List the tensors; the glob is optional."),
    Option("--stats", help="Read the data for norms, NaNs and the EMA's distance."),
    Option("--explain", help="Give each decision's evidence, and all that was left out."),
    *flags_of(AverageOptions, "source", "frozen", "trainer", "step_from", "no_check", "report"),
    JSON,
)
SHOWN_MEMBERS = 12


def inspect(
    inputs: tuple[str, ...], tensors: str | None, stats: bool, explain: bool, json: bool, **options: Any
) -> None:
    """Show what a checkpoint, a series or an emacli output holds."""
    with progress_bar(False) as progress:
        result = emacli.inspect(inputs, tensors=tensors, stats=stats, explain=explain, progress=progress, **options)
    if json:
        print_json(result)
    else:
        if result.series:
            _series(result.series)
        _checkpoint(result.checkpoint, stats)
        if explain:
            _explanation(result)
        if suggestion := (result.series or result.checkpoint).next_command:
            line()
            line(Styled("Next: ", "good"), suggestion if len(suggestion) < 400 else "emacli average INPUT... -o OUTPUT")
    remarks(result, quiet=False)


def with_default_glob(arguments: list[str]) -> list[str]:
    """A bare `--tensors`, or one before the path, means all."""
    if "--tensors" not in arguments:
        return arguments
    after = arguments.index("--tensors") + 1
    following = arguments[after] if after < len(arguments) else "-"
    is_path = after == 2 and ("://" in following or os.path.exists(following))
    return [*arguments[:after], "*", *arguments[after:]] if following.startswith("-") or is_path else arguments


def _series(series: SeriesInfo) -> None:
    line(Styled(f"A series of {counted(len(series.members), 'checkpoint')}", "bold"))
    gaps = sorted({member.gap for member in series.members if member.gap is not None})
    fields(
        ("clock", series.clock),
        ("gaps", (gaps and (f"{gaps[0]:,}" + f" to {gaps[-1]:,}" * (len(gaps) > 1))) or None),
        *((own.set, own.profile or "its decay is not recorded, and was not measured") for own in series.averages),
    )
    rows: list[list[Cell]] = [[_whole(m.step), _whole(m.gap), ", ".join(m.sets), m.path] for m in series.members]
    if len(rows) > 2 * SHOWN_MEMBERS + 1:
        hidden = Styled(f"{len(rows) - 2 * SHOWN_MEMBERS:,} more; --json lists all", "dim")
        rows[SHOWN_MEMBERS:-SHOWN_MEMBERS] = [["", "", "", hidden]]
    line()
    table([">step", ">gap", "reads", "checkpoint"], rows, elastic=3)
    for problem in series.problems:
        line(Styled("Would stop average: ", "error"), problem)
    line()


def _checkpoint(info: CheckpointInfo, stats: bool) -> None:
    line(Styled(info.path, "bold"), f" ({info.format}, {byte_size(info.bytes)})")
    fields(
        ("trainer", info.trainer),
        ("step", _whole(info.step)),
        ("epoch", None if info.epoch is None else f"{info.epoch:g}"),
        ("metrics", listing((f"{name} {value:.5g}" for name, value in info.metrics.items()), 6)),
        ("besides", listing((f"{name} {byte_size(size)}" for name, size in info.other_bytes.items()), 4)),
        ("inert", listing(info.inert_classes, 3)),
    )
    if info.sets:
        line()
        rows: list[Sequence[Cell]] = [
            [
                Styled(s.name, "bold"),
                "top level" if s.location == "." else s.location,
                f"{s.parameters:,}",
                listing(s.dtypes, 2),
                byte_size(s.bytes),
            ]
            for s in info.sets
        ]
        table(["set", "location", ">parameters", "dtypes", ">size"], rows, elastic=1)
    else:
        line("  It holds no model weights.")
    for weights in info.sets:
        fields((weights.name + " ", "; ".join(weights.remarks())))
    if info.tensors:
        line()
        rows = [
            [t.set, t.name, "x".join(map(str, t.shape)) or "scalar", t.dtype]
            + ([] if not stats else ["", ""] if t.norm is None else [f"{t.norm:.5g}", _whole(t.non_finite)])
            for t in info.tensors
        ]
        table(["set", "tensor", "shape", "dtype", *[">norm", ">non-finite"] * stats], rows)
    if info.recipe:
        _recipe(info.recipe)


def _explanation(result: Inspection) -> None:
    subject = None
    for decision in sorted(result.decisions, key=lambda own: own.subject):
        if decision.subject != subject:
            line()
            line(Styled(f"Decisions on {(subject := decision.subject)}", "bold"))
        line(f"  {decision.question}: ", Styled(decision.answer, "bold"))
        line(
            Styled(f"    {decision.strength}: ", "dim"),
            decision.evidence,
            Styled(f"; override with {decision.flag}", "dim"),
        )
    reasons: dict[str, list[str]] = {}
    for own in result.left_out:
        reasons.setdefault(own.reason, []).append(own.subject)
    line()
    line(Styled("Left out" if reasons else "Nothing was left out", "bold"))
    for reason, subjects in reasons.items():
        line(f"  {reason}")
        for name in subjects:
            line(f"    {name}")


def _recipe(recipe: dict[str, Any]) -> None:
    inputs, options = recipe.get("inputs"), recipe.get("options")
    line()
    line(Styled(f"Recipe, by emacli {recipe.get('emacli')}", "bold"))
    fields(
        ("method", f"{recipe.get('method')} {'' if recipe.get('value') is None else recipe['value']}"),
        (
            "options",
            listing((f"{name}={value}" for name, value in options.items()), 20) if type(options) is dict else None,
        ),
    )
    columns = ("step", "coefficient", "set", "name")
    rows = [[lookup(input, column) for column in columns] for input in inputs] if type(inputs) is list else []
    cells = [
        ["" if cell is None else f"{cell:.6f}" if type(cell) is float else str(cell) for cell in row] for row in rows
    ]
    table([">step", ">coefficient", "set", "input"], cells, elastic=3)


def _whole(value: int | None) -> str:
    return "" if value is None else f"{value:,}"


command = Command(inspect, INPUTS, OPTIONS, EXAMPLES)
