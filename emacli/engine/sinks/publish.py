"""Turns a plan into published outputs: stage, stream, frame, flush, rename."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from emacli.base.errors import EmacliError, WritingError
from emacli.base.text import byte_size
from emacli.engine.arithmetic import Tally
from emacli.engine.run import Engine
from emacli.engine.sinks.earlier import hand_over
from emacli.engine.sinks.files import FileSink
from emacli.engine.sinks.transpose import Spills
from emacli.plan.plan import Plan
from emacli.storage import writing
from emacli.storage.locate import check_unchanged
from emacli.storage.sources import Source
from emacli.storage.staging import MARK, Stage
from emacli.tensors.table import Indices


def publish(plan: Plan, inputs: Sequence[Source], force: bool, engine: Engine) -> tuple[Tally, str]:
    """Returns what the run learned, and the device that it ran on. No file in `inputs` is replaced.

    Only the first rank stages and publishes.
    """
    if buckets := [destination.bucket for destination in plan.destinations if destination.bucket]:
        from emacli.engine.sinks.upload import upload

        return upload(plan, buckets, inputs, force, engine)
    team, stages = engine.team, [Stage(destination.path) for destination in plan.destinations]
    paths = [
        [stage.path / file.name for file in layout.files] for stage, layout in zip(stages, plan.layouts, strict=True)
    ]
    team.agree(plan.digest)
    with ExitStack() as stack:
        try:
            if team.rank == 0:
                for stage in stages:
                    stack.enter_context(stage)
                _create(plan, stages, paths, force, inputs)
            team.exchange(None)
            if not paths[0][0].exists():
                raise EmacliError(f"{stages[0].shown}: every rank must see this path on one shared file system")
            tally, device, crcs = _fill(plan, paths, [stage.scratch for stage in stages], engine)
            if team.rank == 0:
                _frame(plan, paths, crcs)
                check_unchanged(plan.sources)
                for destination in plan.destinations:
                    destination.check(force)
                for destination, stage in zip(plan.destinations, stages, strict=True):
                    stage.publish(hand_over(destination.path, stage.path, engine.notes))
            team.exchange(None)
        except OSError as error:
            is_ours = error.filename is None or MARK in str(error.filename)
            where = f"{stages[0].shown}: nothing was written" if is_ours else error.filename
            raise WritingError(f"{where}: {error.strerror or error}") from None
    return tally, device


def _create(plan: Plan, stages: list[Stage], paths: list[list[Path]], force: bool, inputs: Sequence[Source]) -> None:
    needed: dict[int, int] = {}
    for destination, stage, layout in zip(plan.destinations, stages, plan.layouts, strict=True):
        destination.check(force, inputs)
        disk = stage.folder.stat().st_dev
        needed[disk] = needed.get(disk, 0) + layout.size
        usage = shutil.disk_usage(stage.folder)
        if usage.total and needed[disk] > usage.free:  # some network file systems report no size at all
            raise WritingError(
                f"{stage.shown}: not enough disk space: {byte_size(sum(layout.size for layout in plan.layouts))} "
                f"to write, and {byte_size(usage.free)} free"
            )
        stage.try_scattered_writes()
    for layout, files in zip(plan.layouts, paths, strict=True):
        for file, path in zip(layout.files, files, strict=True):
            writing.create(path, file.size)
    for stage in stages:
        stage.rehearse()


def _fill(plan: Plan, paths: list[list[Path]], scratch: list[Path], engine: Engine) -> tuple[Tally, str, Indices]:
    """Write the tensors, and return their CRCs too. `scratch` is a free path beside each output."""
    team = engine.team
    spills = Spills(plan, scratch, shared_disk=team.size > 1)
    with closing(writing.OpenFiles()) as files:
        sink = FileSink(plan, spills, lambda output, file, offset, data: files.write(paths[output][file], offset, data))
        tally, device = engine.run(plan, sink)
        if team.rank:  # the first rank flushes once it has written the headers too
            files.flush(path for own in paths for path in own)
    crcs = sink.crcs(team)
    for output, indices, joining in spills.plans(team):
        crcs[output, indices] = _fill(joining, [paths[output]], [], replace(engine, progress=None))[2][0]
    return tally, device, crcs


def _frame(plan: Plan, paths: list[list[Path]], crcs: Indices) -> None:
    """Write the bytes around the tensors, and flush every file."""
    with closing(writing.OpenFiles()) as files:
        for layout, own, own_crcs in zip(plan.layouts, paths, crcs.tolist(), strict=True):
            for file, path in zip(layout.files, own, strict=True):
                for offset, data in file.frame(own_crcs):
                    files.write(path, offset, data)
                files.flush([path])
