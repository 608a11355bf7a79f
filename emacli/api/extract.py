from dataclasses import replace
from typing import Unpack

from emacli.api.calls import allocating, call, paths
from emacli.api.pipeline import Run, write_series
from emacli.formats.files import stem
from emacli.options import ExtractOptions, Output, Paths, Progress, checked
from emacli.plan.coefficients import Weighing
from emacli.plan.method import Method, Setting
from emacli.report.files import write_report
from emacli.report.schema import Report
from emacli.report.sets import command_line
from emacli.series.clock import set_steps
from emacli.series.discover import discover
from emacli.series.load import Series
from emacli.series.saves import Library, Save
from emacli.text import listing

EXTRACT = Method("extract", [Setting()], [])


def extract_ema(
    inputs: Paths, output: Output, *, progress: Progress | None = None, **options: Unpack[ExtractOptions]
) -> Report:
    """Write each checkpoint's EMA as a state dict that its model loads, bit for bit.

    `output` is a path, a module or state dict to fill in place, or an empty dict. With several checkpoints, `{}` in the
    path stands for each one's name. Raises `EmacliError` if one has no EMA.
    """
    given, sources = checked(options, ExtractOptions), paths(inputs)
    with call():
        run = Run("extract-ema", command_line("extract-ema", sources, given, output), given, progress)
        library = Library(given, run.notes, default_source="ema")
        with allocating():
            saves = library.read(discover(sources, run.notes))
        saves = [save for save in saves if save.found.named or save.recipe is None] or saves
        with run.writing(output, _labels(saves), f"naming {len(saves)} checkpoints") as destinations:
            on_disk = destinations if isinstance(destinations, list) else []
            for destination in on_disk if "dry_run" not in given else ():
                destination.check("force" in given, library.files)
            reports = []
            for index, save in enumerate(saves):
                series, own = Series([save], set_steps([save], None), library), on_disk[index : index + 1]
                reports.append(
                    write_series(run, series, EXTRACT, Weighing.alone(save.inputs[0]), own or destinations, copy=True)
                )
        report = _combined(reports)
        averages = [f"{s.name} (at {s.location})" for s in report.sets if s.is_average]
        if len(averages) > 1 and "source" not in given:
            run.notes.note(f"there are several averages, and --source picks another: {listing(averages)}")
        if run.team.rank == 0:
            write_report(report, given.get("report"))
    return report


def _labels(saves: list[Save]) -> list[str]:
    """Names without their suffix, with the folder's name where they would clash."""
    names = [stem(save.place.name) for save in saves]
    if len(set(names)) == len(names):
        return names
    return [f"{save.place.parent.name}-{name}" for save, name in zip(saves, names, strict=True)]


def _combined(reports: list[Report]) -> Report:
    outputs = [
        replace(report.outputs[0], coefficients=[float(other is report) for other in reports]) for report in reports
    ]
    inputs = [report.inputs[0] for report in reports]
    return replace(reports[-1], inputs=inputs, outputs=outputs, bytes_read=sum(r.bytes_read for r in reports))
