"""Finds two copies of one network in a save. If one lags the other, it is its EMA, whatever it is called.

One save cannot show a lag. So the series measures it on the pairs found here, and has each save described again.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from os.path import commonprefix

from emacli.manifest import WeightSet
from emacli.recognise import words
from emacli.recognise.ema_keys import StoredEma
from emacli.recognise.explanation import NAME, STRUCTURE, Basis
from emacli.recognise.state_dicts import Tensors, below
from emacli.tensors.records import Weight

Lags = Mapping[tuple[str, str], bool]  # by the locations of raw weights and of a copy: whether the copy lags

MOST_MIRRORS = 4
MOST_COMPARED = 32  # networks or sibling modules; more are a log, an ensemble or a model's layers
SMALLEST_SHARE = 0.1  # of a state dict's values; smaller modules that look alike are layers


@dataclass(frozen=True, eq=False)
class Mirror:
    """Two locations whose tensors have the same names and shapes, and whose roles nothing else settles."""

    first: str
    second: str
    first_tensors: Tensors
    second_tensors: Tensors  # by the same keys
    networks: tuple[WeightSet, ...] = ()  # the state dict of each side, which is one and the same for two prefixes
    prefixes: tuple[str, ...] = ("", "")

    def reversed(self) -> "Mirror":
        tensors = (self.second_tensors, self.first_tensors)
        return Mirror(self.second, self.first, *tensors, self.networks[::-1], self.prefixes[::-1])

    def is_unrelated(self) -> bool:
        """Whether the values show two separate trainings, as those of a student and its teacher in distillation do."""
        from emacli.recognise.values import is_far  # which loads NumPy

        return is_far(self.second_tensors, self.first_tensors)


def find_mirrors(networks: list[WeightSet], main: WeightSet | None) -> list[Mirror]:
    """Those of the main network, if that is known. So a critic and its target beside an actor are not among them."""
    usable = [network for network in networks if not network.problem][:MOST_COMPARED]
    found = [
        _mirror((first, second), ("", ""))
        for first, second in combinations(usable, 2)
        if main in (None, first, second) and not _are_helpers(first.location, second.location)
    ]
    if main and not any(found) and not main.problem:
        found = [*_between_modules(main)]
    return [mirror for mirror in found if mirror][:MOST_MIRRORS]


def emas_among(mirrors: list[Mirror], lags: Lags) -> dict[StoredEma, Basis]:
    """The sides that are averages of their other sides, each with how that is known."""
    verdicts = list(filter(None, (_with_average_second(mirror, lags) for mirror in mirrors)))
    averages = {pair.second for pair, _ in verdicts}
    # A slow EMA lags a fast one too, and may lag two networks that stay close to each other.
    pairs = {pair.second: (pair, basis) for pair, basis in reversed(verdicts) if pair.first not in averages}
    return {_as_ema(pair): basis for pair, basis in reversed(pairs.values())}


def _with_average_second(mirror: Mirror, lags: Lags) -> tuple[Mirror, Basis] | None:
    orders = (mirror, mirror.reversed())
    for pair in orders:
        if lags.get((pair.first, pair.second)):
            return pair, STRUCTURE
    for pair in orders:
        is_named = _is_named_as_teacher(pair.second) and not _is_named_as_teacher(pair.first)
        if is_named and (pair.first, pair.second) not in lags and not pair.is_unrelated():
            return pair, NAME
    return None


def _as_ema(pair: Mirror) -> StoredEma:
    """Under the raw side's names. A lagging module stays in its state dict too, so that the trainer can load that."""
    (network, copy), (prefix, copy_prefix) = pair.networks, pair.prefixes
    tensors = pair.second_tensors if copy is network else copy.tensors
    keys = {prefix + name: copy.wrapped.get(copy_prefix + name, copy_prefix + name) for name in tensors}
    return StoredEma(pair.second, {prefix + name: tensor for name, tensor in tensors.items()}, keys, network=network)


def _is_named_as_teacher(location: str) -> bool:
    return words.has(location, "teacher", "other_average") and not words.has(location, "negation")


def _between_modules(network: WeightSet) -> list[Mirror]:
    pairs = _modules_with_like_names(tuple(network.tensors))
    mirrors = list(filter(None, (_mirror((network, network), prefixes) for prefixes in pairs)))
    smallest = SMALLEST_SHARE * _size(network.tensors.values()) if mirrors else 0
    # A small `teacher_head` counts beside a large `teacher_backbone`.
    marks = {_marks(*mirror.prefixes) for mirror in mirrors if _size(mirror.first_tensors.values()) >= smallest}
    return [mirror for mirror in mirrors if _marks(*mirror.prefixes) in marks]


@lru_cache(maxsize=8)  # the saves of a run have the same names
def _modules_with_like_names(names: tuple[str, ...]) -> list[tuple[str, str]]:
    """Pairs of sibling modules with layers of the same names, at the first level where the model branches."""
    trunk = "".join(commonprefix(names).rpartition(".")[:2])  # noqa: RUF071 - these are no file paths
    modules: dict[str, set[str]] = {}
    for name in names:
        module, dot, rest = name[len(trunk) :].partition(".")
        if dot:
            modules.setdefault(f"{trunk}{module}.", set()).add(rest)
    pairs = [
        (a, b)
        for a, b in combinations(list(modules)[:MOST_COMPARED], 2)
        if _marks(a, b) and not _are_helpers(a, b)
        if 2 * len(modules[a] & modules[b]) > min(len(modules[a]), len(modules[b]))
    ]
    # Single layers look alike in any model, so they count only by name, or beside a deeper pair.
    marks = {_marks(a, b) for a, b in pairs if words.has(a + b, "teacher") or any("." in name for name in modules[a])}
    return [pair for pair in pairs if _marks(*pair) in marks]


def _marks(a: str, b: str) -> frozenset[str]:
    """The words that tell two modules apart. Numbered layers have none."""
    return frozenset(words.split(a)) ^ frozenset(words.split(b))


def _are_helpers(*locations: str) -> bool:
    """Whether all only help the training, as a critic and its target do."""
    return all(words.has(location, "auxiliary") for location in locations)


def _mirror(networks: tuple[WeightSet, WeightSet], prefixes: tuple[str, str]) -> Mirror | None:
    """None unless most of each side is in the other. An average may lack a head or buffers."""
    first, second = (below(network.tensors, prefix) for network, prefix in zip(networks, prefixes, strict=True))
    names = [name for name, tensor in first.items() if name in second and second[name].shape == tensor.shape]
    if all(first[name].identity == second[name].identity for name in names):
        return None
    if 2 * _size(first[name] for name in names) <= max(_size(first.values()), _size(second.values())):
        return None
    locations = [
        f"{network.location}.{prefix}*".lstrip(".") if prefix else network.location
        for network, prefix in zip(networks, prefixes, strict=True)
    ]
    shared = [{name: side[name] for name in names} for side in (first, second)]
    return Mirror(locations[0], locations[1], shared[0], shared[1], networks, prefixes)


def _size(tensors: Iterable[Weight]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)
