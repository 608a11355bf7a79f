from dataclasses import replace
from typing import Unpack

from emacli.pipeline.calls import call, paths
from emacli.pipeline.run import Run, write_average
from emacli.plan.coefficients import weigh
from emacli.recognise.discover import with_load_options
from emacli.recognise.inputs import open_series
from emacli.report.combining import combined
from emacli.report.files import check_report, write_report
from emacli.report.schema import Report
from emacli.report.sets import command_line
from emacli.settings.options import AverageOptions, Output, Paths, Progress, checked
from emacli.settings.sweeps import variants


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
    with call():
        sources = paths(inputs)
        given = with_load_options(sources, checked(options, AverageOptions))
        sweep = variants(given)
        settings, labels = sweep[0].settings, [label for variant in sweep for label in variant.labels()]
        run = Run("average", command_line("average", sources, given, output), settings, progress)
        check_report(settings.writing.report)
        with run.writing(output, labels, "the sweep") as destinations:
            series = open_series(sources, settings, run.purpose(output), run.notes)
            manifests = [series.manifest(series.select(own.settings.selection)) for own in sweep]
            weighings = [weigh(m, own.settings, run.notes) for m, own in zip(manifests, sweep, strict=True)]
            on_disk, each = destinations if isinstance(destinations, list) else [], len(labels) // len(sweep)
            for destination in on_disk[each:] if not settings.writing.dry_run else ():  # before the first is written
                destination.check(settings.writing.force, series.protected)
            reports = [
                write_average(
                    replace(run, settings=own.settings), manifest, weighing, on_disk[n * each :][:each] or destinations
                )
                for n, (own, manifest, weighing) in enumerate(zip(sweep, manifests, weighings, strict=True))
            ]
        report = combined(reports)
        if run.team.rank == 0:
            write_report(report, settings.writing.report)
    return report
