"""What `watch` keeps beside its output: one safetensors file, replaced whole.

It holds the average so far in float64 (`average/NAME`), the newest checkpoint's weights (`newest/NAME`), and in its
metadata the settings and the checkpoints folded in. The newest is needed because its coefficient changes once the
next checkpoint gives it a second gap.
"""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from emacli import dtypes
from emacli.engine.run import Engine
from emacli.engine.sinks.publish import publish
from emacli.errors import EmacliError
from emacli.formats.checkpoints import interpreting
from emacli.formats.files import read_file
from emacli.options import AverageOptions
from emacli.outputs.destinations import Destination
from emacli.outputs.layout import OutputLayout
from emacli.outputs.safetensors import add_safetensors, all_names
from emacli.plan.jobs import make_jobs
from emacli.plan.plan import Plan
from emacli.plan.tensors import copied_entries, plan_entries
from emacli.records import Checkpoint, Weight
from emacli.series.saves import Input
from emacli.series.table import Table
from emacli.storage.places import Place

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


@dataclass
class State:
    checkpoint: Checkpoint
    settings: dict[str, Any]
    folded: list[Folded]
    adapter: dict[str, Any]

    def tensors(self, part: str) -> dict[str, Weight]:
        prefix = part + "/"
        return {name[len(prefix) :]: tensor for name, tensor in self.checkpoint.tree.items() if name.startswith(prefix)}

    @property
    def result(self) -> Table:
        """The average, with what is not averaged taken from the newest."""
        return Table(self.tensors("newest") | self.tensors("average"))


def state_path(output: Path) -> Path:
    return output.with_name(output.name + ".watch-state")


def read_state(path: Path) -> State | None:
    if not path.exists():
        return None
    place = Place(str(path))
    with interpreting(place):
        checkpoint = read_file(place)
        saved = json.loads(checkpoint.metadata[STATE_KEY])
        if saved["format"] != STATE_FORMAT:
            raise EmacliError(f"{path}: a later emacli wrote this state (format {saved['format']}). Upgrade emacli")
        return State(checkpoint, saved["settings"], [Folded(**item) for item in saved["folded"]], saved["adapter"])


def fold(
    path: Path,
    state: State | None,
    new: list[Input],
    folded: list[Folded],
    settings: dict[str, Any],
    buffers: set[str],
    options: AverageOptions,
    engine: Engine,
) -> None:
    """Replace the state with one that includes `new`. `folded` has the coefficients of a one-shot average of all."""
    wanted = [item.coefficient for item in folded]
    inputs, row = list(new), wanted[len(wanted) - len(new) :]
    if state:
        # More checkpoints scale all the earlier coefficients alike, except that of the previous newest.
        *older, previous = (item.coefficient for item in state.folded)
        scale = sum(wanted[: len(older)]) / sum(older) if sum(older) else 0.0
        row = [scale, max(0.0, wanted[len(older)] - scale * previous), *row]
        found = replace(new[0].save.found, place=state.checkpoint.place)
        save = replace(new[0].save, found=found, adapter=state.adapter, files=state.checkpoint.files)
        inputs[:0] = [
            replace(new[0], save=save, table=table) for table in (state.result, Table(state.tensors("newest")))
        ]
    averaged = state.tensors("average") if state else None
    entries = [
        replace(
            entry, names=[f"average/{name}" for name in entry.names], dtype=WIDE[entry.dtype.kind], action="average"
        )
        for entry in plan_entries(inputs, buffers, options, engine.notes)
        if entry.action != "copy" and (averaged is None or entry.names[0] in averaged)
    ]
    entries += [replace(e, names=[f"newest/{name}" for name in e.names]) for e in copied_entries(new[-1].table, None)]
    saved = {
        "format": STATE_FORMAT,
        "settings": settings,
        "folded": list(map(asdict, folded)),
        "adapter": new[-1].save.adapter,
    }
    layout = OutputLayout()
    add_safetensors(layout, "", entries, all_names(entries), {STATE_KEY: json.dumps(saved)})
    jobs = make_jobs(entries, [input.table for input in inputs], np.array([row]))
    sources = [file for input in new for file in input.save.files]
    plan = Plan(entries, jobs, [Destination(path, "safetensors")], [layout], sources)
    publish(plan, sources, True, engine)
