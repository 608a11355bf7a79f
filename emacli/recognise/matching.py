"""How an average's names map to its network's."""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from emacli.base.text import counted, listing
from emacli.tensors.names import BATCH_NORM
from emacli.tensors.records import Weight

_FLATTENINGS: tuple[Callable[[str], str], ...] = (
    str,
    lambda name: name.replace(".", ""),
    lambda name: name.replace(".", "_"),
    lambda name: name.replace(".", "-"),
    lambda name: name.replace(".", "__"),
    lambda name: name.replace(".", "/"),
)


class Undecided(Exception):
    """An average's tensors cannot be named with certainty. The message says why."""


def match_names(
    average: dict[str, Weight], raw: dict[str, Weight], prefixes: Sequence[str], search: bool
) -> dict[str, str] | None:
    """Map raw names to the average's, forwards, since dropping dots cannot be undone.

    The average's names are relative to one of `prefixes`, or with `search` to whichever one submodule fits.
    """
    for prefix in prefixes:
        if mapping := _match_under(average, raw, prefix):
            return mapping
    if not search:
        return None
    probe = max(average, key=len)
    candidates = {
        name[: dot.end()]
        for flatten in _FLATTENINGS
        for name in raw
        if flatten(name).endswith(probe)
        for dot in re.finditer(r"\.", name)
        if flatten(name[dot.end() :]) == probe
    }
    fits = {prefix: mapping for prefix in sorted(candidates) if (mapping := _match_under(average, raw, prefix))}
    if len(fits) > 1:
        raise Undecided(
            f"its names fit several submodules equally ({listing(fits)}). A leading dot in --source takes it as stored"
        )
    return next(iter(fits.values()), None)


def _match_under(average: dict[str, Weight], raw: dict[str, Weight], prefix: str) -> dict[str, str] | None:
    below = [name for name in raw if name.startswith(prefix)]
    for flatten in _FLATTENINGS:
        mapping = {
            name: short
            for name in below
            if (short := flatten(name[len(prefix) :])) in average and average[short].shape == raw[name].shape
        }
        if len(set(mapping.values())) == len(average):
            if len(mapping) > len(average):
                raise Undecided("several raw names become the same name once their dots are gone")
            return mapping
    return None


def match_positions(
    average: list[Weight], raw: dict[str, Weight], frozen: Sequence[str], sizes: Sequence[int] = ()
) -> list[str]:
    """Name a list that is in `parameters()` order, if only one choice of raw tensors has its shapes.

    `sizes` cuts the list into an optimizer's parameter groups, each of which is in that order.
    """
    shapes = [tensor.shape for tensor in average]
    if not sizes and shapes == [tensor.shape for tensor in raw.values()]:
        return list(raw)
    first_names = {tensor.identity: name for name, tensor in reversed(raw.items())}  # tied weights are listed once
    parameters = {
        name: tensor.shape
        for name, tensor in raw.items()
        if first_names[tensor.identity] == name
        and tensor.dtype.averages
        and not name.endswith(BATCH_NORM)
        and not any(fnmatchcase(name, pattern) for pattern in frozen)
    }
    counts = (
        f"it lists {counted(len(shapes), 'tensor')} without names, and the model has {len(parameters):,} parameters"
    )
    names: list[str] = []
    for size in sizes or [len(shapes)]:
        wanted = shapes[len(names) : len(names) + size]
        taken = set(names)
        free = [(name, shape) for name, shape in parameters.items() if name not in taken]
        earliest, latest = _greedy(wanted, free), _greedy(wanted[::-1], free[::-1])[::-1]
        if len(earliest) < len(wanted):
            raise Undecided(f"{counts}, but none is left for shape {wanted[len(earliest)]}")
        for shape, early, late in zip(wanted, earliest, latest, strict=True):
            if early != late:
                raise Undecided(
                    f"{counts}; an entry of shape {shape} could be '{early}' or '{late}'. "
                    "Name the tensors that the list leaves out with --frozen GLOB"
                )
        names += earliest
    return names


def _greedy(shapes: list[tuple[int, ...]], candidates: list[tuple[str, tuple[int, ...]]]) -> list[str]:
    names: list[str] = []
    for name, shape in candidates:
        if len(names) < len(shapes) and shape == shapes[len(names)]:
            names.append(name)
    return names
