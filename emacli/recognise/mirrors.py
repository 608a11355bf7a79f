"""Finds two copies of one network in a save. If one lags the other, it is its EMA, whatever it is called.

One save cannot show a lag. So the series measures it on the pairs found here, and has each save described again.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations

from emacli.manifest import WeightSet
from emacli.recognise import words
from emacli.recognise.explanation import NAME, STRUCTURE, Basis
from emacli.tensors.records import Weight

Tensors = dict[str, Weight]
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


def find_mirrors(networks: list[WeightSet], main: WeightSet | None) -> list[Mirror]:
    """Those of the main network, if that is known. So a critic and its target beside an actor are not among them."""
    usable = [network for network in networks if not network.problem][:MOST_COMPARED]
    found = [
        _mirror((first, second), ("", "")) for first, second in combinations(usable, 2) if main in (None, first, second)
    ]
    if main and not any(found) and not main.problem:
        found = list(_between_modules(main))
    return [mirror for mirror in found if mirror][:MOST_MIRRORS]


def with_average_second(mirror: Mirror, lags: Lags) -> tuple[Mirror, Basis] | None:
    """The pair as raw weights and their average, and how that is known. None if neither is an average."""
    orders = (mirror, mirror.reversed())
    for pair in orders:
        if lags.get((pair.first, pair.second)):
            return pair, STRUCTURE
    for pair in orders:
        is_named = _is_named_as_teacher(pair.second) and not _is_named_as_teacher(pair.first)
        if is_named and (pair.first, pair.second) not in lags:
            from emacli.recognise.values import is_far  # which loads NumPy

            # A teacher with unrelated values was trained elsewhere, for distillation.
            return None if is_far(pair.second_tensors, pair.first_tensors) else (pair, NAME)
    return None


def _is_named_as_teacher(location: str) -> bool:
    return words.has(location, "teacher", "other_average") and not words.has(location, "negation")


def _between_modules(network: WeightSet) -> Iterator[Mirror]:
    for prefixes in _modules_with_like_names(tuple(network.tensors)):
        mirror = _mirror((network, network), prefixes)
        if not mirror or _size(mirror.first_tensors.values()) < SMALLEST_SHARE * _size(network.tensors.values()):
            continue
        if not all(words.has(prefix, "auxiliary") for prefix in prefixes):  # a critic and its target
            yield mirror


@lru_cache(maxsize=8)  # the saves of a run have the same names
def _modules_with_like_names(names: tuple[str, ...]) -> list[tuple[str, str]]:
    """Pairs of sibling modules with layers of the same names, at the first level where the model branches."""
    first, last = min(names, default=""), max(names, default="")
    trunk = ""
    while (dot := first.find(".", len(trunk))) > 0 and last.startswith(first[: dot + 1]):
        trunk = first[: dot + 1]
    modules: dict[str, set[str]] = {}
    for name in names:
        module, _, rest = name[len(trunk) :].partition(".")
        if "." in rest:  # a single layer is no network
            modules.setdefault(f"{trunk}{module}.", set()).add(rest)
    return [
        (a, b)
        for a, b in combinations(list(modules)[:MOST_COMPARED], 2)
        if re.sub(r"[_\d]", "", a) != re.sub(r"[_\d]", "", b)  # numbered layers
        if 2 * len(modules[a] & modules[b]) > min(len(modules[a]), len(modules[b]))
    ]


def _mirror(networks: tuple[WeightSet, WeightSet], prefixes: tuple[str, str]) -> Mirror | None:
    """None unless most of each side is in the other. An average may lack a head or buffers."""
    first, second = (_below(network.tensors, prefix) for network, prefix in zip(networks, prefixes, strict=True))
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


def _below(tensors: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _size(tensors: Iterable[Weight]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)
