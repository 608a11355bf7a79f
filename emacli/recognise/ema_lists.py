"""Names the tensors of an EMA that is saved as a bare list, as diffusers and torch-ema do.

Shapes and order come first, as they cost no reads. Where they leave doubt, each entry is the average of the raw weight
that it correlates with, which takes one short read of each tensor. What is still in doubt after that is refused.
"""

import math
from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from emacli.base.spelling import option
from emacli.base.text import counted
from emacli.base.threads import map_ahead
from emacli.profiles.schedules import Floats
from emacli.recognise.ema_keys import NoMatchError
from emacli.recognise.state_dicts import Tensors
from emacli.recognise.values import head
from emacli.tensors.gather import same_values
from emacli.tensors.names import BATCH_NORM
from emacli.tensors.records import Shape, Weight

Matches = dict[int, str]  # from a position in the list to a raw weight's name

VALUES, FEWEST_VALUES = 1024, 8  # of each tensor
SPOT_CHECKS = 32  # entries whose values must bear out a match by order
RELATED = 0.3  # a correlation; by chance, that of 1,024 values stays below 0.15


def names_of_list(
    entries: list[Weight], raw: Tensors, frozen: Sequence[str], group_sizes: Sequence[int] | None, is_remote: bool
) -> list[str]:
    """The raw weight that each entry is the average of.

    `group_sizes` cuts the list into an optimizer's parameter groups, each of which is in the order of `raw`. It is
    None if that order means nothing, as in safetensors, which sorts its names.
    """
    match = _ListMatch(entries, _parameters(entries, raw, frozen), is_remote)
    match.check_shapes()
    if group_sizes is not None:
        with suppress(NoMatchError):
            if match.is_borne_out(names := match.by_order({}, group_sizes)):
                return names
    known = match.by_values()
    if group_sizes is not None:
        with suppress(NoMatchError):  # the list may be in another order after all
            return match.by_order(known, group_sizes)
    return match.by_neighbours(known)


def _parameters(entries: list[Weight], raw: Tensors, frozen: Sequence[str]) -> Tensors:
    """The raw weights that the list may hold."""
    if Counter(entry.shape for entry in entries) == Counter(tensor.shape for tensor in raw.values()):
        return raw
    first_names = {tensor.identity: name for name, tensor in reversed(raw.items())}  # tied weights are listed once
    return {
        name: tensor
        for name, tensor in raw.items()
        if first_names[tensor.identity] == name and tensor.dtype.averages and not name.endswith(BATCH_NORM)
        if not any(fnmatchcase(name, pattern) for pattern in frozen)
    }


