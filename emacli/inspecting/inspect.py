import shlex
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from emacli.base.errors import EmacliError
from emacli.formats.containers import interpreting
from emacli.inputs.opening import recording_in
from emacli.pipeline.calls import call, paths
from emacli.recognise.catalogue import catalogue
from emacli.recognise.counters import FLAG, IMPLIED, Stamp, read_counters
from emacli.recognise.description import Description, describe
from emacli.recognise.discover import discover, with_load_options
from emacli.recognise.explanation import STATED, Explanation
from emacli.recognise.filenames import read_name
from emacli.recognise.folders import Folders
from emacli.recognise.trainer_paths import PathCheck
from emacli.report.files import check_report, write_report
from emacli.report.schema import CheckpointInfo, Inspection, SeriesInfo, StoredTensor
from emacli.report.sets import command_line, set_info
from emacli.settings.options import AverageOptions, Globs, PathLike, Paths, Progress, checked, globs
from emacli.settings.records import Given, Reading
from emacli.storage.locate import locate
from emacli.storage.places import Place
from emacli.tensors.records import Inert, Sharded, Tensor, Weight, byte_count, entries
from emacli.version import __version__


def inspect(
    inputs: Paths,
    *,
    tensors: Globs | bool | None = None,
    stats: bool = False,
    explain: bool = False,
    source: str | None = None,
    frozen: Globs | None = None,
    trainer: PathLike | None = None,
    step_from: str | None = None,
    no_check: bool = False,
    report: PathLike | None = None,
    progress: Progress | None = None,
) -> Inspection:
    """Describe one checkpoint, or a series and its newest checkpoint.

    `tensors` lists those whose names match a glob, or all if True. Only `stats` reads the tensors whole. The result
    always has the decisions that `--explain` prints.
    """
    with call() as current:
        patterns = (["*"] if tensors else []) if isinstance(tensors, int) else globs(tensors)
        named = {"source": source, "frozen": frozen, "trainer": trainer, "step_from": step_from, "no_check": no_check}
        sources = paths(inputs)
        given = with_load_options(sources, checked(named, AverageOptions))
        shown = {"tensors": tensors, "stats": bool(stats), "explain": bool(explain), **given, "report": report}
        current.remember("inspect", sources, None, shown, progress=progress)
        reading = Reading.parse(given)
        check_report(report)
        places = list(map(locate, sources))
        series: SeriesInfo | None
        if run := recording_in(places):
            from emacli.inspecting.recorded import survey_recording

            info, weights, series, explanation = survey_recording(run, sources, given)
            sets = listed = [weights]
        else:
            description, series, explanation = _describe(places, given)
            with interpreting(description.place):
                info = _checkpoint_info(description, reading)
            sets = list(description.sets)
            listed = [description.choose(source)] if source and patterns else sets
        info.tensors = [
            StoredTensor(w.name, name, (w.stored or w.wrapped).get(name, name), list(t.shape), t.dtype.name)
            for w in (listed if patterns else ())
            for name, t in w.tensors.items()
            if any(fnmatchcase(name, pattern) for pattern in patterns)
        ]
        if stats:
            from emacli.inspecting.survey import measure

            measure(sets, info, progress)
        result = Inspection(
            emacli_version=__version__,
            command="inspect",
            command_line=command_line("inspect", sources, shown),
            **vars(explanation.notes),
            checkpoint=info,
            series=series,
            decisions=explanation.decisions,
            left_out=explanation.left_out,
        )
        write_report(result, report)
    return result


def _describe(places: list[Place], given: Given) -> tuple[Description, SeriesInfo | None, Explanation]:
    reading, explanation = Reading.parse(given), Explanation()
    folders = Folders(catalogue(reading.trainer))
    found = discover(places, folders, explanation)
    if len(found) == 1:
        description, series = describe(found[0].place, reading, folders), None
        PathCheck().add(description.traits.lookups, len(description.sets)).check()
        _explain_step(description, reading, explanation)
    else:
        from emacli.inspecting.survey import survey  # one checkpoint is described without loading NumPy

        explanation = Explanation()
        description, series = survey(places, given, explanation)
    explanation.decisions += description.explanation.decisions
    explanation.left_out += description.explanation.left_out
    return description, series, explanation


