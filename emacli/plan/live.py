"""Matches a plan's tensors to those of a model in memory, before anything is written."""

from collections.abc import Iterable, Mapping
from typing import Protocol, TypeVar

import numpy as np

from emacli.base.errors import EmacliError
from emacli.base.spelling import option
from emacli.base.text import counted, listing
from emacli.plan.lora.names import find_modules
from emacli.plan.tensors import Entry, quantized_names
from emacli.tensors.dtypes import DType
from emacli.tensors.gather import blocks
from emacli.tensors.names import unwrapped
from emacli.tensors.records import Shape

COMPARED = 1 << 14  # values; weights that were trained apart differ everywhere


class Target(Protocol):
    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> Shape: ...


T = TypeVar("T", bound=Target)


def fitted(entries: list[Entry], targets: Mapping[str, T], where: str) -> list[tuple[Entry, T]]:
    """One entry for each tensor of the model, in that tensor's type. Tied names share one target object."""
    by_name = {name: entry for entry in entries for name in entry.names}
    names = _same_names(by_name, targets)
    if extra := [name for name in by_name if name not in names]:
        raise EmacliError(
            f"{where}: it lacks {counted(len(extra), 'key')} that the inputs have: {listing(extra)}. Its own look "
            f"like {listing(targets, 2)}. {option('module')} takes one submodule of the inputs"
        )
    sources: dict[int, list[str]] = {}
    for name in by_name:
        sources.setdefault(id(targets[names[name]]), []).append(name)
    if unfilled := [name for name, target in targets.items() if id(target) not in sources]:
        raise EmacliError(f"{where}: it has {counted(len(unfilled), 'key')} that the inputs lack: {listing(unfilled)}")

    pairs = []
    for own in sources.values():
        entry, target = by_name[own[0]], targets[names[own[0]]]
        _check_fits(own[0], entry, target, where)
        for twin in own[1:]:
            if by_name[twin] is not entry and not _start_alike(entry, by_name[twin]):
                raise EmacliError(f"{where}: it ties '{own[0]}' to '{twin}', but they differ in the inputs. Untie them")
        pairs.append((Entry(own, entry.shape, target.dtype, entry.table, entry.row, entry.action, entry.order), target))
    return pairs


def _same_names(ours: Iterable[str], theirs: Iterable[str]) -> dict[str, str]:
    """Each of our names, to the model's. DDP may wrap the model or any part of it, on either side."""

    def bare(names: list[str]) -> dict[str, str]:
        if "_mod" not in (joined := "".join(names)) and "module" not in joined:
            return dict(zip(names, names, strict=True))
        plain = [".".join(part for part in name.split(".") if part != "module") for name in unwrapped(names)]
        return dict(zip(plain if len(set(plain)) == len(names) else unwrapped(names), names, strict=True))

    found = bare(list(theirs))
    return {name: found[plain] for plain, name in bare(list(ours)).items() if plain in found}


def _check_fits(name: str, entry: Entry, target: Target, where: str) -> None:
    if entry.shape != target.shape and find_modules((name,)):
        raise EmacliError(
            f"{where}: '{name}' has shape {target.shape}, but {entry.shape} in the averaged LoRA. Truncate that to "
            f"the model's rank with {option('lora_rank')}, or write it to a folder or an empty dict"
        )
    if entry.shape != target.shape:
        raise EmacliError(f"{where}: '{name}' has shape {target.shape}, but {entry.shape} in the inputs")
    if entry.dtype is target.dtype:
        return
    converts = entry.dtype.averages and entry.dtype.kind == target.dtype.kind and target.dtype.size > 1
    if not converts or (entry.dtype.size == 1 and entry.source_name in quantized_names(entry.table.layout)):
        raise EmacliError(f"{where}: '{name}' is {target.dtype}, but {entry.dtype} in the inputs")


def _start_alike(a: Entry, b: Entry) -> bool:
    first, second = a.table.tensor(a.row), b.table.tensor(b.row)
    alike = first.shape == second.shape and first.dtype is second.dtype
    return alike and all(map(np.array_equal, blocks(first, COMPARED), blocks(second, COMPARED)))
