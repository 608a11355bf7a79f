"""`inspect` of a recorder's folder."""

from collections.abc import Sequence

from emacli.base.notes import Notes
from emacli.formats.recorded_run import RecordedRun
from emacli.inputs.recording import FORMAT, recorded_series
from emacli.manifest import WeightSet
from emacli.plan.coefficients import weigh
from emacli.recognise.explanation import Explanation
from emacli.report.schema import CheckpointInfo, Member, SeriesInfo
from emacli.report.sets import command_line, set_info
from emacli.settings.parse import parse_settings
from emacli.settings.records import Given


def survey_recording(
    run: RecordedRun, paths: Sequence[object], given: Given
) -> tuple[CheckpointInfo, WeightSet, SeriesInfo, Explanation]:
    """The newest weights stand for the checkpoint."""
    settings = parse_settings(given)
    series = recorded_series(run, settings, "file", Notes())
    manifest = series.manifest(series.members)
    weigh(manifest, settings, series.explanation.notes)  # which tells of gaps
    newest = manifest.snapshots[-1]
    if newest.lacks_trained_weights:
        series.explanation.notes.note(
            "the newest weights were not kept, so the trained tensors shown are the first ones"
        )
    weights, size = newest.model.weights, sum(place.open().size for own in run.files.values() for place in own)
    command = command_line("average", paths, {**given, "sigma_rel": 0.1}, "ema.safetensors")
    info = CheckpointInfo(
        run.folder.path,
        FORMAT,
        "emacli.Recorder",
        size,
        newest.step,
        None,
        {},
        [set_info(weights)],
        {},
        [],
        None,
        command,
    )
    steps = [run.base.step, *(save.step for save in series.saves.values())]
    members = [Member(run.base.place.path, run.base.step, None, ["base"])] + [
        Member(save.place.path, save.step, save.step - before, list(save.record["terms"]))
        for save, before in zip(series.saves.values(), steps, strict=False)
    ]
    return info, weights, SeriesInfo(str(series.clock), members, [], command), series.explanation
