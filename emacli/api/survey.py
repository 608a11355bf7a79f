"""The parts of `inspect` that need the planner or the engine: a series, and `--stats`."""

import numpy as np

from emacli import dtypes
from emacli.conventions.contents import Contents, describe
from emacli.engine.arithmetic import Stat
from emacli.engine.devices import cpu_machine
from emacli.engine.ranks import Team
from emacli.engine.sinks import Sink
from emacli.engine.stream import stream
from emacli.errors import EmacliError
from emacli.notes import Notes
from emacli.options import AverageOptions, Globs, Progress, checked, globs
from emacli.plan.jobs import make_jobs
from emacli.plan.plan import Plan
from emacli.plan.tensors import copied_entries, plan_entries
from emacli.profiles.schedules import Floats
from emacli.records import Weight
from emacli.report.build import root
from emacli.report.schema import CheckpointInfo, Member, SeriesInfo
from emacli.report.sets import command_line
from emacli.series.clock import set_steps
from emacli.series.discover import Found
from emacli.series.load import order_series
from emacli.series.saves import Library, Save
from emacli.series.table import Table
from emacli.storage.places import Place


def survey(
    paths: list[str | Place], found: list[Found], source: str | None, frozen: Globs | None, notes: Notes
) -> tuple[Contents, SeriesInfo]:
    """The series as `average` would see it. What would stop `average` is listed, and does not stop this."""
    options = checked({"source": source, "frozen": frozen}, AverageOptions)
    library = Library(options, notes)
    problems: list[str] = []
    try:
        saves = library.read(found)
    except EmacliError:
        saves = _readable(library, found, problems)
    if not saves:
        return describe(found[-1].place, globs(frozen)), SeriesInfo("unknown", [], problems, None)
    try:
        series = order_series(saves, found, library, options, notes)
        saves, clock = series.saves, series.clock
        for input in {input.table.layout: input for input in series.inputs[:-1]}.values():
            try:
                plan_entries([input, series.inputs[-1]], (), options, notes)
            except EmacliError as error:
                problems.append(str(error))
        if not problems:
            plan_entries(series.inputs, (), options, notes)
    except EmacliError as error:
        problems.append(str(error))
        clock = set_steps(saves, None)
        saves.sort(key=lambda save: (save.step is None, save.step))
    members = [
        Member(str(save), save.step, _gap(before, save), [input.name for input in save.inputs])
        for before, save in zip([None, *saves], saves, strict=False)
    ]
    command = None if problems else command_line("average", paths, options, "average.safetensors")
    return library.contents(saves[-1]), SeriesInfo(str(clock), members, problems, command)


def _readable(library: Library, found: list[Found], problems: list[str]) -> list[Save]:
    saves = []
    for position, item in enumerate(found):
        try:
            (save,) = library.read([Found(item.place)])
            save.found, save.positions = item, [position]
            saves.append(save)
        except EmacliError as error:
            problems.append(str(error))
    return saves


def _gap(before: Save | None, save: Save) -> int | None:
    return None if before is None or before.step is None or save.step is None else save.step - before.step


def measure(contents: Contents, info: CheckpointInfo, progress: Progress | None) -> None:
    """Fill in norms, non-finite counts and each average's distance to the raw weights."""
    raw = contents.named("raw")
    for weights, summary in zip(contents.sets, info.sets, strict=True):
        floats = {name: tensor for name, tensor in weights.tensors.items() if tensor.dtype.averages}
        base = raw.tensors if raw and weights.is_average and not weights.problem else {}
        twins = {
            name: base[name] if name in base and base[name].dtype.kind == tensor.dtype.kind else tensor
            for name, tensor in floats.items()
        }
        if not floats:
            continue
        stats = _stream_stats([twins, floats] if base else [floats], progress)
        totals = np.sum(list({id(row): row for row in stats.values()}.values()), axis=0)
        summary.norm, summary.non_finite = root(totals[Stat.NEWEST]), int(totals[Stat.NON_FINITE])
        summary.distance_to_raw = root(totals[Stat.DISTANCE]) if base else None
        for tensor in info.tensors:
            if tensor.set == weights.name and tensor.name in stats:
                row = stats[tensor.name]
                tensor.norm, tensor.non_finite = root(row[Stat.NEWEST]), int(row[Stat.NON_FINITE])


def _stream_stats(sets: list[dict[str, Weight]], progress: Progress | None) -> dict[str, Floats]:
    """Run the engine with no output. The "result" is the first set, and the statistics compare it with the last."""
    tables = [Table(tensors) for tensors in sets]
    entries = copied_entries(tables[-1], dtypes.FLOAT32)
    for entry in entries:
        own = entry.table.layout.dtypes[entry.row]
        entry.action, entry.dtype = "average", own if own.real.size == 8 else entry.dtype
    plan = Plan(entries, make_jobs(entries, tables, np.eye(1, len(tables))), [], [], [])
    rows = stream(plan, Sink(), cpu_machine(plan, None, Team()), Team(), progress, strict=False).stats[:, 0]
    return {name: row for entry, row in zip(entries, rows, strict=True) for name in entry.names}
