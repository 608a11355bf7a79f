from typing import Unpack

from emacli.api.calls import allocating, call, paths
from emacli.api.pipeline import Run, write_series
from emacli.options import AverageOptions, Output, Paths, Progress, checked, flag
from emacli.plan.coefficients import weigh
from emacli.plan.method import parse_method
from emacli.report.files import write_report
from emacli.report.schema import Report
from emacli.report.sets import command_line
from emacli.series.load import load_series
from emacli.series.select import select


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
    given, sources = checked(options, AverageOptions), paths(inputs)
    with call():
        run = Run("average", command_line("average", sources, given, output), given, progress)
        method = parse_method(given)
        labels = [setting.label or method.name for setting in method.settings]
        with run.writing(output, labels, f"{flag(method.name)} {given.get(method.name)}") as destinations:
            with allocating():
                series = select(load_series(sources, given, run.notes), given, run.notes)
            report = write_series(run, series, method, weigh(series, method, given, run.notes), destinations)
        if run.team.rank == 0:
            write_report(report, given.get("report"))
    return report
