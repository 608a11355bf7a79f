"""Plan, stream and report, for a series that is already loaded. Every command that writes goes through here."""

import time
from dataclasses import dataclass, field
from typing import Any

from emacli.api.calls import allocating
from emacli.engine.devices import check_device
from emacli.engine.publish import publish
from emacli.engine.ranks import Team
from emacli.engine.worker import Tally
from emacli.errors import EmacliError
from emacli.notes import Notes
from emacli.options import AverageOptions, Progress
from emacli.outputs.destinations import Destination
from emacli.plan.coefficients import Weighing
from emacli.plan.keys import check_key_options
from emacli.plan.method import Method
from emacli.plan.plan import Model, Plan, make_plan, shard_size
from emacli.plan.recipe import recipes
from emacli.plan.tensors import copied_entries, output_dtype, plan_entries
from emacli.report.build import input_infos, output_infos
from emacli.report.files import check_report
from emacli.report.schema import Report
from emacli.report.sets import set_info
from emacli.series.load import Series
from emacli.text import counted, listing
from emacli.version import __version__


def check_usage(options: AverageOptions) -> None:
    """Bad usage is refused before any file is read."""
    check_device(options.get("device") or "auto")
    check_key_options(options)
    output_dtype(options)
    shard_size(options)
    check_report(options.get("report"))


@dataclass
class Run:
    """One call of a command."""

    command: str
    command_line: str
    options: AverageOptions
    progress: Progress | None = None
    team: Team = field(default_factory=Team)
    notes: Notes = field(default_factory=Notes)
    started: float = field(default_factory=time.perf_counter)

    def __post_init__(self) -> None:
        check_usage(self.options)

    @property
    def header(self) -> dict[str, Any]:
        """The fields that every result has."""
        return {
            "emacli_version": __version__,
            "command": self.command,
            "command_line": self.command_line,
            "notes": self.notes.notes,
            "warnings": self.notes.warnings,
        }


def write_series(
    run: Run, series: Series, method: Method, weighing: Weighing, destinations: list[Destination], copy: bool = False
) -> Report:
    """Average the weighed inputs into each destination, or with `copy` write the one input as it is."""
    options, notes = run.options, run.notes
    with allocating():
        newest = weighing.inputs[-1]
        model = Model(series.library.contents(newest.save), series.library.weights(newest))
        weights = model.weights
        if weights.stored and (filled := [name for name in weights.tensors if name not in weights.stored]):
            count = counted(len(filled), "tensor")
            notes.note(f"{count} that the EMA does not track came from the raw weights: {listing(filled, 3)}")
        if copy:
            entries = copied_entries(newest.table, output_dtype(options))
        else:
            entries = plan_entries(weighing.inputs, weights.group.buffers, options, notes)
        made = recipes(method, weighing, series.clock, options)
        plan = make_plan(entries, weighing, model, destinations, made, options, notes)
    tally = device = None
    if "dry_run" in options:
        for destination in destinations:
            try:
                destination.check("force" in options, series.library.files)
            except EmacliError as refusal:
                notes.warn(f"a real run would stop here. {refusal}")
    else:
        tally, device = publish(plan, series.library.files, options, run.team, notes, run.progress)
    with allocating():
        return make_report(run, series, method, weighing, model, plan, tally, device)


def make_report(
    run: Run,
    series: Series,
    method: Method,
    weighing: Weighing,
    model: Model,
    plan: Plan,
    tally: Tally | None,
    device: str | None,
) -> Report:
    return Report(
        **run.header,
        dry_run=tally is None,
        trainer=model.contents.hints.trainer,
        clock=str(series.clock),
        clock_unit=series.clock.unit,
        sets=[set_info(model.contents, weights) for weights in model.contents.sets],
        inputs=input_infos(weighing, tally, run.notes),
        outputs=output_infos(plan, weighing, method, model, tally, run.notes),
        device=device,
        bytes_read=plan.bytes_to_read,
        seconds=round(time.perf_counter() - run.started, 3),
    )
