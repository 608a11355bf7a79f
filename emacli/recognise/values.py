"""Samples of the weights, which test a guess with no knowledge of the trainer."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from emacli.base.threads import map_ahead
from emacli.profiles.schedules import Floats
from emacli.tensors import floats
from emacli.tensors.gather import Gatherer
from emacli.tensors.names import BATCH_NORM
from emacli.tensors.records import Weight
from emacli.tensors.table import Table

T = TypeVar("T")
TENSORS, VALUES = 8, 128  # a sample takes so many values from each of so many tensors
PROBED = 64  # tensors, in search of those that move
FEWEST_MOVING = 64  # values; with fewer, a check abstains


def head(tensor: Weight, most: int = VALUES) -> Floats:
    count = min(most, math.prod(tensor.shape))
    data = np.empty(count * tensor.dtype.size, np.uint8)
    Gatherer(tensor).read(0, count, data)
    with np.errstate(invalid="ignore"):
        values = floats.decode(data, tensor.dtype).astype(np.float64)
    return np.where(np.abs(values) < 1e15, values, 0)  # masks, and NaN, which the average itself will name


def spread(names: list[str]) -> list[str]:
    """A few, with the first and the last."""
    return list(dict.fromkeys([*names[:: max(1, len(names) // TENSORS)], *names[-1:]]))


def _is_sampled(name: str, tensor: Weight) -> bool:
    return tensor.dtype.kind == "float" and math.prod(tensor.shape) > 1 and not name.endswith(BATCH_NORM)


def moving_names(a: Table, b: Table, probed: int = PROBED) -> list[str]:
    """Tensors that differ between two saves: matrices if possible, spread over the model, and the last ones too."""
    layout = b.layout
    shapes = {name: a.layout.shapes[row] for name, row in a.layout.rows.items()}
    rows = [row for row, name in enumerate(layout.names) if shapes.get(name) == layout.shapes[row]]
    rows = [row for row in rows if len(layout.shapes[row]) > 1] or rows  # norms and biases start out alike
    probed = TENSORS if b.special or b.remote else probed  # finding a sharded tensor's pieces is slow
    tried = rows[:: -max(1, len(rows) // probed)][:probed]
    names: list[str] = []
    for row in dict.fromkeys([*tried[:: max(1, len(tried) // TENSORS)], *tried, *rows[: -TENSORS // 2 : -1]]):
        name, new = layout.names[row], b.tensor(row)
        old = a.tensor(a.layout.rows[name])
        if _is_sampled(name, new) and _is_sampled(name, old) and not np.array_equal(head(old), head(new)):
            names.append(name)
        if len(names) == (2 if b.special else TENSORS):
            break
    return names


def samples(tables: Sequence[Table], names: list[str], most: int = VALUES) -> list[list[Floats]] | None:
    """Each table's values of each tensor, or None if one of them lacks a tensor."""

    def of(table: Table) -> list[Floats]:
        return [head(table.tensor(table.layout.rows[name]), most) for name in names]

    def kinds(table: Table) -> list[object]:
        rows = [table.layout.rows.get(name) for name in names]
        return [
            row is not None and table.layout.dtypes[row].kind == "float" and table.layout.shapes[row] for row in rows
        ]

    if not names or any(kinds(table) != kinds(tables[-1]) or not all(kinds(table)) for table in tables):
        return None
    return list(map_ahead(of, tables, 16) if tables[-1].remote else map(of, tables))


def trained(tables: Sequence[Table], names: list[str], count: int | None = None) -> Floats | None:
    """A row per table, with each tensor on one scale. None if the values are too few or too regular to judge by.

    Only the first `count` tables set the scale and show what moves.
    """
    found = samples(tables, names)
    if found is None:
        return None
    blocks = [np.array(block) for block in zip(*found, strict=True)]
    centred = [block - block.mean(axis=1, keepdims=True) for block in blocks if np.ptp(block[:count], axis=1).any()]
    rows = np.hstack([block / block[:count].std() for block in centred]) if centred else np.zeros((1, 0))
    return rows if np.count_nonzero(np.ptp(rows[:count], axis=0)) >= FEWEST_MOVING else None


def thinned(items: Sequence[T], most: int) -> list[T]:
    """The last half of `most`, after an even spread of the rest."""
    half = most // 2
    return [*items[: -half : max(1, -(-(len(items) - half) // half))], *items[-half:]]


def are_alike(a: Table | None, b: Table | None) -> bool:
    """Whether the first has every tensor of the second, in its shape."""
    if a is None or b is None:
        return False
    return a.layout is b.layout or set(_shapes(b)) <= set(_shapes(a))


def _shapes(table: Table) -> Iterator[object]:
    return zip(table.layout.names, table.layout.shapes, strict=True)


def path(saves: Sequence[Table | None], others: Sequence[Table | None] = ()) -> Floats | None:
    """A row for each save of a run, and then for other weights, from tensors that the run trains."""
    tables = [table for table in (*saves, *others) if table is not None]
    if len(tables) < len(saves) + len(others):
        return None
    first, before, last = tables[0], tables[len(saves) - 2], tables[len(saves) - 1]
    names = moving_names(before, last) or moving_names(first, last)
    layouts = {table.layout for table in tables}  # an EMA may lack some
    return trained(tables, [name for name in names if all(name in layout.rows for layout in layouts)], len(saves))


def are_rounded_alike(export: Table | None, saves: Sequence[Table | None]) -> bool:
    """Whether it is the later of two saves, as far as 16 bits can tell."""
    before, last = saves
    found = samples([export, last], moving_names(before, last)) if export and before and last else None
    if found is None:
        return False
    return np.allclose(np.concatenate(found[0]), np.concatenate(found[1]), rtol=2**-8, atol=2**-24)


def is_far(candidate: dict[str, Weight], raw: dict[str, Weight]) -> bool:
    """Whether tensors of the same names are as unlike as weights and their gradients are."""
    shared = [n for n, t in candidate.items() if n in raw and t.shape == raw[n].shape and _is_sampled(n, t)]
    shared = [name for name in shared if _is_sampled(name, raw[name])]
    shared = [name for name in shared if len(raw[name].shape) > 1] or shared
    shared = shared[:: max(1, len(shared) // TENSORS)]
    if not shared:
        return False
    ours, theirs = (np.concatenate([head(side[name]) for name in shared]) for side in (candidate, raw))
    return bool(np.ptp(theirs) and np.linalg.norm(ours - theirs) > 0.9 * max(map(np.linalg.norm, (ours, theirs))))
