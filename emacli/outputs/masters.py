"""Finds the master weights that an optimizer keeps, and the weights that each is the master of.

A trainer that resumes overwrites its weights with them, so a bundle must rewrite them or be refused.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import numpy as np

from emacli.base.spelling import option
from emacli.manifest import WeightSet
from emacli.recognise import words
from emacli.recognise.facts import children
from emacli.recognise.words import WORDS
from emacli.tensors import floats
from emacli.tensors.dtypes import DType
from emacli.tensors.gather import blocks
from emacli.tensors.records import WEIGHT_TYPES, Deferred, Piece, Shape, Sharded, Tensor, Unreadable, Weight
from emacli.tensors.windows import unflattened

MASTER, PLAIN_MASTER = WORDS["master"].keys(), WORDS["plain_master"].keys()
SAMPLE = 4096  # values that tell whose master a nameless tensor is
Name = tuple[str, ...]  # a dotted path, in pieces


def weights_alone() -> str:
    """The remedy where master weights cannot be rewritten."""
    return f"write the weights alone with {option('format', 'dcp')}, and load them without the optimizer"


@dataclass
class Masters:
    found: dict[object, list[Weight]] = field(default_factory=dict)  # by the identity of the weight
    buckets: dict[str, Weight] = field(default_factory=dict)  # of many weights and padding, by their places
    unmatched: list[str] = field(default_factory=list)  # their places

    def add(self, weight: Weight, master: Weight) -> None:
        self.found.setdefault(weight.identity, []).append(master)


def find_masters(roots: Sequence[tuple[tuple[Any, ...], Any]], sets: Sequence[WeightSet]) -> Masters:
    """`roots` are saved objects, each with its path. Those of `sets` that are no averages may have masters."""
    masters, leaves = Masters(), [leaf for path, root in roots for leaf in _marked_leaves(path, root)]
    if not leaves:
        return masters
    known = {tensor.identity for own in sets for tensor in own.tensors.values()}
    named, nameless = _by_name([own for own in sets if not own.is_average]), []
    for name, value in leaves:
        if type(value) in WEIGHT_TYPES and (value.identity in known or 0 in value.shape):
            continue
        owners, role = _owners(name, named)
        if not (_is_role(name, role) if owners else _is_master(name)):
            continue
        if isinstance(value, Deferred) and not children(value.load()):  # a setting, such as `master_weights`
            continue
        place, is_known_name = ".".join(name), role in PLAIN_MASTER or not MASTER.isdisjoint(name)
        if type(value) not in WEIGHT_TYPES or value.dtype.kind != "float":
            masters.unmatched.append(place)
        elif _is_bucket(name, value):
            masters.buckets[place] = value
        elif is_known_name and len(owners) == 1 and (master := _in_shape(value, owners[0].shape)):
            masters.add(owners[0], master)
        elif owners:
            _match_values([(place, value)], owners, masters)
        else:
            nameless.append((place, value))
    _match_values(nameless, [weight for own in named.values() for weight in own], masters)
    return masters


def _marked_leaves(path: tuple[Any, ...], root: Any) -> Iterator[tuple[Name, Any]]:
    """The tensors and unread objects that have a master's word anywhere in their path."""
    pending, seen = [(root, tuple(map(str, path)))], set()
    while pending:
        node, trail = pending.pop()
        for key, child in children(node).items():
            name = (*trail, *str(key).partition("/shard_")[0].split("."))
            if type(child) in (Tensor, Sharded, Deferred, Unreadable):
                if any(map(_is_marked, name)):
                    yield name, child
            elif id(child) not in seen and not isinstance(child, str | int | float):
                seen.add(id(child))
                pending.append((child, name))


def _by_name(networks: Sequence[WeightSet]) -> dict[Name, list[Weight]]:
    named: dict[Name, dict[object, Weight]] = {}
    for network in networks:
        for name, weight in network.tensors.items():
            for own in (name, network.wrapped.get(name, name)) if weight.dtype.kind == "float" else ():
                named.setdefault(tuple(own.split(".")), {})[weight.identity] = weight
    return {name: list(own.values()) for name, own in named.items()}


def _owners(name: Name, named: dict[Name, list[Weight]]) -> tuple[list[Weight], str]:
    """The weights that an entry is named after, as `role.NAME` or `NAME.role`, and that role."""
    for start in range(1, len(name)):
        if name[start:] in named:
            return named[name[start:]], name[start - 1]
        if name[start:-1] in named:
            return named[name[start:-1]], name[-1]
    return [], ""


@lru_cache(maxsize=8192)
def _is_marked(piece: str) -> bool:
    return piece in MASTER or piece in PLAIN_MASTER or any(own in piece.lower() for own in WORDS["master_fragment"])


