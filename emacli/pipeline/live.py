"""The pipeline's end for an output in memory. Only this route loads torch."""

from collections.abc import Iterator
from contextlib import contextmanager

from emacli.base.errors import UsageError
from emacli.base.text import listing
from emacli.engine.arithmetic import Tally
from emacli.engine.devices import named_device
from emacli.engine.ranks import Ranks, Team, failing_together
from emacli.engine.run import Engine
from emacli.engine.sinks.live import fill, new_tensors
from emacli.formats.live_output import LiveOutput
from emacli.manifest import Model
from emacli.plan.coefficients import Weighing
from emacli.plan.keys import named_entries
from emacli.plan.live import fitted
from emacli.plan.plan import Plan, plan_without_files
from emacli.plan.tensors import Entry
from emacli.settings.parse import Settings
from emacli.storage.sources import Resident


@contextmanager
def opened(output: object, count: int, settings: Settings) -> Iterator[tuple[LiveOutput, Team]]:
    """The output, and the ranks that hold it between them."""
    live = LiveOutput(output)
    if count > 1:
        raise UsageError(f"{live.name} can take one result, not {count}")
    writing = settings.writing
    for_files = {"--bundle": writing.bundle, "--format": writing.format, "--max-shard-size": writing.shard_size}
    if unusable := [
        name for name, value in (for_files | {"--distributed": settings.running.distributed}).items() if value
    ]:
        raise UsageError(f"{listing(unusable)}: only for an output on disk")
    if settings.tensors.dtype and live.empty is None:
        raise UsageError(f"--dtype: {live.name} is filled in its own types. Convert it first, or give an empty dict")
    with failing_together(Ranks.of_group(live.group) if live.group else Team()) as team:
        yield live, team


def write_live(
    entries: list[Entry], weighing: Weighing, model: Model, live: LiveOutput, settings: Settings, engine: Engine
) -> tuple[Plan, Tally | None, str | None]:
    entries = named_entries(entries, model, settings)
    if extras := {*live.extras, *model.weights.extras}:
        engine.notes.warn(f"left out extra state, which is not weights: {listing(sorted(extras))}")
    targets = []
    if live.empty is None:
        weights = [entry for entry in entries if not entry.names[0].endswith("_extra_state")]
        pairs = fitted(weights, live.tensors, live.name)
        entries, targets = [entry for entry, _ in pairs], [target for _, target in pairs]
        for entry in entries if live.group else ():
            entry.order = None  # a rank's rows follow each other only in row-major order
    plan = plan_without_files(entries, weighing)
    engine.team.agree(plan.digest)
    if settings.writing.dry_run:
        return plan, None, None
    if live.empty is not None:
        home = next((source.device for source in reversed(plan.sources) if isinstance(source, Resident)), "cpu")
        targets = new_tensors(entries, home if engine.device == "auto" else named_device(engine.device, engine.team))
    return plan, *fill(plan, targets, live, engine)