class _ListMatch:
    def __init__(self, entries: list[Weight], raw: Tensors, is_remote: bool) -> None:
        self.entries, self.raw, self.is_remote = entries, raw, is_remote
        self.samples: dict[int, Floats] = {}  # by the id of the tensor
        self.positions: dict[Shape, list[int]] = {}
        self.names: dict[Shape, list[str]] = {entry.shape: [] for entry in entries}
        for position, entry in enumerate(entries):
            self.positions.setdefault(entry.shape, []).append(position)
        for name, tensor in raw.items():
            self.names.setdefault(tensor.shape, []).append(name)
        sizes = Counter(name.rpartition(".")[0] for name in raw)
        layers = [layer for layer, size in sizes.items() if size == 2 and f"{layer}.weight" in raw]
        self.biases = {f"{layer}.weight": f"{layer}.bias" for layer in layers}  # of layers that hold nothing else

    def check_shapes(self) -> None:
        for shape, positions in self.positions.items():
            if len(positions) > len(self.names[shape]):
                raise NoMatchError(f"{self._counts()}, but none is left for shape {shape}")

    def by_order(self, known: Matches, group_sizes: Sequence[int]) -> list[str]:
        """The one choice of raw weights, in their order, that has the list's shapes and agrees with what is known."""
        claimed = set(known.values())

        def first_fit(positions: Sequence[int], candidates: list[str]) -> list[str]:
            found: list[str] = []
            for name in candidates:
                if len(found) < len(positions):
                    position = positions[len(found)]
                    is_free = position not in known and name not in claimed
                    if known.get(position) == name or (is_free and self._fits(position, name)):
                        found.append(name)
            return found

        names: list[str] = []
        for size in group_sizes if sum(group_sizes) == len(self.entries) else [len(self.entries)]:
            positions, taken = range(len(names), len(names) + size), set(names)
            free = [name for name in self.raw if name not in taken]
            earliest, latest = first_fit(positions, free), first_fit(positions[::-1], free[::-1])[::-1]
            if len(earliest) < size or earliest != latest:
                raise NoMatchError
            names += earliest
        return names

    def is_borne_out(self, names: list[str]) -> bool:
        """Whether none of a few entries is unrelated to the raw weight that it was given."""
        doubtful = [position for position, entry in enumerate(self.entries) if len(self.names[entry.shape]) > 1]
        checked = doubtful[:: len(doubtful) // SPOT_CHECKS + 1]
        averages = self._samples([self.entries[position] for position in checked])
        raws = self._samples([self.raw[names[position]] for position in checked])
        return all(a @ b > RELATED for a, b in zip(averages, raws, strict=True) if a.any() and b.any())

    def by_values(self) -> Matches:
        """The entries that their values give away. Each match leaves the others fewer rivals."""
        known: Matches = {}
        while found := self._best_matches(known, {}):
            known |= found
        return known

    def _best_matches(self, known: Matches, possible: dict[int, set[str]]) -> Matches:
        """Of the entries and raw weights that are left. `possible` limits the names of some entries."""
        found: Matches = {}
        for positions, names in self._unmatched(known):
            if len(names) == 1 or math.prod(self.raw[names[0]].shape) < FEWEST_VALUES:
                continue
            averages = np.array(self._samples([self.entries[position] for position in positions]))
            raws = np.array(self._samples([self.raw[name] for name in names]))
            allowed = np.ones((len(positions), len(names)), bool)
            for row, position in enumerate(positions):
                if position in possible:
                    allowed[row] = [name in possible[position] for name in names]
            pairs = _clear_pairs(averages, raws, allowed)
            if not pairs and len(positions) == len(names) > 2:
                # Layers that began as copies of each other differ only in what is left once their mean is gone.
                pairs = _clear_pairs(averages - averages.mean(axis=0), raws - raws.mean(axis=0), allowed)
            found |= {positions[row]: names[column] for row, column in pairs}
        return found

    def by_neighbours(self, by_values: Matches) -> list[str]:
        """Name the rest by elimination, and by the fact that `parameters()` lists each module in one piece."""
        known, is_inferred = by_values | self._by_elimination(by_values), False
        while inferred := self._biases(known) or self._within_modules(known):
            known, is_inferred = known | inferred, True
            known |= self._by_elimination(known)
        known |= self._interchangeable(known)
        names = [known[position] for position in sorted(known)]
        if len(names) == len(self.entries) and (not is_inferred or _has_modules_in_one_piece(names)):
            return names
        positions, candidates = next(
            pair for pair in self._unmatched(by_values if is_inferred else known) if pair[1][1:]
        )
        remedy = "Load it into the model with the trainer's code, and save that state dict"
        if len(candidates) > len(positions):
            remedy = f"Name the tensors that the list leaves out with {option('frozen', 'GLOB')}"
        raise NoMatchError(
            f"{self._counts()}; an entry of shape {self.entries[positions[0]].shape} could be '{candidates[0]}' or "
            f"'{candidates[-1]}', and the values do not tell. {remedy}"
        )

    def _unmatched(self, known: Matches) -> list[tuple[list[int], list[str]]]:
        """For each shape that has any: the entries without a name, and the names that are left for them."""
        claimed = set(known.values())
        return [
            (left, [name for name in self.names[shape] if name not in claimed])
            for shape, positions in self.positions.items()
            if (left := [position for position in positions if position not in known])
        ]

    def _surely_listed(self, known: Matches) -> list[tuple[list[int], list[str]]]:
        """The same, where the list can leave out none of those names."""
        return [(positions, names) for positions, names in self._unmatched(known) if len(positions) == len(names)]

    def _by_elimination(self, known: Matches) -> Matches:
        return {positions[0]: names[0] for positions, names in self._unmatched(known) if len(names) == 1}

    def _biases(self, known: Matches) -> Matches:
        """A layer lists its bias right after its weight."""
        left = {name for _, names in self._surely_listed(known) for name in names}
        biases = {at + 1: self.biases[name] for at, name in known.items() if name in self.biases}
        return {at: name for at, name in biases.items() if name in left and at not in known and self._fits(at, name)}

    def _within_modules(self, known: Matches) -> Matches:
        """Entries with one name left in the modules of their matched neighbours, or one that their values prefer."""
        possible, biases = self._names_near(known), set(self.biases.values())
        # An entry after an unmatched one may be its bias. One after a matched entry is not, or it would be known.
        fits = {at: names - biases for at, names in possible.items() if at == 0 or at - 1 in known}
        found = {next(iter(names)): at for at, names in fits.items() if len(names) == 1}
        return {at: name for name, at in found.items()} or self._best_matches(known, possible)

    def _names_near(self, known: Matches) -> dict[int, set[str]]:
        """The names that each unmatched entry can have without cutting a module in two."""
        matched_modules = {module for name in known.values() for module in _modules(name)}
        order = sorted(known)
        neighbours = ["", *(known[position] for position in order), ""]
        possible = {}
        for positions, names in self._surely_listed(known):
            by_module: dict[str, list[str]] = {}
            for name in names:
                innermost = next((module for module in _modules(name) if module in matched_modules), "")
                by_module.setdefault(innermost, []).append(name)
            for position in positions:
                gap = bisect(order, position)
                before, after = _modules(neighbours[gap]), _modules(neighbours[gap + 1])
                shared = next(module for module in before if module in after)
                modules = [module for module in {*before, *after} if module.startswith(shared)]
                possible[position] = {name for module in modules for name in by_module.get(module, ())}
        return possible

    def _interchangeable(self, known: Matches) -> Matches:
        """Entries that are all equal, such as norms that were never trained, can take their names in any order."""
        found: Matches = {}
        for positions, names in self._surely_listed(known):
            if all(same_values(self.entries[positions[0]], self.entries[position]) for position in positions[1:]):
                found.update(zip(positions, names, strict=True))
        return found

    def _fits(self, position: int, name: str) -> bool:
        return position < len(self.entries) and self.entries[position].shape == self.raw[name].shape

    def _samples(self, tensors: list[Weight]) -> list[Floats]:
        """Each is read once."""
        new = [tensor for tensor in tensors if id(tensor) not in self.samples]
        read = map_ahead(_sample, new, 16) if self.is_remote else map(_sample, new)
        self.samples.update(zip(map(id, new), read, strict=True))
        return [self.samples[id(tensor)] for tensor in tensors]

    def _counts(self) -> str:
        listed = counted(len(self.entries), "tensor")
        return f"it lists {listed} without names, and the model has {len(self.raw):,} parameters"


def _sample(tensor: Weight) -> Floats:
    """Its first values, scaled so that the product of two samples is their correlation. Zeros if they are all alike."""
    count = min(VALUES, math.prod(tensor.shape))
    if tensor.dtype.kind != "float" or count < FEWEST_VALUES or not np.ptp(values := head(tensor, count)):
        return np.zeros(count)
    centred: Floats = values - values.mean()
    return centred / max(float(np.linalg.norm(centred)), 1e-300)


def _clear_pairs(averages: Floats, raws: Floats, allowed: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """The rows of the two that correlate better with each other than with any rival, by more than chance gives."""
    # Rounding is all that is left of samples that were equal, and it must not be scaled up.
    averages, raws = (rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-9) for rows in (averages, raws))
    # Fisher's z of a correlation of n values has a standard error of 1 / sqrt(n - 3).
    scores = np.arctanh(np.clip(averages @ raws.T, 0, 1 - 1e-12)) * allowed
    margin = max(RELATED, 4 / math.sqrt(raws.shape[1] - 3))
    pairs = []
    for row, column in enumerate(scores.argmax(axis=1)):
        next_raw = np.delete(scores[row], column).max()
        next_average = np.delete(scores[:, column], row).max(initial=0)
        # A slow EMA can be nearer to a frozen copy of its start, which the list may leave out.
        may_be_a_copy = len(raws) > len(averages) and next_raw > margin
        if scores[row, column] > max(next_raw, next_average) + margin and not may_be_a_copy:
            pairs.append((row, int(column)))
    return pairs


def _modules(name: str) -> list[str]:
    """The prefixes of the modules that hold a tensor, from its layer out to the whole model."""
    return [name[: index + 1] for index in reversed(range(len(name))) if name[index] == "."] + [""]


def _has_modules_in_one_piece(names: list[str]) -> bool:
    paths = [name.split(".") for name in names]
    for depth in range(1, max(map(len, paths))):
        stretches = [module for module, _ in groupby(tuple(path[:depth]) for path in paths)]
        if len(set(stretches)) < len(stretches):
            return False
    return True
