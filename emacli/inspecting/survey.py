"""The parts of `inspect` that need the planner or the engine: a series, and `--stats`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from emacli.base.errors import EmacliError
from emacli.base.notes import Notes
from emacli.engine.arithmetic import Stat
from emacli.engine.devices import cpu_machine
from emacli.engine.ranks import Team
from emacli.engine.sinks import Sink
from emacli.engine.stream import stream
from emacli.inputs.reader import Reader
from emacli.inputs.series import Series, as_series
from emacli.manifest import Snapshot, WeightSet
from emacli.plan.coefficients import weigh
from emacli.plan.jobs import make_jobs
from emacli.plan.lora.adapter import adapters_of
from emacli.plan.lora.choice import reason_for_product
from emacli.plan.plan import Plan
from emacli.plan.tensors import copied_entries, plan_entries
from emacli.posthoc.stored import name_of
from emacli.profiles.schedules import Floats
from emacli.recognise.counters import read_counters
from emacli.recognise.description import Description
from emacli.recognise.explanation import Explanation
from emacli.recognise.series import scan
from emacli.recognise.steps import with_steps
from emacli.report.build import root
from emacli.report.schema import CheckpointInfo, Member, SeriesInfo, StoredAverage
from emacli.report.sets import command_line
from emacli.settings.options import Progress
from emacli.settings.parse import parse_settings
from emacli.settings.records import Given
from emacli.storage.places import Place
from emacli.tensors import dtypes
from emacli.tensors.records import Weight
from emacli.tensors.table import Table


def survey(paths: Sequence[str | Place], given: Given, explanation: Explanation) -> tuple[Description, SeriesInfo]:
    """The series as `average` would see it. What would stop `average` is listed, and does not stop this."""
    reader = Reader(parse_settings(given), "file")
    members, _, typed = scan(paths, reader, explanation)
    refusals = [member.refusal for member in members if member.refusal]
    members = [member for member in members if not member.is_unreadable]
    if not members:
        raise refusals[0]
    problems, averages = list(map(str, refusals[:5])), []
    try:
        series = as_series(members, typed, reader, explanation)
        members, clock = series.members, series.clock
        problems += [] if any(member.refusal for member in members) else _problems(series)
        averages = [] if refusals or clock.origin == "position" else _stored_averages(series)
    except EmacliError as error:
        problems.append(str(error))
        timing, _ = read_counters([member.stamp for member in members], None)
        members, clock = with_steps(members, timing.steps), timing.clock
        members.sort(key=lambda member: (member.step is None, member.step))
    steps = [member.step for member in members]
    gaps = [None if None in (a, b) else (b or 0) - (a or 0) for a, b in zip([None, *steps], steps, strict=False)]
    shown = [
        Member(str(m), m.step, gap, [t.weights.name for t in m.terms]) for m, gap in zip(members, gaps, strict=True)
    ]
    command = None if problems else command_line("average", paths, given, "average.safetensors")
    return reader.description(members[-1]), SeriesInfo(str(clock), shown, problems, command, averages)


def _stored_averages(series: Series) -> list[StoredAverage]:
    """As `--stored-decay auto` would take them."""
    averages, infos = series.averages(series.members), []
    for track in averages.tracks:
        profile = averages.find(track)
        if profile is None:
            infos.append(StoredAverage(name_of(track), None, None, None))
            continue
        averages.record(track, profile, series.explanation)
        if averages.is_checked and (contradiction := averages.contradiction(track, profile)):
            series.explanation.notes.warn(str(contradiction))
        decay = profile.schedule.rate and round(math.exp(-profile.schedule.rate), 15)
        infos.append(StoredAverage(name_of(track), averages.describe(profile), profile.origin, decay))
    return infos


def _problems(series: Series) -> list[str]:
    settings, notes, problems = series.reader.settings, series.explanation.notes, []
    manifest = series.manifest(series.members)
    inputs = list(manifest.snapshots)
    series.explanation.left_out += [own for own in inputs[-1].model.left_out if own.is_weights]
    unlike = {input.table.layout: input for input in inputs[:-1] if input.table.layout is not inputs[-1].table.layout}

    def plan(own: list[Snapshot]) -> None:
        weighing = weigh(replace(manifest, snapshots=tuple(own)), settings, Notes())
        if not reason_for_product(adapters_of(weighing.inputs), manifest, weighing, settings):
            plan_entries(own, (), settings.tensors, notes)

    groups = [[input, inputs[-1]] for input in unlike.values()] or [inputs]
    checks: list[Callable[[], object]] = [*(partial(plan, group) for group in groups), series.check_order]
    for check in checks:
        try:
            check()
        except EmacliError as error:
            problems.append(str(error))
    return problems


def measure(sets: Sequence[WeightSet], info: CheckpointInfo, progress: Progress | None) -> None:
    """Fill in norms, non-finite counts and each average's distance to the raw weights."""
    raw = next((weights for weights in sets if weights.name == "raw"), None)
    for weights, summary in zip(sets, info.sets, strict=True):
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
