import os
from typing import Unpack

from emacli.api.calls import allocating, call
from emacli.api.pipeline import Run, write_series
from emacli.engine.ranks import joined
from emacli.options import AverageOptions, PathLike, Paths, Progress, checked, flag, paths
from emacli.outputs.destinations import expand
from emacli.plan.coefficients import weigh
from emacli.plan.method import parse_method
from emacli.report.files import write_report
from emacli.report.schema import Report
from emacli.report.sets import command_line
from emacli.series.load import load_series
from emacli.series.select import select


def average(
    inputs: Paths, output: PathLike, *, progress: Progress | None = None, **options: Unpack[AverageOptions]
) -> Report:
    """Average checkpoints into `output`.

    `inputs` are files, folders, glob patterns or URLs. Each option is the flag of the same name. With several values
    for the method, `{}` in `output` stands for each. Raises `EmacliError` for a refusal.
    """
    given, sources, target = checked(options, AverageOptions), paths(inputs), os.fspath(output)
    with call():
        run = Run("average", command_line("average", sources, given, target), given, progress)
        method = parse_method(given)
        labels = [setting.label or method.name for setting in method.settings]
        destinations = expand(target, labels, f"{flag(method.name)} {given.get(method.name)}")
        with joined("distributed" in given) as run.team:
            with allocating():
                series = select(load_series(sources, given, run.notes), given, run.notes)
            report = write_series(run, series, method, weigh(series, method, given, run.notes), destinations)
        if run.team.rank == 0:
            write_report(report, given.get("report"))
    return report
