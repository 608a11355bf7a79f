"""Tells a save that repeats another from one that only resembles it."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np
from zlib_ng.zlib_ng import crc32

from emacli.base.threads import map_ahead
from emacli.recognise.explanation import STRUCTURE, Exclusion, Explanation
from emacli.recognise.members import Member
from emacli.tensors.gather import Gatherer, blocks, first_difference
from emacli.tensors.table import OFFSET, Table

T = TypeVar("T")
R = TypeVar("R")
SAMPLED = 24
HEAD = 64  # values that tell trained tensors apart
MOST_DIGESTED, MOST_SHARDED = 4096, 64  # tensors


def fingerprint(table: Table) -> int:
    """Cheap, and equal for equal weights: the first values of a few tensors spread over the model."""
    names = sorted(table.layout.names)
    return _crc_of_heads(table, names[:: -(len(names) // SAMPLED + 1)], 64)


def digest(table: Table) -> int:
    """Of the first values of every tensor, so that a small head behind a frozen backbone counts too."""
    names = table.layout.names
    stride = -(-len(names) // (MOST_SHARDED if table.special else MOST_DIGESTED))
    return _crc_of_heads(table, sorted({*names[::stride], *names[-8:]}), 256)


def _crc_of_heads(table: Table, names: list[str], length: int) -> int:
    total = 0
    for name in names:
        for block in blocks(table.tensor(table.layout.rows[name]), most=length):
            total = crc32(block.data, total)
    return total


class _Spot(NamedTuple):
    """Where two saves differ."""

    term: int
    name: str
    element: int


def drop_repeats(members: list[Member], explanation: Explanation) -> list[Member]:
    """Keep one of each set of equal saves, a numbered one if possible. Different steps are never a repeat."""
    usable = [member for member in members if member.terms] if len(members) > 1 else []
    usable.sort(key=lambda m: (m.name.is_alias, m.step is None, not m.name.counters))
    all_have_steps = all(member.step is not None for member in usable)
    kinds = cache(lambda layout: frozenset(zip(layout.names, layout.dtypes, layout.shapes, strict=True)))
    keys = [(m.step if all_have_steps else None, *(kinds(term.table.layout) for term in m.terms)) for m in usable]
    twins: dict[Member, Member] = {}
    for equal in _equal_sets(_groups(usable, keys)):
        kept: list[Member] = []
        for member in equal:
            alike = (own for own in kept if member.step in (None, own.step) and _profiles(own) == _profiles(member))
            if twin := next(alike, None):
                twins[member] = twin
            else:
                kept.append(member)
    merged: dict[Member, Member] = {}
    for member in usable:
        if twin := twins.get(member):
            known = merged.get(twin, twin)
            metric = member.metric if known.metric is None else known.metric
            merged[twin] = replace(known, positions=known.positions + member.positions, metric=metric)
            exclusion = Exclusion(f"it repeats {twin}, and counts once", STRUCTURE, is_weights=False)
            explanation.leave_out([member], exclusion)
    return [merged.get(member, member) for member in members if member not in twins]


def _profiles(member: Member) -> list[object]:
    return [(t.weights.is_average, t.weights.index, t.weights.sigma_rel, member.traits.profile) for t in member.terms]


def _groups(members: list[Member], keys: Iterable[object]) -> list[list[Member]]:
    """Those that share their key with another."""
    groups: dict[object, list[Member]] = {}
    for member, key in zip(members, keys, strict=True):
        groups.setdefault(key, []).append(member)
    return [group for group in groups.values() if len(group) > 1]


def _equal_sets(groups: list[list[Member]]) -> Iterator[list[Member]]:
    """Where two saves of a group differ, the others mostly do too, so a few values from there split the group."""
    equals = {member: [member] for group in groups for member in group}
    while groups:
        first, second, *others = group = groups.pop()
        if spot := _difference(first, second):
            groups += _groups(group, _mapped(partial(_values_at, spot), group, first))
        else:
            equals[first] += equals.pop(second)
            groups += [[first, *others]] if others else []
    return (equal for equal in equals.values() if len(equal) > 1)


def _values_at(spot: _Spot, member: Member) -> bytes:
    table = member.terms[spot.term].table
    tensor = table.tensor(table.layout.rows[spot.name])
    stop = min(spot.element + HEAD, math.prod(tensor.shape))
    data = np.empty((stop - spot.element) * tensor.dtype.size, np.uint8)
    Gatherer(tensor).read(spot.element, stop, data)
    return data.tobytes()


def _difference(a: Member, b: Member) -> _Spot | None:
    """The start of every tensor comes before the rest of any, so that a frozen backbone need not be read."""
    pairs = [(x.table, y.table) for x, y in zip(a.terms, b.terms, strict=True)]

    def compare(most: int | None, tensor: tuple[int, str]) -> _Spot | None:
        ours, theirs = (table.tensor(table.layout.rows[tensor[1]]) for table in pairs[tensor[0]])
        if most is None and math.prod(ours.shape) <= HEAD:
            return None
        element = first_difference(ours, theirs, most)
        return None if element is None else _Spot(*tensor, element)

    tensors = [(term, name) for term, (x, y) in enumerate(pairs) if not _same_crcs(x, y) for name in x.layout.names]
    tensors.reverse()  # a trained head usually lies at the end
    heads = _mapped(partial(compare, HEAD), tensors, a)
    return next(filter(None, chain(heads, map(partial(compare, None), tensors))), None)


def _mapped(read: Callable[[T], R], items: list[T], member: Member) -> Iterator[R]:
    return map_ahead(read, items, 16) if member.place.remote else map(read, items)


def _same_crcs(a: Table, b: Table) -> bool:
    checksummed = a.layout is b.layout and a.crcs.all() and b.crcs.all() and not a.special and not b.special
    return bool(checksummed and (a.crcs == b.crcs).all() and (a.places[:, OFFSET] == b.places[:, OFFSET]).all())
