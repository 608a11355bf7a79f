"""One save with its meaning, and the choice of a weight set from it."""

import re
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, TypeVar

from emacli.base import limits
from emacli.base.errors import EmacliError, NoWeightsError, UndecidedError
from emacli.base.text import counted, listing
from emacli.formats.containers import interpreting
from emacli.manifest import WeightSet
from emacli.recognise import words
from emacli.recognise.explanation import NAME, Explanation
from emacli.recognise.facts import Facts
from emacli.recognise.filenames import read_name
from emacli.recognise.folders import Folders
from emacli.recognise.groups import network_at
from emacli.recognise.optimizers import optimizer_step
from emacli.recognise.parts import Save, open_save
from emacli.recognise.sets import name_sets
from emacli.recognise.traits import Traits, identify
from emacli.settings.records import Reading
from emacli.storage.places import Place
from emacli.tensors.records import Checkpoint, Tensor, Weight, entries

if TYPE_CHECKING:  # it loads NumPy
    from emacli.tensors.table import Table

T = TypeVar("T")


@dataclass(eq=False)
class Description:
    save: Save
    facts: Facts
    traits: Traits
    sets: list[WeightSet]
    loose: list[WeightSet]  # float tensors outside every network
    steps: dict[str, float]  # as recorded, by where; the clock may also read the name
    epoch: float | None
    explanation: Explanation  # with the reasons for all of the above
    read_as: object = None  # the options that it depends on
    copies: dict[object, Tensor] = field(default_factory=dict)  # in memory, by the identity of their originals
    tables: dict[int, "Table"] = field(default_factory=dict)  # of the sets, by position, once they are in memory

    def in_memory(self, weights: WeightSet) -> dict[str, Weight]:
        """Its tensors, with the copy in the place of each that has one."""
        if not self.copies:
            return weights.tensors
        return {name: self.copies.get(tensor.identity, tensor) for name, tensor in weights.tensors.items()}

    @property
    def checkpoint(self) -> Checkpoint:
        return self.save.checkpoint

    @property
    def place(self) -> Place:
        return self.save.checkpoint.place

    @property
    def averages(self) -> list[WeightSet]:
        return [weights for weights in self.sets if re.fullmatch(r"ema\d*", weights.name) and weights.is_average]

    @property
    def metric_sections(self) -> list[Any]:
        """Where this trainer keeps the scores of a save."""
        epoch = read_name(self.place.name).epoch if self.epoch is None else self.epoch
        places = (own.replace("{epoch}", f"{epoch or 0:g}") for own in self.traits.metrics)
        return [self.traits.scores, *map(self.facts.get, places)]

    def named(self, name: str) -> WeightSet | None:
        return next((weights for weights in self.sets if weights.name == name), None)

    def choose(self, source: str | None, module: str | None = None) -> WeightSet:
        """The set that `--source` names. By default the raw weights, or the only set."""
        if not self.sets and source in (None, "raw", "ema"):
            raise NoWeightsError(f"{self.place}: it holds no model weights" + (", and so no EMA" if source else ""))
        weights = self._default() if source is None else self._named(source)
        if weights.problem:
            raise EmacliError(f"{self.place}: cannot use {weights.location}: {weights.problem}. {self._found()}")
        return submodule(self.place, weights, module) if module else weights

    def _default(self) -> WeightSet:
        weights = self.named("raw") or (self.sets[0] if len(self.sets) == 1 else None)
        if weights is None:
            raise self._undecided()
        return weights

    def _named(self, source: str) -> WeightSet:
        only_part = "" if self.save.is_nested else next(iter(self.save.parts))
        if only_part and source.partition(".")[0] == only_part and only_part not in entries(self.checkpoint.tree):
            source = source[len(only_part) + 1 :] or "raw"  # a folder's one part may be called by its name
        path = re.sub(r"\s*[>/]\s*", ".", source).strip("*.")
        is_undecided = not self.named("raw") and len(self.sets) > 1
        located = (
            s for s in self.sets if path in (own.strip("*.").replace("/", ".") for own in s.location.split(", "))
        )
        # A leading dot asks for the stored tensors, with no mapping; the top level has no other spelling.
        is_verbatim = source[0] == "." and (bool(path) or (is_undecided and self.traits.swapped != "unknown"))
        weights = self.named(source) or (None if is_verbatim else next(located, None))
        if weights is None and source == "ema" and len(self.averages) == 1:
            weights = self.averages[0]
        if weights is None and not re.fullmatch(r"raw|ema\d*", source):
            found = (network_at(self.place.path, self.checkpoint.tree, own) for own in (source.strip("./*"), path))
            weights = next(filter(None, found), None)
        if weights:
            return weights
        if source in ("raw", "ema") and is_undecided and not self.averages:
            raise self._undecided()
        if source == "ema":
            side = self.place.beside(f"{read_name(self.place.name).text}-EMA.ckpt")
            remedy = f"Its EMA is in {side}" if side else "If one of them is the EMA, name it with --source"
            raise NoWeightsError(f"{self.place}: it holds no EMA. {self._found()} {remedy}")
        raise NoWeightsError(f"{self.place}: it has no weight set '{source}'. {self._found()} Pick one with --source")

    def _undecided(self) -> UndecidedError:
        reason, remedy = "it holds several sets of weights", "; a folder or --bundle takes them all"
        if self.traits.swapped == "unknown":
            reason = f"{self.traits.trainer} may have exchanged the raw weights and the EMA, and the file does not say"
            remedy = ""
        return UndecidedError(f"{self.place}: {reason}. {self._found()} Pick one with --source{remedy}")

    def _found(self) -> str:
        def shown(weights: WeightSet) -> str:
            where = "top level, " if weights.location == "." else f"at {weights.location}, "
            size = counted(len(weights.stored or weights.tensors), "tensor")
            return f"{weights.name} ({'' if weights.name == weights.location else where}{size})"

        return f"Found: {listing(map(shown, self.sets), 12)}."


