"""A checkpoint with its meaning, and the choice of one weight set from it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from emacli import limits
from emacli.conventions import progress
from emacli.conventions.hints import Hints
from emacli.conventions.rules import name_sets
from emacli.conventions.sets import STEP_COUNTERS, WeightSet, set_at
from emacli.conventions.trainers import recognise
from emacli.errors import EmacliError, NoWeightsError
from emacli.formats.checkpoints import interpreting, read_checkpoint
from emacli.formats.files import stem
from emacli.records import Checkpoint
from emacli.storage.places import Place
from emacli.text import counted, listing

T = TypeVar("T")


@dataclass(eq=False)
class Contents:
    checkpoint: Checkpoint
    hints: Hints
    sets: list[WeightSet]
    step: int | None  # as recorded; the clock may also read the name
    epoch: float | None

    @property
    def averages(self) -> list[WeightSet]:
        return [weights for weights in self.sets if re.fullmatch(r"ema\d*", weights.name) and weights.is_average]

    def named(self, name: str) -> WeightSet | None:
        return next((weights for weights in self.sets if weights.name == name), None)

    def step_of(self, weights: WeightSet) -> int | None:
        """When an average was last updated, if it says. A count far below the run's step is of updates, not steps."""
        if not weights.is_average:
            return None
        own = self.hints.average_step or weights.fact(*STEP_COUNTERS)
        if not own or not 0 < own <= limits.STEP:
            return None
        return int(own) if self.hints.average_step or self.step is None or self.step / 2 < own <= self.step else None

    def decay_of(self, weights: WeightSet) -> float | None:
        decay = (weights.fact("decay") or self.hints.decay) if weights.is_average else None
        return decay and float(f"{decay:.7g}")  # it may have been stored as float32

    def choose(self, source: str | None, module: str | None = None) -> WeightSet:
        """The set that `--source` names. By default the raw weights, or the only set."""
        weights = self._default() if source is None else self._named(source)
        if weights.problem:
            raise EmacliError(
                f"{self.checkpoint.place}: cannot use {weights.location}: {weights.problem}. {self._found()}"
            )
        return self._submodule(weights, module) if module else weights

    def _default(self) -> WeightSet:
        if not self.sets:
            raise NoWeightsError(f"{self.checkpoint.place}: it holds no model weights")
        weights = self.named("raw") or (self.sets[0] if len(self.sets) == 1 else None)
        if weights is None:
            raise self._undecided()
        return weights

    def _named(self, source: str) -> WeightSet:
        place = self.checkpoint.place
        path = re.sub(r"\s*[>/]\s*", ".", source).strip("*.") if source != "." else ""
        located = [s for s in self.sets if path in (where.strip("*.") for where in s.location.split(", "))]
        # A leading dot asks for the stored tensors, with no mapping; the top level has no other spelling.
        weights = self.named(source) or (located[0] if located and (source[0] != "." or not path) else None)
        if source == "." and len(self.sets) > 1 and self.named("raw") is None and self.hints.swapped != "unknown":
            weights = None
        if weights is None and source == "ema" and len(self.averages) == 1:
            weights = self.averages[0]
        if weights is None and not re.fullmatch(r"raw|ema\d*", source):
            weights = set_at(self.checkpoint, source.strip("./*")) or set_at(self.checkpoint, path)
        if weights:
            return weights
        if not self.sets:
            raise NoWeightsError(f"{place}: it holds no model weights, and so no EMA")
        if source in ("raw", "ema") and not self.named("raw") and not self.averages and len(self.sets) > 1:
            raise self._undecided()
        if source == "ema":
            side = place.beside(f"{stem(place.name)}-EMA.ckpt")
            remedy = f"Its EMA is in {side}" if side else "If one of them is the EMA, name it with --source"
            raise NoWeightsError(f"{place}: it holds no EMA. {self._found()} {remedy}")
        raise NoWeightsError(f"{place}: it has no weight set '{source}'. {self._found()} Pick one with --source")

    def _undecided(self) -> EmacliError:
        reason = "it holds several sets of weights"
        if self.hints.swapped == "unknown":
            reason = (
                "mmcv may have exchanged the raw weights and the EMA, and no config in the file says whether it did"
            )
        return EmacliError(f"{self.checkpoint.place}: {reason}. {self._found()} Pick one with --source")

    def _found(self) -> str:
        def describe(weights: WeightSet) -> str:
            where = (
                "" if weights.name == weights.location else f"at {weights.location}, ".replace("at .,", "top level,")
            )
            return f"{weights.name} ({where}{counted(len(weights.stored or weights.tensors), 'tensor')})"

        return f"Found: {listing(map(describe, self.sets), 12)}."

    def _submodule(self, weights: WeightSet, module: str) -> WeightSet:
        prefix = module.rstrip(".") + "."

        def below(named: dict[str, T]) -> dict[str, T]:
            return {name[len(prefix) :]: value for name, value in named.items() if name.startswith(prefix)}

        tensors = below(weights.tensors)
        if not tensors:
            modules = listing(dict.fromkeys(name.partition(".")[0] for name in weights.tensors), 12)
            raise EmacliError(f"{self.checkpoint.place}: --module {module} is not among its modules: {modules}")
        stored = weights.stored and below(weights.stored)
        if weights.is_average and not stored:
            raise EmacliError(f"{self.checkpoint.place}: its EMA tracks nothing in --module {module}")
        group = replace(
            weights.group,
            others=below(weights.group.others),
            buffers=set(below(dict.fromkeys(weights.group.buffers))),
            versions=None,
        )
        return replace(weights, tensors=tensors, stored=stored, group=group, wrapped={}, twins=set())


def describe(place: Place, frozen: Sequence[str] = ()) -> Contents:
    checkpoint = read_checkpoint(place)
    with interpreting(place):
        hints = recognise(checkpoint)
        sets = name_sets(checkpoint, hints, frozen)
        step = hints.step if hints.step is not None else progress.recorded(checkpoint, progress.STEP_NAMES)
        if step is None and len(sets) == 1:
            step = sets[0].fact("n_averaged")
        epoch = hints.epoch if hints.epoch is not None else progress.recorded(checkpoint, progress.EPOCH_NAMES)
    whole = step is not None and 0 <= step <= limits.STEP
    return Contents(checkpoint, hints, sets, int(step) if whole and step is not None else None, epoch)
