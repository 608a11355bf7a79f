"""One save with its meaning, and the choice of a weight set from it."""

import re
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from emacli.base import limits
from emacli.base.answers import MOST_ANSWERS, Change
from emacli.base.errors import EmacliError, NoWeightsError, UndecidedError
from emacli.base.spelling import option
from emacli.base.text import counted, listing
from emacli.formats.containers import interpreting
from emacli.manifest import WeightSet
from emacli.recognise import words
from emacli.recognise.explanation import NAME, Explanation
from emacli.recognise.facts import Facts
from emacli.recognise.filenames import read_name
from emacli.recognise.folders import Folders
from emacli.recognise.mirrors import Lags, Mirror
from emacli.recognise.optimizers import optimizer_step
from emacli.recognise.parts import Save, open_save
from emacli.recognise.state_dicts import network_at
from emacli.recognise.traits import Traits, identify
from emacli.recognise.weight_sets import NOT_STARTED, SetFinder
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
    loose: list[WeightSet]  # averaged along but never the default: float tensors, or an EMA's further networks
    steps: dict[str, float]  # as recorded, by where; the clock may also read the name
    epoch: float | None
    explanation: Explanation  # with the reasons for all of the above
    read_as: object = None  # the options that it depends on
    mirrors: list[Mirror] = field(default_factory=list)  # pairs in which a series may find an EMA by its lag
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
        places = (path.replace("{epoch}", f"{epoch or 0:g}") for path in self.traits.metrics)
        return [self.traits.scores, *map(self.facts.get, places)]

    def named(self, name: str) -> WeightSet | None:
        return next((weights for weights in self.sets if weights.name == name), None)

    def choose(self, source: str | None, module: str | None = None) -> WeightSet:
        """The set that `--source` names. By default the raw weights, or the only set."""
        if not self.sets and source in (None, "raw", "ema"):
            raise NoWeightsError(f"{self.place}: it holds no model weights" + (", and so no EMA" if source else ""))
        default = self.named("raw") or (self.sets[0] if len(self.sets) == 1 else None)
        weights = default if source is None else self._at(source)
        if weights is None:
            raise self._not_found(source, module)
        if weights.problem:
            is_unmatched = weights.is_average and weights.problem != NOT_STARTED
            answers = self._answers([f".{weights.location}"] if is_unmatched else [], module)
            message = f"{self.place}: cannot use {weights.location}: {weights.problem}. {self._found()}"
            raise EmacliError(message, *answers)
        return submodule(self.place, weights, module) if module else weights

    @property
    def _is_undecided(self) -> bool:
        return not self.named("raw") and len(self.sets) > 1

    def _at(self, source: str) -> WeightSet | None:
        """The set of this name or at this location, or else the tensors that are stored there."""
        only_part = "" if self.save.is_nested else next(iter(self.save.parts))
        if only_part and source.partition(".")[0] == only_part and only_part not in entries(self.checkpoint.tree):
            source = source[len(only_part) + 1 :] or "raw"  # a folder's one part may be called by its name
        path = re.sub(r"\s*[>/]\s*", ".", source).strip("*.")
        # A leading dot asks for the stored tensors, with no mapping; the top level has no other spelling.
        is_verbatim = source[0] == "." and (bool(path) or (self._is_undecided and self.traits.swapped != "unknown"))
        weights = self.named(source) or (None if is_verbatim else self._located(path))
        if weights is None and source == "ema" and len(self.averages) == 1:
            return self.averages[0]
        if weights is None and not re.fullmatch(r"raw|ema\d*", source):
            found = (network_at(self.place.path, self.checkpoint.tree, at) for at in (source.strip("./*"), path))
            weights = next(filter(None, found), None)
            if weights and self.named(weights.name):  # it must not pass for the set of that name
                return replace(weights, name=f".{weights.name}")
        return weights

    def _located(self, path: str) -> WeightSet | None:
        # A mirrored module's path means that module alone, whether or not it turns out to be an EMA.
        modules = {side for mirror in self.mirrors if any(mirror.prefixes) for side in (mirror.first, mirror.second)}
        for weights in [*self.sets, *(network for mirror in self.mirrors for network in mirror.networks)]:
            locations = set(weights.location.split(", ")) - modules
            if path in (location.strip("*.").replace("/", ".") for location in locations):
                return weights
        return None

    def _not_found(self, source: str | None, module: str | None) -> EmacliError:
        names, pick = [weights.name for weights in self.sets], f"Pick one with {option('source')}"
        if source is None or (source in ("raw", "ema") and self._is_undecided and not self.averages):
            reason = "it holds several sets of weights"
            remedy = f"{pick}; a folder or {option('bundle', True)} takes them all"
            if self.traits.swapped == "unknown":
                reason = (
                    f"{self.traits.trainer} may have exchanged the raw weights and the EMA, and the file does not say"
                )
                remedy = pick
            meant = [weights.name for weights in self.sets if weights.is_average == (source == "ema")]
            answers = self._answers(meant or names, module)
            return UndecidedError(f"{self.place}: {reason}. {self._found()} {remedy}", *answers)
        if source != "ema":
            message = f"{self.place}: it has no weight set '{source}'. {self._found()} {pick}"
            return NoWeightsError(message, *self._answers(names, module))
        side = self.place.beside(f"{read_name(self.place.name).text}-EMA.ckpt")
        remedy = f"Its EMA is in {side}" if side else f"If one of them is the EMA, name it with {option('source')}"
        sides = [at for pair in self.mirrors if not pair.is_unrelated() for at in (pair.first, pair.second)]
        raw_at = [weights.location for weights in self.sets if weights.name == "raw"]
        meant = [weights.name for weights in self.averages] + [at for at in sides if at not in raw_at]
        answers = self._answers(meant, module)
        if len(self.sets) == 1 and is_named_as_average(self.checkpoint) and not self.sets[0].problem:
            answers.insert(0, Change("the file is an EMA, as its name says", {"source": "ema"}))
        return NoWeightsError(f"{self.place}: it holds no EMA. {self._found()} {remedy}", *answers[:MOST_ANSWERS])

    def _answers(self, sources: list[str], module: str | None) -> list[Change]:
        """An answer for each of the first few sources that can be used."""
        answers = []
        for source in dict.fromkeys(sources):
            weights = self._at(source)
            if weights and not weights.problem and (not module or in_module(weights.own_tensors, module)):
                where = "the top level" if weights.location == "." else weights.location
                answers.append(Change(f"the weights at {where}", {"source": source}))
        return answers[:MOST_ANSWERS]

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
    """The part of a set that `--module` names, under that module's names."""
    tensors, stored = in_module(weights.tensors, module), weights.stored and in_module(weights.stored, module)
    if not tensors or (weights.is_average and not stored):
        usable = dict.fromkeys(name.partition(".")[0] for name in weights.stored or weights.tensors if "." in name)
        likeliest = get_close_matches(module, usable, MOST_ANSWERS - 1, cutoff=0)
        answers = [Change(f"the module {name}", {"module": name}) for name in likeliest]
        modules = listing(dict.fromkeys(name.partition(".")[0] for name in weights.tensors), 12)
        reason = f"{option('module', module)} is not among its modules: {modules}"
        if tensors:
            reason = f"its EMA tracks nothing in {option('module', module)}"
        raise EmacliError(f"{place}: {reason}", *answers, Change("the whole model", {"module": None}))
    return replace(
        weights,
        tensors=tensors,
        stored=stored,
        extras=in_module(weights.without_wrappers(weights.extras), module),
        buffers=frozenset(in_module(dict.fromkeys(weights.buffers), module)),
        wrapped={},
        twins=frozenset(),
        versions=None,
    )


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


