import shlex
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from emacli.api.calls import allocating, call, paths
from emacli.conventions import filenames
from emacli.conventions.contents import Contents, describe
from emacli.conventions.progress import likely_metrics
from emacli.errors import EmacliError
from emacli.formats.checkpoints import interpreting
from emacli.notes import Notes
from emacli.options import Globs, PathLike, Paths, Progress, globs
from emacli.records import Inert, Sharded, Tensor, Weight, byte_count, entries
from emacli.report.files import check_report, write_report
from emacli.report.schema import CheckpointInfo, Inspection, StoredTensor
from emacli.report.sets import command_line, set_info
from emacli.series.discover import discover
from emacli.version import __version__


def inspect(
    inputs: Paths,
    *,
    tensors: Globs | bool | None = None,
    stats: bool = False,
    source: str | None = None,
    frozen: Globs | None = None,
    report: PathLike | None = None,
    progress: Progress | None = None,
) -> Inspection:
    """Describe one checkpoint, or a series and its newest checkpoint.

    `tensors` lists those whose names match a glob, or all if True. Only `stats` reads tensor data.
    """
    patterns = ["*"] * tensors if isinstance(tensors, bool) else globs(tensors)
    sources, notes = paths(inputs), Notes()
    options: dict[str, Any] = {"tensors": tensors, "stats": stats, "source": source, "frozen": frozen, "report": report}
    with call():
        check_report(report)
        with allocating():
            found = discover(sources, notes)
            if len(found) == 1:
                contents, series = describe(found[0].place, globs(frozen)), None
            else:
                from emacli.api.survey import survey  # one checkpoint is described without loading NumPy

                contents, series = survey(sources, found, source, frozen, notes)
            with interpreting(contents.checkpoint.place):
                info = _checkpoint_info(contents)
            listed = [contents.choose(source)] if source else contents.sets
            info.tensors = [
                StoredTensor(w.name, name, (w.stored or w.wrapped).get(name, name), list(t.shape), t.dtype.name)
                for w in (listed if tensors else ())
                for name, t in w.tensors.items()
                if any(fnmatchcase(name, pattern) for pattern in patterns)
            ]
        if stats:
            from emacli.api.survey import measure

            measure(contents, info, progress)
        line = command_line("inspect", sources, options)
        result = Inspection(
            emacli_version=__version__,
            command="inspect",
            command_line=line,
            **vars(notes),
            checkpoint=info,
            series=series,
        )
        write_report(result, report)
    return result


def _checkpoint_info(contents: Contents) -> CheckpointInfo:
    checkpoint = contents.checkpoint
    step = filenames.labelled_step(checkpoint.place.name) if contents.step is None else contents.step
    return CheckpointInfo(
        path=checkpoint.place.path,
        format=checkpoint.format,
        trainer=contents.hints.trainer,
        bytes=sum(file.size for file in checkpoint.files),
        step=step,
        epoch=contents.epoch,
        metrics=likely_metrics(checkpoint),
        sets=[set_info(contents, weights) for weights in contents.sets],
        other_bytes=_other_bytes(contents),
        inert_classes=sorted(checkpoint.inert),
        recipe=checkpoint.recipe,
        next_command=_next_command(contents),
    )


def _other_bytes(contents: Contents) -> dict[str, int]:
    """The tensors outside every weight set, by top-level entry; then whatever else a folder holds."""
    seen = {id(tensor) for weights in contents.sets for tensor in weights.tensors.values()}
    sizes = {
        str(key): sum(map(_stored_size, _tensors_in(node, seen)))
        for key, node in entries(contents.checkpoint.tree).items()
        if id(node) not in seen
    }
    place, read = contents.checkpoint.place, {file.name for file in contents.checkpoint.files}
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


def _next_command(contents: Contents) -> str | None:
    path = contents.checkpoint.place.path
    usable = [weights for weights in contents.sets if not weights.problem]
    if not usable or (contents.checkpoint.recipe and not contents.named("raw")):
        return None
    if contents.named("ema") in usable:
        return shlex.join(["emacli", "extract-ema", path, "-o", "ema.safetensors"])
    try:
        contents.choose(None)
    except EmacliError:
        return shlex.join(["emacli", "average", path, "--source", usable[0].name, "-o", "weights.safetensors"])
    return None if contents.checkpoint.recipe else shlex.join(["emacli", "average", path, "-o", "weights.safetensors"])
