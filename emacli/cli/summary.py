"""The terminal summary of an average or an extraction."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from emacli.base.text import byte_size, counted, listing, shared_folders
from emacli.cli.terminal import Cell, Styled, bar, fields, glyph, line, print_json, remarks, table, width
from emacli.report.schema import InputInfo, OutputInfo, Report

MOST_ROWS = 16


def show(report: Report, json: bool, quiet: bool) -> None:
    if json:
        print_json(report)
    elif not quiet:
        summarise(report)
    remarks(report, quiet)


def summarise(report: Report) -> None:
    extracting = report.command == "extract-ema"
    for output in report.outputs if extracting else report.outputs[:1]:
        target = output.path if extracting or len(report.outputs) == 1 else counted(len(report.outputs), "output")
        size = output.bytes if extracting else sum(each.bytes for each in report.outputs)
        line(
            Styled("Would write " if report.dry_run else "Wrote ", "good"),
            Styled(target, "bold"),
            f" ({byte_size(size)})",
        )
    output = report.outputs[-1]
    actions = Counter(tensor.action for tensor in output.tensors)
    done = [
        f"{actions[action]:,} {word}"
        for action, word in (("average", "averaged"), ("copy", "copied"))
        if actions[action]
    ]
    speed = f"{byte_size(report.bytes_read)} in {report.seconds:.2f} s on {report.device}"
    fields(
        ("method", None if extracting else _method(report)),
        ("weights", _weights(report)),
        ("clock", report.clock if len(report.inputs) > 1 and not extracting else None),
        ("tensors", ", ".join(done)),
        ("left out", listing((own.subject for own in report.left_out if own.is_weights), 8)),
        ("result", _result(output) if len(report.outputs) == 1 and len(report.inputs) > 1 else None),
        ("to read", byte_size(report.bytes_read)) if report.dry_run else ("read", speed),
    )
    if extracting:
        return
    if len(report.outputs) > 1:
        line()
        rows = [
            [
                o.label,
                str(sum(map(bool, o.coefficients))),
                f"{o.coefficients[-1]:.1%}",
                _number(o.fit_error),
                _number(o.statistics.distance if o.statistics else None),
                o.path,
            ]
            for o in report.outputs
        ]
        table(["method", ">inputs", ">newest", ">fit error", ">distance", "output"], rows, elastic=5)
    elif len(report.inputs) > 1:
        line()
        _shares(report)


def _method(report: Report) -> str:
    output = report.outputs[0]
    fit = f", fit error {output.fit_error:.2g}" if output.fit_error is not None and len(report.outputs) == 1 else ""
    if len(report.inputs) == 1:
        return "conversion of one input"
    name = output.label if len(report.outputs) == 1 else "a sweep"
    return f"{name}, over {counted(len(report.inputs), 'input')}{fit}"


def _weights(report: Report) -> str:
    swapped = {weights.name for weights in report.sets if weights.swapped}
    parts = [
        name
        + ("" if location in (name, ".") else f" at {location}")
        + (" (the trainer swaps them)" if name in swapped else "")
        for name, location in {input.set: input.location for input in report.inputs}.items()
    ]
    return "; ".join(parts) + (f", saved by {report.trainer}" if report.trainer else "")


def _result(output: OutputInfo) -> str | None:
    stats = output.statistics
    if stats is None:
        return None
    relative = f" ({stats.distance / stats.newest_norm:.2%})" if stats.newest_norm else ""
    return f"norm {stats.norm:.4g}, {stats.distance:.3g} from the newest input{relative}"


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def _shares(report: Report) -> None:
    """A long series is shown in stretches of equal length. An outlier's stretch is marked."""
    inputs, shares = report.inputs, report.outputs[0].coefficients
    # The terms of a recorded interval cancel in part, so only their sum says something.
    is_recording = inputs[0].format == "recording"
    starts = [i for i, own in enumerate(inputs) if not is_recording or own.set in ("base", "mean")] or [0]
    size = -(-len(starts) // MOST_ROWS)
    cuts = sorted({0, *starts[::-1][size - 1 :: size], len(inputs)})
    groups = [(inputs[start:end], sum(shares[start:end])) for start, end in pairwise(cuts)]
    largest = max(abs(share) for _, share in groups) or 1
    folder = shared_folders([input.path.split("/") for input in inputs])
    several_sets = len({input.set for input in inputs}) > 1
    rows: list[Sequence[Cell]] = []
    for group, share in groups:
        name = "/".join(group[0].path.split("/")[folder:]) + (f" {group[0].set}" if several_sets else "")
        name = name if len(group) == 1 else counted(len(group), "term" if is_recording else "input")
        label = Styled(name + " (outlier)", "warning") if any(input.outlier for input in group) else name
        measured = [input.distance for input in group if input.distance is not None]
        distance = "not read" if not any(i.read for i in group) else _number(max(measured)) if measured else ""
        drawn = bar(share / largest, min(40, max(8, width() - 64)))
        rows.append(
            [_steps(group), label, "" if report.dry_run and group[-1].read else distance, f"{share:.1%}", drawn]
        )
    heading = {"epochs": ">epoch", "checkpoints": ">position"}.get(report.clock_unit, ">step")
    table([heading, "input", "" if report.dry_run else ">distance", ">share", ""], rows, elastic=1)


def _steps(group: list[InputInfo]) -> str:
    first, last = group[0].step, group[-1].step
    return f"{first:,}" if first == last else f"{first:,}{glyph('–', '-')}{last:,}"
