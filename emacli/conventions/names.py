"""Tensor names: wrapper prefixes, what marks an average, and how an average's names map to the model's."""

import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from emacli.records import Weight
from emacli.text import counted, listing

WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_fpw_module|_forward_module)\."
)
BATCH_NORM = ("running_mean", "running_var", "num_batches_tracked")

_MARK = re.compile(r"(?:(?<![A-Za-z])(?:emas?|swa|EMA|SWA)|Ema|(?<=[a-z])EMA)(\d*)(?![a-z])")
_NEGATED = re.compile(r"(?<![a-z])(no|non|without)[-_]?ema", re.I)
_OTHER_MARKS = re.compile(r"(model|net|params|weights)_(avg|averaged?)|(avg|averaged?|shadow)_(model|params|weights)")
_OF_STATISTICS = re.compile(
    r"(?<![a-z])(vq|quanti[sz]er|codebook|loss|grads?|reward|norm|stats?|mean|var|std)(?![a-z])", re.I
)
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


@lru_cache(maxsize=4096)
def is_average_name(name: str) -> bool:
    return bool(_MARK.search(name) or _OTHER_MARKS.fullmatch(name)) and not _NEGATED.search(name)


def is_statistic_name(name: str) -> bool:
    """Without a raw twin, such a name is a running average of something other than weights."""
    return _OF_STATISTICS.search(name) is not None


def average_rank(name: str) -> float:
    """2 for `unet_ema2`, and 1 for `unet_ema` or `ema999`. Another kind of average comes after a plain EMA."""
    mark = _MARK.search(name)
    if not mark or "swa" in mark[0].lower() or re.search("best|prev|old", name):
        return 1.5
    return max(1, int(mark[1])) if len(mark[1]) == 1 else 1


def twin_name(name: str) -> str:
    """`unet` for `unet_ema` or `ema_unet`; empty for a bare `ema`."""
    marks = list(_MARK.finditer(name))
    if not marks:
        return name
    before, after = name[: marks[-1].start()], name[marks[-1].end() :]
    return re.sub("[-_]$", "", before) + after if before else re.sub("^[-_]", "", after)


def unwrapped(names: Iterable[str], leading: Sequence[str] = ("module.",)) -> list[str]:
    """Names without wrapper prefixes. A leading `module.` is a wrapper only if every name has it."""
    plain = list(names)
    joined = "".join(plain)
    if "_module." in joined or "_orig_mod." in joined:
        plain = [WRAPPERS.sub("", name) for name in plain]
    while plain and (prefix := next((p for p in leading if all(n.startswith(p) for n in plain)), None)):
        plain = [name[len(prefix) :] for name in plain]
    return plain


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
