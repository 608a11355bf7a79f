"""The pipeline's end for an output in memory. Only this route loads torch.

All but the coefficients is prepared once, and is used again for as long as the output's tensors are the same.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from emacli.base.answers import Change
from emacli.base.errors import EmacliError, UsageError
from emacli.base.memo import Memo
from emacli.base.notes import Notes
from emacli.base.spelling import option
from emacli.base.text import listing
from emacli.engine.arithmetic import Tally
from emacli.engine.devices import named_device
from emacli.engine.filling import Filler
from emacli.engine.ranks import Ranks, Team, failing_together
from emacli.engine.run import Engine
from emacli.engine.sinks.live import Targets
from emacli.formats.live_output import LiveOutput, LiveTensor
from emacli.manifest import Model
from emacli.plan.coefficients import Weighing
from emacli.plan.jobs import statistics_action
from emacli.plan.keys import named_entries
from emacli.plan.live import fitted
from emacli.plan.plan import Plan, plan_without_files
from emacli.plan.tensors import Action, Entry
from emacli.report.contents import Contents
from emacli.settings.parse import Settings
from emacli.storage.sources import Resident


@contextmanager
def opened(output: object, count: int, settings: Settings) -> Iterator[tuple[LiveOutput, Team]]:
    """The output, and the ranks that hold it between them."""
    live = LiveOutput(output)
    if count > 1:
        raise UsageError(f"{live.name} can take one result, not {count}")
    writing = settings.writing
    for_files = {"bundle": writing.bundle, "format": writing.format, "max_shard_size": writing.shard_size}
    if unusable := [
        name for name, value in (for_files | {"distributed": settings.running.distributed}).items() if value
    ]:
        shown = (option(name, True if name in ("bundle", "distributed") else ...) for name in unusable)
        raise UsageError(
            f"{listing(shown)}: only for an output on disk",
            Change("without those options", dict.fromkeys(unusable)),
        )
    if settings.tensors.dtype and live.empty is None:
        raise UsageError(
            f"{option('dtype')}: {live.name} is filled in its own types. Convert it first, or give an empty dict"
        )
    with failing_together(Ranks.of_group(live.group) if live.group else Team()) as team:
        yield live, team


@dataclass(frozen=True)
class Prepared:
    """An average into one output, whatever its coefficients. It holds none of the output's tensors."""

    plan: Plan  # that sums every input
    contents: Contents
    size: int  # of the output, in bytes
    names: list[str]  # of each entry's tensor in the output
    filler: Filler | None  # an empty dict has no tensors to fill yet


def prepare(
    make_entries: Callable[[Notes], list[Entry]],
    weighing: Weighing,
    model: Model,
    live: LiveOutput,
    settings: Settings,
    memo: Memo,
    notes: Notes,
) -> Prepared:
    statistic = statistics_action(*weighing.applied)

    def make(notes: Notes) -> Prepared:
        return _prepare(make_entries(notes), weighing, statistic, model, live, settings, notes)

    key = (weighing.inputs, model, statistic, settings.tensors, settings.writing, live.fingerprint)
    return memo.get(key, notes, make)


def _prepare(
    entries: list[Entry],
    weighing: Weighing,
    statistic: Action,
    model: Model,
    live: LiveOutput,
    settings: Settings,
    notes: Notes,
) -> Prepared:
    entries = [entry for entry in entries if not entry.is_bucket]  # `tune --bundle` scores only the weights
    entries, targets = named_entries(entries, model, settings), []
    if extras := {*live.extras, *model.weights.extras}:
        notes.warn(f"left out extra state, which is not weights: {listing(sorted(extras))}")
    if live.empty is None:
        weights = [entry for entry in entries if not entry.names[0].endswith("_extra_state")]
        pairs = fitted(weights, live.tensors, live.name)
        entries, targets = [entry for entry, _ in pairs], [target for _, target in pairs]
    for entry in entries:
        if entry.action == "statistic":
            entry.action = statistic
        if live.group:
            entry.order = None  # a rank's rows follow each other only in row-major order
    plan = plan_without_files(entries, replace(weighing, read=list(range(len(weighing.inputs)))))
    filler = Filler(plan, Targets.of(targets)) if live.empty is None else None
    size = sum(entry.size for entry in entries)
    return Prepared(plan, Contents(entries, model), size, [target.name for target in targets], filler)


def fill(prepared: Prepared, plan: Plan, read: list[int], live: LiveOutput, engine: Engine) -> tuple[Tally, str]:
    """`plan` is the prepared one, with this call's coefficients for the inputs in `read`."""
    if prepared.filler:
        return prepared.filler.fill(plan, read, live.local_tensors(prepared.names), live, engine)
    home = next((source.device for source in reversed(plan.sources) if isinstance(source, Resident)), None)
    if engine.device != "auto":
        home = named_device(engine.device, engine.team)
    targets = [_new_tensor(entry, home or "cpu") for entry in plan.entries]
    tensors = [target.local for target in targets]
    result = Filler(prepared.plan, Targets.of(targets)).fill(plan, read, tensors, live, engine)
    live.empty.update({name: t for entry, t in zip(plan.entries, tensors, strict=True) for name in entry.names})
    return result


def _new_tensor(entry: Entry, device: str) -> LiveTensor:
    if not hasattr(torch, entry.dtype.name):
        raise EmacliError(f"'{entry.names[0]}' is {entry.dtype}, which this torch lacks. Write safetensors instead")
    tensor = torch.empty(entry.shape, dtype=getattr(torch, entry.dtype.name), device=device)
    return LiveTensor(entry.names[0], tensor, entry.dtype, entry.shape)
