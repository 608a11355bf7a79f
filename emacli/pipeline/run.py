"""Plan, stream and report, from a manifest. Every command that writes goes through here."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from emacli.base.answers import Change
from emacli.base.errors import EmacliError, RequestError, UsageError
from emacli.base.memo import Memo
from emacli.base.notes import Notes
from emacli.base.spelling import option
from emacli.base.text import counted, listing
from emacli.base.threads import one_blas_thread
from emacli.engine.arithmetic import Tally
from emacli.engine.ranks import Team, joined
from emacli.engine.run import Engine
from emacli.engine.sinks.publish import publish
from emacli.manifest import Manifest, Model
from emacli.pipeline.agreement import agreed_weighing
from emacli.pipeline.calls import is_in_memory, path_text
from emacli.plan.coefficients import Weighing
from emacli.plan.destinations import Destination, expand
from emacli.plan.lora.adapter import adapters_of
from emacli.plan.lora.choice import reason_for_product
from emacli.plan.plan import Plan, make_plan
from emacli.plan.recipe import recipes
from emacli.plan.tensors import Entry, copied_entries, plan_entries
from emacli.report.build import input_infos, output_infos
from emacli.report.combining import combined
from emacli.report.contents import Contents
from emacli.report.schema import Report
from emacli.settings.options import Progress
from emacli.settings.parse import Settings
from emacli.version import __version__

if TYPE_CHECKING:
    from emacli.formats.live_output import LiveOutput
    from emacli.plan.lora.product import Product

    Destinations = list[Destination] | LiveOutput


@dataclass
class Run:
    """One call of a command."""

    command: str
    command_line: str
    settings: Settings
    progress: Progress | None = None
    team: Team = field(default_factory=Team)
    notes: Notes = field(default_factory=Notes)
    memo: Memo = field(default_factory=Memo)  # a loaded run's outlives the call
    started: float = field(default_factory=time.perf_counter)

    def purpose(self, output: object) -> Literal["file", "folder", "bundle"]:
        """How much of a save the output can hold."""
        if is_in_memory(output):
            return "file"
        is_folder = Destination.parse(path_text(output).replace("{}", "0")).kind == "folder"
        if self.settings.writing.format and not is_folder:
            folder = Change("write a folder", output=os.path.splitext(path_text(output))[0] + "/")
            raise UsageError(
                f"{option('format', 'dcp')} writes a folder, so {option('output')} needs no suffix, or a final /",
                folder,
            )
        return "bundle" if self.settings.writing.bundle else "folder" if is_folder else "file"

    @contextmanager
    def writing(self, output: object, labels: list[str], what: str) -> Iterator["Destinations"]:
        """Where the results go, one per label. Meanwhile `team` is the ranks that share the work."""
        if is_in_memory(output):
            from emacli.pipeline.live import opened

            with opened(output, len(labels), self.settings) as (live, self.team):
                yield live
        else:
            destinations = expand(path_text(output), labels, what)
            with joined(self.settings.running.distributed) as self.team:
                yield destinations

    @property
    def engine(self) -> Engine:
        running = self.settings.running
        return Engine(running.device, running.threads, self.team, self.notes, self.progress)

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


def write_average(run: Run, manifest: Manifest, weighing: Weighing, destinations: "Destinations") -> Report:
    weighing = agreed_weighing(run.team, weighing, run.settings)
    model = weighing.inputs[-1].model
    if reason := _reason_for_product(run, manifest, weighing):
        return _write_products(run, manifest, weighing, model, reason, destinations)
    entries = partial(plan_entries, weighing.inputs, model.buffers, run.settings.tensors)
    return _write(run, manifest, weighing, model, entries, destinations)


def _reason_for_product(run: Run, manifest: Manifest, weighing: Weighing) -> str | None:
    settings, inputs = run.settings, weighing.inputs
    adapters = run.memo.get(("adapters", inputs), run.notes, lambda _: adapters_of(inputs))
    total = None if settings.method.is_timed else round(weighing.coefficients[0].sum(), 9)
    key = ("product", inputs, weighing.read, total, settings.tensors)
    return run.memo.get(key, run.notes, lambda _: reason_for_product(adapters, manifest, weighing, settings))


def _write_products(
    run: Run, manifest: Manifest, weighing: Weighing, model: Model, reason: str, destinations: "Destinations"
) -> Report:
    """The outputs of a sweep differ in their factors, and may in their ranks, so each has a plan of its own."""
    from emacli.plan.lora.product import plan_product

    settings, reports = run.settings, []
    for destination in destinations if isinstance(destinations, list) and not settings.writing.dry_run else ():
        destination.check(settings.writing.force, manifest.protected)  # before the first is written
    for k, setting in enumerate(settings.method.settings):
        own = replace(run, settings=replace(settings, method=replace(settings.method, settings=[setting])))
        one = slice(k, k + 1)
        fits, statistics = weighing.fits and weighing.fits[one], weighing.statistics[one]
        row = replace(weighing, coefficients=weighing.coefficients[one], fits=fits, own_statistics=statistics)
        target = destinations[one] if isinstance(destinations, list) else destinations
        reports.append(
            _write_product(own, manifest, row, plan_product(row, model, reason, own.settings, run.notes), target)
        )
    return combined(reports)


def _write_product(
    run: Run, manifest: Manifest, weighing: Weighing, product: "Product", destinations: "Destinations"
) -> Report:
    from emacli.plan.lora.product import describe_losses

    if run.team.size > 1 and run.settings.tensors.lora_rank and isinstance(destinations, list):
        alone = replace(run, team=Team())  # an SVD has other bits on each kind of CPU
        return run.team.from_first(lambda: _write_product(alone, manifest, weighing, product, destinations))
    with one_blas_thread():  # the engine's threads share out the modules, and the bits stay the same
        once = replace(run, memo=Memo())  # these entries hold only for these coefficients
        report = _write(once, manifest, weighing, product.model, lambda _: product.entries, destinations)
    (output,) = report.outputs
    for tensor in output.tensors:
        if tensor.name in product.table.layout.rows and tensor.shape:  # the engine only copied what was computed
            tensor.action = "average"
    if losses := {key: loss for own in run.team.exchange(product.losses) for key, loss in own.items()}:
        run.notes.note(f"{output.path}: {describe_losses(losses, run.settings.tensors.lora_rank or 0)}")
    return report


def write_copy(run: Run, manifest: Manifest, destinations: "Destinations") -> Report:
    """The manifest's one snapshot, bit for bit."""
    (snapshot,) = manifest.snapshots
    entries = copied_entries(snapshot.table, run.settings.tensors.dtype)
    return _write(run, manifest, Weighing.alone(snapshot), snapshot.model, lambda _: entries, destinations)


