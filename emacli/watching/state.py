"""What `watch` keeps beside its output: one safetensors file, replaced whole.

It holds the average so far in float64 (`average/NAME`), the newest checkpoint's weights (`newest/NAME`), and in its
metadata the settings and the checkpoints folded in. The newest is needed because its coefficient changes once the
next checkpoint gives it a second gap.
"""

import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from emacli.base.errors import EmacliError
from emacli.engine.run import Engine
from emacli.engine.sinks.publish import publish
from emacli.formats.containers import interpreting
from emacli.formats.files import read_file
from emacli.formats.layout import OutputLayout
from emacli.formats.safetensors import add_safetensors, all_names
from emacli.manifest import Snapshot
from emacli.plan.destinations import Destination
from emacli.plan.jobs import make_jobs
from emacli.plan.plan import Plan
from emacli.plan.tensors import copied_entries, plan_entries
from emacli.settings.records import TensorRules
from emacli.tensors import dtypes
from emacli.tensors.records import Checkpoint, Weight
from emacli.tensors.table import Table

STATE_FORMAT = 1
STATE_KEY = "emacli-watch"
WIDE = {"float": dtypes.FLOAT64, "complex": dtypes.BY_NAME["complex64"]}  # safetensors has no complex128


@dataclass
class Folded:
    """A checkpoint that is in the average, and may since have been deleted."""

    name: str  # within the run folder
    step: int
    recorded_step: int | None
    epoch: float | None
    fingerprint: int
    coefficient: float
    own_step: int | None  # of an EMA that records its last update
    digest: int = 0  # of every tensor, where the fingerprint samples a few; emacli 0.1 has none
    counts_updates: bool = False  # False up to 0.2, which read no optimizer's step and took Lightning's as it is


@dataclass
class State:
    checkpoint: Checkpoint
    settings: dict[str, Any]
    folded: list[Folded]
    adapter: dict[str, Any]
    passed: list[int]  # the digests of saves from after a rollback, which were not folded

    def tensors(self, part: str) -> dict[str, Weight]:
        prefix = part + "/"
        return {name[len(prefix) :]: tensor for name, tensor in self.checkpoint.tree.items() if name.startswith(prefix)}

    @cached_property
    def newest(self) -> Table:
        return Table(self.tensors("newest"))

    @cached_property
    def result(self) -> Table:
        """The average, with what is not averaged taken from the newest."""
        return Table(self.tensors("newest") | self.tensors("average"))


def state_path(output: Destination) -> Destination:
    return output.beside(".watch-state", "safetensors")


def read_state(path: Destination) -> State | None:
    place = path.look()
    if not place.exists():
        return None
    with interpreting(place):
        checkpoint = read_file(place)
        saved = json.loads(checkpoint.metadata[STATE_KEY])
        if saved["format"] != STATE_FORMAT:
            raise EmacliError(f"{path}: a later emacli wrote this state (format {saved['format']}). Upgrade emacli")
        folded = [Folded(**item) for item in saved["folded"]]
        return State(checkpoint, saved["settings"], folded, saved["adapter"], saved.get("passed", []))


def fold(
    path: Destination,
    state: State | None,
    new: list[Snapshot],
    folded: list[Folded],
    settings: dict[str, Any],
    passed: list[int],
    rules: TensorRules,
    engine: Engine,
) -> None:
    """Replace the state with one that includes `new`. `folded` has the coefficients of a one-shot average of all."""
    wanted = [item.coefficient for item in folded]
    kept = len(wanted) - len(new)
    inputs, row, rules = list(new), wanted[kept:], replace(rules, dtype=None)
    if state:
        # More saves scale all the earlier coefficients alike, except that of the previous newest. If the run has
        # redone that one, it is not among those kept, and is subtracted.
        *older, previous = (item.coefficient for item in state.folded)
        scale = sum(wanted[: len(older)]) / sum(older) if sum(older) else 0.0
        row = [scale, sum(wanted[len(older) : kept]) - scale * previous, *row]
        own = replace(new[0], path=str(path), adapter=state.adapter)
        names = new[-1].table.layout.rows if "--exclude" in settings else state.newest.layout.rows
        tables = [
            Table({n: t for n, t in table.tensors().items() if n in names}) for table in (state.result, state.newest)
        ]
        inputs[:0] = [replace(own, table=table) for table in tables]
    averaged = state.tensors("average") if state else None
    entries = [
        replace(
            entry, names=[f"average/{name}" for name in entry.names], dtype=WIDE[entry.dtype.kind], action="average"
        )
        for entry in plan_entries(inputs, new[-1].model.buffers, rules, engine.notes)
        if entry.action != "copy" and (averaged is None or entry.names[0] in averaged)
    ]
    entries += [replace(e, names=[f"newest/{name}" for name in e.names]) for e in copied_entries(new[-1].table, None)]
    saved = {
        "format": STATE_FORMAT,
        "settings": settings,
        "folded": list(map(asdict, folded)),
        "adapter": new[-1].adapter,
        "passed": passed,
    }
    layout = OutputLayout()
    add_safetensors(layout, "", entries, all_names(entries), {STATE_KEY: json.dumps(saved)})
    jobs = make_jobs(entries, [input.table for input in inputs], np.array([row]))
    sources = [file for input in new for file in input.files]
    # In a bucket no lock keeps another machine's watcher from replacing the state meanwhile.
    plan = Plan(entries, jobs, [path], [layout], [*sources, *(state.checkpoint.files if state else ())])
    publish(plan, sources, True, engine)