def in_module(named: dict[str, T], module: str) -> dict[str, T]:
    prefix = module.rstrip(".") + "."
    return {name[len(prefix) :]: value for name, value in named.items() if name.startswith(prefix)}


def submodule(place: Place, weights: WeightSet, module: str) -> WeightSet:
    tensors, stored = in_module(weights.tensors, module), weights.stored and in_module(weights.stored, module)
    if not tensors:
        modules = listing(dict.fromkeys(name.partition(".")[0] for name in weights.tensors), 12)
        raise EmacliError(f"{place}: --module {module} is not among its modules: {modules}")
    if weights.is_average and not stored:
        raise EmacliError(f"{place}: its EMA tracks nothing in --module {module}")
    buffers = frozenset(in_module(dict.fromkeys(weights.buffers), module))
    extras = in_module(weights.without_wrappers(weights.extras), module)
    own: dict[str, Any] = {"wrapped": {}, "twins": frozenset(), "versions": None}
    return replace(weights, tensors=tensors, stored=stored, extras=extras, buffers=buffers, **own)


def without(weights: WeightSet, patterns: tuple[str, ...], prefix: str = "") -> WeightSet:
    """Less the tensors that `--exclude` matches."""

    def kept(named: dict[str, T]) -> dict[str, T]:
        return {
            n: v for n, v in named.items() if not any(p == prefix + n or fnmatchcase(prefix + n, p) for p in patterns)
        }

    if not patterns:
        return weights
    stored = weights.stored and kept(weights.stored)
    return replace(weights, tensors=kept(weights.tensors), stored=stored, extras=kept(weights.extras))


def describe(place: Place, reading: Reading, folders: Folders) -> Description:
    explanation = Explanation()
    with interpreting(place):
        save = open_save(place, folders, explanation)
        facts = Facts(save)
        traits = identify(facts, folders.catalogue, explanation)
        if not traits.only_average and _is_side_file(save.checkpoint):
            traits = replace(traits, only_average=True, strength=NAME)
        if traits.step is not None:
            steps = {f"{traits.trainer}'s step": traits.step} if 0 <= traits.step <= limits.STEP else {}
        else:
            steps = {} if traits.counts_alone else facts.counters("step_key")
        needs_step = not steps and traits.unit == "steps"
        if needs_step and (count := optimizer_step(save)):
            steps = {"optimizer's step": count}
        naming = name_sets(save, traits, next(map(int, steps.values()), None), reading.frozen, explanation)
        if needs_step and (count := next((ema.step for ema in naming.sets if ema.step), None)):
            steps |= {"ema's count of updates": count}
        if not steps and naming.updates is not None and 0 <= naming.updates <= limits.STEP:
            steps = {"n_averaged": naming.updates}
        epoch = next(iter(facts.counters("epoch_key").values()), None) if traits.epoch is None else traits.epoch
    return Description(
        save, facts, traits, naming.sets, naming.loose, steps, epoch, explanation, reading.for_describing
    )


def is_named_as_average(checkpoint: Checkpoint) -> bool:
    """Whether the file's name says EMA, and no entry inside says so too, which would outrank the name."""
    named = read_name(checkpoint.place.name).is_average
    return named and not any(words.is_average_name(str(key)) for key in entries(checkpoint.tree))


def _is_side_file(checkpoint: Checkpoint) -> bool:
    """`model_100_ema.pt` or `ema_100.pt`, but only if the raw file lies beside it."""
    place, name = checkpoint.place, read_name(checkpoint.place.name).text
    if checkpoint.recipe or not is_named_as_average(checkpoint):
        return False
    twins = {words.twin_name(name), *(re.sub("ema", own, name, flags=re.I) for own in ("model", "ckpt", "checkpoint"))}
    return any(twin and twin != name and place.beside(twin + place.name[len(name) :]) for twin in twins)