def _write(
    run: Run,
    manifest: Manifest,
    weighing: Weighing,
    model: Model,
    plan_tensors: Callable[[Notes], list[Entry]],
    destinations: "Destinations",
) -> Report:
    def make_entries(notes: Notes) -> list[Entry]:
        entries, weights = plan_tensors(notes), model.weights
        if weights.stored and (filled := [name for name in weights.tensors if name not in weights.stored]):
            count = counted(len(filled), "tensor")
            notes.note(f"{count} that the EMA does not track came from the raw weights: {listing(filled, 3)}")
        return entries

    settings, tally, device = run.settings, None, None
    if isinstance(destinations, list):
        made = recipes(settings, weighing, manifest.clock)
        plan = make_plan(make_entries(run.notes), weighing, model, destinations, made, settings, run.notes)
        contents, outputs = Contents(plan.entries, model), plan.paths_and_sizes
        if settings.writing.dry_run:
            _try_destinations(run, manifest, destinations)
        else:
            tally, device = publish(plan, manifest.protected, settings.writing.force, run.engine)
    else:
        from emacli.pipeline import live

        prepared = live.prepare(make_entries, weighing, model, destinations, settings, run.memo, run.notes)
        plan = prepared.plan.reweighed(weighing)
        contents, outputs = prepared.contents, [(destinations.name, prepared.size)]
        run.team.agree(plan.digest)
        if not settings.writing.dry_run:
            tally, device = live.fill(prepared, plan, weighing.read, destinations, run.engine)
    return make_report(run, manifest, weighing, contents, plan, outputs, tally, device)


def _try_destinations(run: Run, manifest: Manifest, destinations: Sequence[Destination]) -> None:
    for destination in destinations:
        try:
            destination.check(run.settings.writing.force, manifest.protected)
        except (EmacliError, PermissionError, RequestError) as refusal:
            run.notes.warn(f"a real run would stop here. {refusal}")


def make_report(
    run: Run,
    manifest: Manifest,
    weighing: Weighing,
    contents: Contents,
    plan: Plan,
    outputs: list[tuple[str, int]],
    tally: Tally | None,
    device: str | None,
) -> Report:
    return Report(
        **run.header,
        dry_run=device is None,
        trainer=contents.trainer,
        clock=str(manifest.clock),
        clock_unit=manifest.clock.unit,
        sets=contents.sets(),
        inputs=input_infos(weighing, tally, run.notes),
        outputs=output_infos(plan, outputs, weighing, run.settings.method, contents, tally, run.notes),
        device=device,
        bytes_read=plan.bytes_to_read,
        seconds=round(time.perf_counter() - run.started, 3),
        left_out=[*manifest.left_out, *contents.left_out],
    )
