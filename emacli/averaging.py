from typing import Unpack

from emacli.pipeline.calls import call, paths
from emacli.pipeline.run import Run, write_average
from emacli.plan.coefficients import weigh
from emacli.recognise.series import load_series
from emacli.report.files import write_report
from emacli.report.schema import Report
from emacli.report.sets import command_line
from emacli.settings.options import AverageOptions, Output, Paths, Progress, checked
from emacli.settings.parse import parse_settings


def average(
    inputs: Paths, output: Output, *, progress: Progress | None = None, **options: Unpack[AverageOptions]
) -> Report:
    """Average checkpoints into `output`.

    `inputs` are files, folders, glob patterns, URLs or state dicts. `output` is a path, a module or state dict to fill
    in place, or an empty dict. Each option is the flag of the same name. With several values for the method, `{}` in
    the path stands for each. Raises `EmacliError` for a refusal.

        emacli.average("run", "ema.safetensors", decay=0.999)
        emacli.average("run", model, last=5)
    """
    with call():
        given, sources = checked(options, AverageOptions), paths(inputs)
        settings = parse_settings(given)
        run = Run("average", command_line("average", sources, given, output), settings, progress)
        with run.writing(output, *run.labels()) as destinations:
            series = load_series(sources, settings, run.purpose(output), run.notes)
            manifest = series.manifest(series.select(settings.selection))
            report = write_average(run, manifest, weigh(manifest, settings, run.notes), destinations)
        if run.team.rank == 0:
            write_report(report, settings.writing.report)
    return report