def _is_in_optimizer(name: Name) -> bool:
    return any(words.has(piece, "optimizer") for piece in name)


def _is_role(name: Name, role: str) -> bool:
    """A wrapper's prefix may stand between the role and the name that follows it."""
    return role in MASTER or (_is_marked(role) and _is_in_optimizer(name)) or (name[-1] != role and _is_master(name))


def _is_master(name: Name) -> bool:
    """Of an entry that is named after no weight. `main` or `param` may as well name a layer or an optimizer."""
    if not (WORDS["moment"].keys() - MASTER).isdisjoint(name) or name[-1] == "step":
        return False
    roles = [piece for piece in name if not piece.isdecimal()][-1:]
    roles += [after for before, after in pairwise(name) if before == "state"]
    return not MASTER.isdisjoint(name) or (_is_in_optimizer(name) and any(map(_is_marked, roles)))


def _is_bucket(name: Name, master: Weight) -> bool:
    """Such as `bucket_idx_0.param`."""
    return len(master.shape) == 1 and any(piece.rstrip("0123456789") in WORDS["bucket"] for piece in name[-2:-1])


def _in_shape(master: Weight, shape: Shape) -> Weight | None:
    """Megatron-Core may store each rank's block flattened: how many along each dimension, then a block's values."""
    if master.shape == shape:
        return master
    *counts, length = master.shape or (0,)
    if not isinstance(master, Sharded) or master.flat or len(counts) != len(shape):
        return None
    block = tuple(size // count for size, count in zip(shape, counts, strict=True))
    if math.prod(block) != length or math.prod(master.shape) != math.prod(shape):
        return None
    return Sharded(master.dtype, shape, partial(_blocks, block), master)


def _blocks(block: Shape, master: Sharded) -> list[Piece]:
    pieces = []
    for (*first, start), chunk in master.pieces():
        if chunk.strides:
            raise ValueError("a flattened chunk with strides")
        for number, position in enumerate(np.ndindex(chunk.shape[:-1])):
            run = chunk._replace(
                shape=chunk.shape[-1:], offset=chunk.offset + number * chunk.shape[-1] * chunk.dtype.size
            )
            origin = [(a + b) * size for a, b, size in zip(first, position, block, strict=True)]
            for corner, piece in unflattened(block, start, run):
                pieces.append((tuple(a + b for a, b in zip(origin, corner, strict=True)), piece))
    return pieces


def _match_values(nameless: list[tuple[str, Weight]], weights: list[Weight], masters: Masters) -> None:
    """A master rounds to its weight, or to the flat buffer that several weights view. Only a lone match counts."""
    shapes = {master.shape for _, master in nameless}
    candidates: dict[tuple[Shape, DType], dict[bytes, list[list[Weight]]]] = {}
    for whole, members in _wholes(weights) if nameless else ():
        if whole.shape in shapes:
            sample = b"".join(block.tobytes() for block in blocks(whole, SAMPLE))
            candidates.setdefault((whole.shape, whole.dtype), {}).setdefault(sample, []).append(members)
    for place, master in nameless:
        values = floats.decode(np.concatenate(list(blocks(master, SAMPLE))), master.dtype)
        matches = [
            members
            for (shape, dtype), own in candidates.items()
            if shape == master.shape
            for members in own.get(floats.encode(values, dtype).tobytes(), ())
        ]
        views = [_view(master, weight) for weight in matches[0]] if len(matches) == 1 else [None]
        if None in views:
            masters.unmatched.append(place)
            continue
        for weight, view in zip(matches[0], filter(None, views), strict=True):
            masters.add(weight, view)


def _wholes(weights: list[Weight]) -> Iterator[tuple[Weight, list[Weight]]]:
    """Each weight, and each buffer that is not just one weight, with the weights in it."""
    buffers: dict[Tensor, list[Weight]] = {}
    for weight in {weight.identity: weight for weight in weights}.values():
        yield weight, [weight]
        if isinstance(weight, Tensor) and weight.shape != (flat := (weight.storage.size // weight.dtype.size,)):
            buffers.setdefault(Tensor(weight.dtype, flat, weight.storage), []).append(weight)
    yield from buffers.items()


def _view(master: Weight, weight: Weight) -> Weight | None:
    if master.shape == weight.shape:
        return master
    if not isinstance(master, Tensor) or not isinstance(weight, Tensor) or master.strides:
        return None
    offset = master.offset + weight.offset // weight.dtype.size * master.dtype.size
    return master._replace(shape=weight.shape, offset=offset, strides=weight.strides)
