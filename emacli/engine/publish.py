"""Turns a plan into published outputs: stage, stream, frame, flush, rename."""

import hashlib
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from emacli.engine import devices
from emacli.engine.ranks import Team
from emacli.engine.stream import stream
from emacli.engine.worker import Tally
from emacli.errors import EmacliError
from emacli.notes import Notes
from emacli.options import AverageOptions, Progress
from emacli.plan.plan import Plan
from emacli.storage import sinks
from emacli.storage.sources import Source
from emacli.storage.staging import Stage
from emacli.text import byte_size


def publish(
    plan: Plan, inputs: Sequence[Source], options: AverageOptions, team: Team, notes: Notes, progress: Progress | None
) -> tuple[Tally, str]:
    """Returns what the run learned, and the device that it ran on. No file in `inputs` is replaced.

    Only the first rank stages and publishes.
    """
    stages = [Stage(destination.path) for destination in plan.destinations]
    paths = [
        [stage.path / file.name for file in layout.files] for stage, layout in zip(stages, plan.layouts, strict=True)
    ]
    if team.size > 1 and len(set(team.exchange(_digest(plan)))) > 1:
        raise EmacliError("the ranks made different plans. They need the same options, files and emacli version")
    device = devices.choose_device(plan, options.get("device") or "auto", team.local_rank)
    with ExitStack() as stack:
        try:
            if team.rank == 0:
                for stage in stages:
                    stack.enter_context(stage)
                _create(plan, stages, paths, options, inputs)
            team.exchange(None)
            if not paths[0][0].exists():
                raise EmacliError(f"{stages[0].shown}: every rank must see this path on one shared file system")
            tally, device = _stream(
                plan, paths, [stage.scratch for stage in stages], device, options, team, notes, progress
            )
            if team.rank == 0:
                _frame(plan, paths, tally)
                for source in plan.sources:
                    source.check_unchanged()
                for destination, stage in zip(plan.destinations, stages, strict=True):
                    destination.check("force" in options)
                    destination.keep_foreign_files(stage.path)
                for stage in stages:
                    stage.publish()
            team.exchange(None)
        except OSError as error:
            is_ours = error.filename is None or ".emacli-" in str(error.filename)
            where = f"{stages[0].shown}: nothing was written" if is_ours else error.filename
            raise EmacliError(f"{where}: {error.strerror or error}") from None
    return tally, device


def _create(
    plan: Plan, stages: list[Stage], paths: list[list[Path]], options: AverageOptions, inputs: Sequence[Source]
) -> None:
    needed: dict[int, int] = {}
    for destination, stage, layout in zip(plan.destinations, stages, plan.layouts, strict=True):
        destination.check("force" in options, inputs)
        disk = stage.folder.stat().st_dev
        needed[disk] = needed.get(disk, 0) + layout.size
        usage = shutil.disk_usage(stage.folder)
        if usage.total and needed[disk] > usage.free:  # some network file systems report no size at all
            raise EmacliError(
                f"{stage.shown}: not enough disk space: {byte_size(sum(layout.size for layout in plan.layouts))} "
                f"to write, and {byte_size(usage.free)} free"
            )
    for layout, files in zip(plan.layouts, paths, strict=True):
        for file, path in zip(layout.files, files, strict=True):
            sinks.create(path, file.size)


def _stream(
    plan: Plan,
    paths: list[list[Path]],
    scratch: list[Path],
    device: str,
    options: AverageOptions,
    team: Team,
    notes: Notes,
    progress: Progress | None,
) -> tuple[Tally, str]:
    if device != "cpu":
        from emacli.engine.cuda import release_memory

        try:
            return stream(plan, paths, scratch, devices.torch_machine(plan, device), team, progress), device
        except RuntimeError as error:
            failure = f"{device} failed ({str(error).splitlines()[0][:200]})"
        finally:
            with suppress(RuntimeError):
                release_memory()
        if options.get("device", "auto") != "auto":
            raise EmacliError(f"{failure}. Use --device cpu")
        notes.note(f"{failure}, so the CPU did the work")
    return stream(plan, paths, scratch, devices.cpu_machine(plan, team.local_size), team, progress), "cpu"


def _frame(plan: Plan, paths: list[list[Path]], tally: Tally) -> None:
    """Write the bytes around the tensors, and flush every file."""
    files = sinks.Sinks()
    try:
        for layout, own, crcs in zip(plan.layouts, paths, tally.crcs.tolist(), strict=True):
            for file, path in zip(layout.files, own, strict=True):
                for offset, data in file.frame(crcs):
                    files.write(path, offset, data)
                files.flush([path])
    finally:
        files.close()


def _digest(plan: Plan) -> str:
    digest = hashlib.sha256(
        repr([(entry.names, entry.shape, entry.dtype, entry.action) for entry in plan.entries]).encode()
    )
    digest.update(
        repr([(d.path.name, layout.size) for d, layout in zip(plan.destinations, plan.layouts, strict=True)]).encode()
    )
    for job in plan.jobs:
        digest.update(b"" if job.coefficients is None else job.coefficients.tobytes())
    for table in dict.fromkeys(table for job in plan.jobs for table in job.tables):
        digest.update(
            table.places.tobytes() + table.crcs.tobytes() + repr([source.name for source in table.sources]).encode()
        )
    return digest.hexdigest()
