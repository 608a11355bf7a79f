from dataclasses import replace
from typing import Unpack

from emacli.base.text import listing
from emacli.formats.files import stem
from emacli.inputs.series import each_alone
from emacli.pipeline.calls import call, paths
from emacli.pipeline.run import Run, write_copy
from emacli.recognise.discover import with_load_options
from emacli.recognise.members import Member
from emacli.report.combining import combined
from emacli.report.files import check_report, write_report
from emacli.report.schema import Report
from emacli.report.sets import command_line
from emacli.settings.method import Method, Setting
from emacli.settings.options import ExtractOptions, Output, Paths, Progress, checked
from emacli.settings.parse import parse_settings

EXTRACT = Method("extract", [Setting()], [])


def extract_ema(
    inputs: Paths, output: Output, *, progress: Progress | None = None, **options: Unpack[ExtractOptions]
) -> Report:
    """Write each checkpoint's EMA as a state dict that its model loads, bit for bit.

    `output` is a path, a module or state dict to fill in place, or an empty dict. With several checkpoints, `{}` in the
    path stands for each one's name. Raises `EmacliError` if one has no EMA.
    """
    with call() as current:
        sources = paths(inputs)
        given = with_load_options(sources, checked(options, ExtractOptions), but="source")
        current.remember("extract-ema", sources, output, given, progress=progress)
        settings = replace(parse_settings(given), method=EXTRACT)
        run = Run("extract-ema", command_line("extract-ema", sources, given, output), settings, progress)
        check_report(settings.writing.report)
        saves = each_alone(sources, settings, run.purpose(output), run.notes)
        labels = _labels([series.members[0] for series in saves])
        with run.writing(output, labels, f"naming {len(saves)} checkpoints") as destinations:
            on_disk = destinations if isinstance(destinations, list) else []
            for destination in () if settings.writing.dry_run else on_disk:
                destination.check(settings.writing.force, saves[0].protected)
            reports = [
                write_copy(run, series.manifest(series.members), on_disk[index : index + 1] or destinations)
                for index, series in enumerate(saves)
            ]
        report = combined(reports)
        averages = [f"{own.name} (at {own.location})" for own in report.sets if own.is_average]
        if len(averages) > 1 and not settings.reading.source:
            run.notes.note(f"there are several averages, and --source picks another: {listing(averages)}")
        if run.team.rank == 0:
            write_report(report, settings.writing.report)
    return report


def _labels(members: list[Member]) -> list[str]:
    """Names without their suffix, with the folder's name where they would clash."""
    names = [stem(member.place.name) for member in members]
    if len(set(names)) == len(names):
        return names
    return [f"{member.place.parent.name}-{name}" for member, name in zip(members, names, strict=True)]