def _explain_step(description: Description, reading: Reading, explanation: Explanation) -> None:
    if reading.step_from:
        step = _step(description, reading)
        explanation.decided(description.place, "step", step, STATED, f"--step-from {reading.step_from}", FLAG)
        return
    stamp = Stamp(description.place, description.steps, description.epoch, description.traits.unit)
    timing, _ = read_counters([stamp], None)
    if timing.steps != [None]:
        explanation.decided(description.place, "clock", timing.clock, timing.basis, timing.evidence, FLAG)


def _step(description: Description, reading: Reading) -> int | None:
    if reading.step_from:
        step = description.facts.number(reading.step_from.removeprefix("key:"))
    else:
        named = read_name(description.place.name).step
        counts = (count for key, count in description.steps.items() if named is None or not key.startswith(IMPLIED))
        step = next(counts, named)
    return None if step is None else int(step)


def _checkpoint_info(description: Description, reading: Reading) -> CheckpointInfo:
    checkpoint = description.checkpoint
    return CheckpointInfo(
        path=checkpoint.place.path,
        format=checkpoint.format,
        trainer=description.traits.trainer,
        bytes=sum(file.size for file in checkpoint.files),
        step=_step(description, reading),
        epoch=description.epoch,
        metrics=description.facts.likely_metrics(description.metric_sections),
        sets=[set_info(weights) for weights in description.sets],
        other_bytes=_other_bytes(description),
        inert_classes=sorted(checkpoint.inert),
        recipe=checkpoint.recipe,
        next_command=_next_command(description),
    )


def _other_bytes(description: Description) -> dict[str, int]:
    """The tensors outside every weight set, by top-level entry; then whatever else a folder holds."""
    seen = {id(tensor) for weights in description.sets for tensor in weights.tensors.values()}
    sizes = {
        str(key): sum(map(_stored_size, _tensors_in(node, seen)))
        for key, node in entries(description.checkpoint.tree).items()
        if id(node) not in seen
    }
    place, read = description.checkpoint.place, {file.name for file in description.checkpoint.files}
    for name, child in place.children.items() if place.is_folder else ():
        if child.path not in read and child.exists() and not child.is_folder:
            sizes[name] = child.open().size
    return dict(sorted(((name, size) for name, size in sizes.items() if size), key=lambda item: -item[1]))


def _stored_size(tensor: Weight) -> int:
    return min(byte_count(tensor), tensor.storage.size) if isinstance(tensor, Tensor) else byte_count(tensor)


def _tensors_in(node: Any, seen: set[int]) -> Iterable[Weight]:
    pending = [node]
    while pending:
        node = pending.pop()
        if id(node) in seen or not isinstance(node, dict | list | tuple | Inert | Sharded):
            continue
        seen.add(id(node))
        if isinstance(node, Tensor | Sharded):
            yield node
        elif isinstance(node, list | tuple):
            pending += node
        elif isinstance(node, dict | Inert):
            pending += entries(node).values()


def _next_command(description: Description) -> str | None:
    path = description.checkpoint.place.path
    usable = [weights for weights in description.sets if not weights.problem]
    if not usable or (description.checkpoint.recipe and not description.named("raw")):
        return None
    if description.named("ema") in usable:
        return shlex.join(["emacli", "extract-ema", path, "-o", "ema.safetensors"])
    try:
        description.choose(None)
    except EmacliError:
        return shlex.join(["emacli", "average", path, "--source", usable[0].name, "-o", "weights.safetensors"])
    return (
        None if description.checkpoint.recipe else shlex.join(["emacli", "average", path, "-o", "weights.safetensors"])
    )
