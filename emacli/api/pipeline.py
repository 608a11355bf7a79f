"""Plan, stream and report, for a series that is already loaded. Every command that writes goes through here."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from emacli import limits
from emacli.api.calls import allocating, is_in_memory, path_text
from emacli.engine.arithmetic import Tally
from emacli.engine.devices import check_device
from emacli.engine.ranks import Team, joined
from emacli.engine.run import Engine
from emacli.engine.sinks.publish import publish
from emacli.errors import EmacliError, UsageError
from emacli.notes import Notes
from emacli.options import AverageOptions, Progress
from emacli.outputs.destinations import Destination, expand
from emacli.plan.coefficients import Weighing
from emacli.plan.keys import check_key_options
from emacli.plan.method import Method
from emacli.plan.plan import Model, Plan, make_plan, shard_size
from emacli.plan.recipe import recipes
from emacli.plan.tensors import Entry, copied_entries, output_dtype, plan_entries
from emacli.report.build import input_infos, output_infos
from emacli.report.files import check_report
from emacli.report.schema import Report
from emacli.report.sets import set_info
from emacli.series.load import Series
from emacli.text import counted, listing
from emacli.version import __version__

if TYPE_CHECKING:
    from emacli.formats.live import LiveOutput

    Destinations = list[Destination] | LiveOutput


def check_usage(options: AverageOptions) -> None:
    """Bad usage is refused before any file is read."""
    check_device(options.get("device") or "auto")
    if (options.get("threads") or 0) > limits.THREADS:
        raise UsageError(f"--threads {options['threads']}: over the limit of {limits.THREADS:,}")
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

    @contextmanager
    def writing(self, output: object, labels: list[str], what: str) -> Iterator["Destinations"]:
        """Where the results go, one per label. Meanwhile `team` is the ranks that share the work."""
        if is_in_memory(output):
            from emacli.api.live import opened

            with opened(output, len(labels), self.options) as (live, self.team):
                yield live
        else:
            destinations = expand(path_text(output), labels, what)
            with joined("distributed" in self.options) as self.team:
                yield destinations

    @property
    def engine(self) -> Engine:
        options = self.options
        return Engine(options.get("device") or "auto", options.get("threads"), self.team, self.notes, self.progress)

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
    run: Run, series: Series, method: Method, weighing: Weighing, destinations: "Destinations", copy: bool = False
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
    if isinstance(destinations, list):
        plan, tally, device = _write_files(run, series, method, weighing, model, entries, destinations)
        outputs = plan.paths_and_sizes
    else:
        from emacli.api.live import write_live

        plan, tally, device = write_live(entries, weighing, model, destinations, options, run.engine)
        outputs = [(destinations.name, sum(entry.size for entry in plan.entries))]
    with allocating():
        return make_report(run, series, method, weighing, model, plan, outputs, tally, device)


def _write_files(
    run: Run,
    series: Series,
    method: Method,
    weighing: Weighing,
    model: Model,
    entries: list[Entry],
    destinations: list[Destination],
) -> tuple[Plan, Tally | None, str | None]:
    options = run.options
    with allocating():
        made = recipes(method, weighing, series.clock, options)
        plan = make_plan(entries, weighing, model, destinations, made, options, run.notes)
    if "dry_run" not in options:
        return plan, *publish(plan, series.library.files, "force" in options, run.engine)
    for destination in destinations:
        try:
            destination.check("force" in options, series.library.files)
        except EmacliError as refusal:
            run.notes.warn(f"a real run would stop here. {refusal}")
    return plan, None, None


def make_report(
    run: Run,
    series: Series,
    method: Method,
    weighing: Weighing,
    model: Model,
    plan: Plan,
    outputs: list[tuple[str, int]],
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
        outputs=output_infos(plan, outputs, weighing, method, model, tally, run.notes),
        device=device,
        bytes_read=plan.bytes_to_read,
        seconds=round(time.perf_counter() - run.started, 3),
    )
