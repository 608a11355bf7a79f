"""Every other place where a save keeps its weights. A bundle averages the most exact one, and rewrites them all."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from emacli.base.errors import EmacliError
from emacli.base.spelling import option
from emacli.formats.containers import interpreting, read_container
from emacli.formats.deepspeed import stored_copies
from emacli.manifest import WeightSet
from emacli.outputs.masters import find_masters, weights_alone
from emacli.recognise import words
from emacli.recognise.description import Description, describe, without
from emacli.recognise.folders import Folders
from emacli.settings.records import Reading
from emacli.storage.sources import Source
from emacli.tensors.records import Checkpoint, Weight, lookup

# A rank's copy of a replicated tensor is read once, so the others would keep the newest weights.
REPLICATED = {"per-rank DTensors": "per-rank files of DTensors", "distributed safetensors": "per-rank safetensors"}


class Copies:
    def __init__(self, description: Description, reading: Reading, folders: Folders, replaces_raw: bool) -> None:
        """Unless the average `replaces_raw`, files that only repeat the raw weights stay as they are."""
        save = description.save
        self._place = description.place
        self._containers = [part.checkpoint for part in save.parts.values()]
        self._twins: dict[object, list[Weight]] = {}  # by the identity of a tensor in a weight set
        self._unmatched: list[str] = []
        self.files: list[Source] = []
        self.extras: dict[str, Weight] = {}  # what only a copy has, such as a tied head, by the copy and its name
        self.buckets = self._add_masters(description, takes_buckets=replaces_raw)
        self.extras |= self.buckets
        for place in save.copies if replaces_raw else ():
            copy = describe(place, reading, folders)
            self._containers += [part.checkpoint for part in copy.save.parts.values()]
            self.files += copy.checkpoint.files
            self._add_masters(copy)
            self._add_copy(description, copy, reading)

    def most_exact(self, tensors: dict[str, Weight]) -> dict[str, Weight]:
        """Those that the save also has in a wider type, in that type."""
        found = {}
        for name, weight in tensors.items():
            alike = [own for own in self._of(weight) if (own.shape, own.dtype.kind) == (weight.shape, "float")]
            best = max(alike, key=lambda own: own.dtype.size, default=weight)
            if weight.dtype.kind == "float" and best.dtype.size > weight.dtype.size:
                found[name] = best
        return found

    def targets(self, slots: list[tuple[str, WeightSet]]) -> list[tuple[str, Weight]]:
        """Where else the averages in these slots must go, by their names. Each slot has the prefix of those."""
        if self._unmatched and not all(slot.is_average for _, slot in slots):
            raise EmacliError(
                f"{self._place}: training would resume from the master weights at {self._unmatched[0]}, and "
                f"{option('bundle', True)} cannot tell which weights those are. {_remedy(self._unmatched[0])}"
            )
        for container in self._containers:
            self._add_container(container)
        own = [(prefix + name, tensor) for prefix, slot in slots for name, tensor in slot.own_tensors.items()]
        twins = [(name, twin) for name, weight in [*own, *self.extras.items()] for twin in self._of(weight)]
        return [*self.extras.items(), *twins]

    def _of(self, weight: Weight) -> Iterator[Weight]:
        """Its copies, and theirs."""
        for twin in self._twins.get(weight.identity, ()):
            yield twin
            yield from self._of(twin)

    def _add(self, weight: Weight, twin: Weight) -> None:
        if twin.identity != weight.identity:
            self._twins.setdefault(weight.identity, []).append(twin)

    def _add_masters(self, description: Description, takes_buckets: bool = False) -> dict[str, Weight]:
        """Returns the buckets that are to be averaged as they are."""
        sets = description.sets + description.loose
        roots = [*description.save.roots, *self._optimizers(description, sets)]
        with interpreting(description.place):
            masters = find_masters(roots, sets)
        self._twins |= masters.found
        self._unmatched += masters.unmatched if takes_buckets else [*masters.unmatched, *masters.buckets]
        return masters.buckets if takes_buckets else {}

    def _optimizers(self, description: Description, sets: list[WeightSet]) -> Iterator[tuple[tuple[str], Any]]:
        """Those in files of their own. Weights that are float32 already need no masters there."""
        if any(t.dtype.kind == "float" and t.dtype.size < 4 for own in sets for t in own.tensors.values()):
            for place in (place for place in description.save.states if words.has(place.name, "optimizer")):
                with suppress(EmacliError):  # not every file with such a name is a checkpoint
                    checkpoint = read_container(place)
                    self.files += checkpoint.files
                    yield (place.name,), checkpoint.tree

    def _add_copy(self, description: Description, copy: Description, reading: Reading) -> None:
        """It repeats the main network if it lies beside it. What it has under other names is averaged by itself."""
        raw = description.named("raw")
        lead = description.save.part_at(raw.path) if raw else None
        is_beside = lead is not None and copy.place.parent.path in (lead.place.path, lead.place.parent.path)
        main = raw.tensors if raw and is_beside else {}
        tensors = copy.choose(None).tensors
        for name in tensors.keys() & main.keys():
            self._add(main[name], tensors[name])
        repeated = {tensor.identity for name, tensor in tensors.items() if name in main}
        label = re.sub(r"(?<=step)\d+", "", copy.place.path.removeprefix(self._place.path).strip("/\\"))
        for name, tensor in without(copy.choose(None, reading.module), reading.exclude).tensors.items():
            if tensor.identity not in repeated and tensor.dtype.averages and 0 not in tensor.shape:
                self.extras[f"{label}/{name}"] = tensor

    def _add_container(self, container: Checkpoint) -> None:
        """The copies that its reader passes over."""
        kind = REPLICATED.get(container.format)
        if sum(source.name.endswith(".metadata") for source in container.files) > 1:
            kind = "a distributed checkpoint that was saved without collectives"
        if kind:
            raise EmacliError(
                f"{container.place}: {option('bundle', True)} cannot rewrite {kind}, where ranks may repeat a tensor. "
                f"Write the weights alone, as with {option('format', 'dcp')}"
            )
        with interpreting(container.place):
            for name, copy in stored_copies(container.place) if container.format == "deepspeed" else ():
                if weight := lookup(container.tree, "module", name):
                    self._add(weight, copy)


def _remedy(place: str) -> str:
    if "dp_group_idx" in place:
        return f"Save with Megatron's fully_reshardable optimizer format, or {weights_alone()}"
    return (
        f"Without {option('bundle', True)}, the average is written as plain weights, to train on with a new optimizer"
    )