def depends_on(reading: Reading, lags: Lags) -> object:
    """Equal for two readings that give a save the same description."""
    return (reading.for_describing, frozenset(lags.items())) if lags else reading.for_describing


def describe(place: Place, reading: Reading, folders: Folders, lags: Lags = MappingProxyType({})) -> Description:
    """Open a save, and say what it holds. `lags` is what a series has measured of its `mirrors`."""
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
        naming = SetFinder(save, traits, next(map(int, steps.values()), None), reading.frozen, explanation).find(lags)
        if naming.ema_copies:
            traits = replace(traits, mirrors=traits.mirrors + naming.ema_copies)
        if needs_step and (count := next((ema.step for ema in naming.sets if ema.step), None)):
            steps |= {"ema's count of updates": count}
        if needs_step and not traits.counts_alone:
            steps |= {f"nested {key}": count for key, count in facts.nested_counters().items()}
        if not steps and naming.updates is not None and 0 <= naming.updates <= limits.STEP:
            steps = {"n_averaged": naming.updates}
        epoch = next(iter(facts.counters("epoch_key").values()), None) if traits.epoch is None else traits.epoch
    read_as = depends_on(reading, lags)
    return Description(
        save, facts, traits, naming.sets, naming.loose, steps, epoch, explanation, read_as, naming.mirrors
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
    twins = {
        words.twin_name(name),
        *(re.sub("ema", stem, name, flags=re.I) for stem in ("model", "ckpt", "checkpoint")),
    }
    return any(twin and twin != name and place.beside(twin + place.name[len(name) :]) for twin in twins)
