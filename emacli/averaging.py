from dataclasses import replace
from typing import TYPE_CHECKING, Unpack

from emacli.base.notes import Notes
from emacli.inputs.opening import open_series
from emacli.manifest import Manifest
from emacli.pipeline.calls import call, paths
from emacli.pipeline.run import Run, write_average
from emacli.plan.coefficients import weigh
from emacli.plan.destinations import Destination
from emacli.recognise.discover import Discovered, with_load_options
from emacli.report.combining import combined
from emacli.report.files import check_report, write_report
from emacli.report.schema import Report
from emacli.report.sets import command_line
from emacli.settings.options import AverageOptions, Output, Paths, Progress, checked
from emacli.settings.sweeps import Variant, variants
from emacli.storage.places import Place

if TYPE_CHECKING:
    from emacli.formats.live_output import LiveOutput
    from emacli.recognise.members import Purpose


def average(
    inputs: Paths, output: Output, *, progress: Progress | None = None, **options: Unpack[AverageOptions]
) -> Report:
    """Average checkpoints into `output`.

    `inputs` are files, folders, glob patterns, URLs or state dicts. `output` is a path, a module or state dict to fill
    in place, or an empty dict. Each option is the flag of the same name. With several values for the method or for
    `last`, `{}` in the path stands for each. Raises `EmacliError` for a refusal.

        emacli.average("run", "ema.safetensors", decay=0.999)
        emacli.average("run", model, last=5)
    """
    with call() as current:
        sources = paths(inputs)
        given = with_load_options(sources, checked(options, AverageOptions))
        current.remember("average", sources, output, given, progress=progress)
        sweep = variants(given)
        run = Run("average", command_line("average", sources, given, output), sweep[0].settings, progress)
        check_report(run.settings.writing.report)
        labels = [label for variant in sweep for label in variant.labels()]
        with run.writing(output, labels, "the sweep") as destinations:
            if isinstance(destinations, list):
                report = _average_to_files(run, sources, sweep, run.purpose(output), destinations)
            else:
                report = _average_in_memory(run, sources, destinations)
        if run.team.rank == 0:
            write_report(report, run.settings.writing.report)
    return report


def _average_to_files(
    run: Run, sources: list[str | Place], sweep: list[Variant], purpose: "Purpose", destinations: list[Destination]
) -> Report:
    """Each variant of the sweep is one pass over the inputs, and has an equal share of the destinations."""
    series = open_series(sources, run.settings, purpose, run.notes)
    manifests = [series.manifest(series.select(variant.settings.selection)) for variant in sweep]
    weighings = [weigh(m, variant.settings, run.notes) for m, variant in zip(manifests, sweep, strict=True)]
    each = len(destinations) // len(sweep)
    if not run.settings.writing.dry_run:
        for destination in destinations[each:]:  # before the first is written
            destination.check(run.settings.writing.force, series.protected)
    reports = []
    for n, (variant, manifest, weighing) in enumerate(zip(sweep, manifests, weighings, strict=True)):
        share = destinations[n * each : (n + 1) * each]
        reports.append(write_average(replace(run, settings=variant.settings), manifest, weighing, share))
    return combined(reports)


def _average_in_memory(run: Run, sources: list[str | Place], output: "LiveOutput") -> Report:
    """A loaded run keeps what was prepared, so that a call with other coefficients only weighs and sums."""
    settings, method = run.settings, run.settings.method
    if len(sources) == 1 and isinstance(sources[0], Discovered):
        run.memo = sources[0].memo

    def recognise(notes: Notes) -> Manifest:
        series = open_series(sources, settings, "file", notes)
        return series.manifest(series.select(settings.selection, hints=run.notes))

    any_values = replace(method, settings=[], coefficients=(0,) * len(method.coefficients))
    key = ("manifest", any_values, settings.reading, settings.selection, settings.tensors, settings.writing)
    manifest = run.memo.get(key, run.notes, recognise)
    return write_average(run, manifest, weigh(manifest, settings, run.notes), output)
