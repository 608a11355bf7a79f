"""Checks that Megatron-Core's buckets of master weights can be averaged as they are, element by element.

A bucket has many weights end to end, and names none. An average is linear, so it needs no names, provided that
every save has each weight at the same place and that all weights are treated alike.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from emacli.base.answers import Change
from emacli.base.errors import EmacliError
from emacli.base.spelling import option
from emacli.base.threads import map_ahead
from emacli.manifest import Snapshot
from emacli.outputs.masters import weights_alone
from emacli.settings.parse import Settings
from emacli.tensors import floats
from emacli.tensors.dtypes import DType
from emacli.tensors.gather import Bytes, Gatherer
from emacli.tensors.records import Shape, Sharded, byte_count
from emacli.tensors.table import Table

ALIGNMENT = 64  # weights start at multiples of this, so padding never does
RUN = 16  # values that tell one weight from all others


class Spot(NamedTuple):
    name: str
    start: int  # in elements


def check_buckets(snapshots: Sequence[Snapshot], settings: Settings) -> None:
    *older, newest = snapshots
    reading, rules, first = settings.reading, settings.tensors, min(newest.buckets)
    partial = {option("module"): reading.module, option("exclude"): reading.exclude, option("copy"): rules.copy}
    for flag, is_given in (partial | {option("missing", "copy"): rules.copy_missing}).items():
        if is_given:
            raise EmacliError(
                f"{newest}: training would resume from the master weights at {first}, which have no names, so {flag} "
                f"cannot apply to them. Leave it out, or {weights_alone()}"
            )
    for snapshot in older:
        if surplus := snapshot.buckets - newest.buckets:
            raise _laid_out_otherwise(snapshot, newest, f"only it has {min(surplus)}")
        if unlike := [name for name in newest.buckets if _shape(snapshot, name) != _shape(newest, name)]:
            raise _laid_out_otherwise(snapshot, newest, f"{min(unlike)} has another size")
    if reading.check and older:
        _check_places(older, newest)


def _shape(snapshot: Snapshot, name: str) -> Shape:
    layout = snapshot.table.layout
    return layout.shapes[layout.rows[name]]


def _check_places(older: Sequence[Snapshot], newest: Snapshot) -> None:
    """Buckets of one size may still have their weights in another order."""
    owners = _owners(newest.table, newest.buckets)
    if not owners:
        raise EmacliError(
            f"{newest}: the master weights at {min(newest.buckets)} round to none of its weights, so "
            f"{option('bundle', True)} cannot tell whether the saves lay them out alike. If that is intended, add "
            f"{option('no_check', True)}",
            Change("take them as laid out alike", {"no_check": True}),
        )
    for snapshot in older:
        table = snapshot.table
        runs = _runs(table, [*owners, *owners.values()])
        for master, weight in owners.items():
            if master not in runs or weight not in runs:  # the plan names a tensor that is missing or of another shape
                continue
            if _rounded(table, master, runs[master], _dtype(table, weight)) != runs[weight].tobytes():
                raise _laid_out_otherwise(snapshot, newest, f"'{weight.name}' is not at its place in {master.name}")


def _owners(table: Table, buckets: Collection[str]) -> dict[Spot, Spot]:
    """Where a chunk of a bucket begins with the values that exactly one chunk of a weight begins with."""
    layout = table.layout
    names = [name for name, dtype in zip(layout.names, layout.dtypes, strict=True) if dtype.kind == "float"]
    starts = [Spot(name, start) for name in names for start in _chunk_starts(table, name)]
    weights: dict[DType, dict[bytes, list[Spot]]] = {}
    for spot, run in _runs(table, (spot for spot in starts if spot.name not in buckets)).items():
        dtype = _dtype(table, spot)
        if len(np.unique(floats.decode(run, dtype))) > RUN // 2:  # zeros, or a norm's ones, could be anyone's
            weights.setdefault(dtype, {}).setdefault(run.tobytes(), []).append(spot)
    owners = {}
    for spot, run in _runs(table, (own for own in starts if own.name in buckets and not own.start % ALIGNMENT)).items():
        found = [own for dtype, known in weights.items() for own in known.get(_rounded(table, spot, run, dtype), ())]
        if len(found) == 1:
            owners[spot] = found[0]
    return owners


def _chunk_starts(table: Table, name: str) -> list[int]:
    weight = table.tensor(table.layout.rows[name])
    return weight.chunks.grid.begins.tolist() if isinstance(weight, Sharded) and weight.chunks else [0]


def _runs(table: Table, spots: Iterable[Spot]) -> dict[Spot, Bytes]:
    """The bytes of the first values at each spot, if the table has that many there."""
    by_name: dict[str, list[Spot]] = {}
    for spot in spots:
        by_name.setdefault(spot.name, []).append(spot)

    def read(name: str) -> dict[Spot, Bytes]:
        weight = table.tensor(table.layout.rows[name])
        gatherer, size = Gatherer(weight), weight.dtype.size
        runs = {
            s: np.empty(RUN * size, np.uint8) for s in by_name[name] if (s.start + RUN) * size <= byte_count(weight)
        }
        for spot, run in runs.items():
            gatherer.read(spot.start, spot.start + RUN, run)
        return runs

    names = [name for name in by_name if name in table.layout.rows]
    found = map_ahead(read, names, 16) if table.remote else map(read, names)
    return {spot: run for runs in found for spot, run in runs.items()}


def _dtype(table: Table, spot: Spot) -> DType:
    return table.layout.dtypes[table.layout.rows[spot.name]]


def _rounded(table: Table, spot: Spot, run: Bytes, dtype: DType) -> bytes:
    with np.errstate(invalid="ignore"):
        return floats.encode(floats.decode(run, _dtype(table, spot)), dtype).tobytes()


def _laid_out_otherwise(snapshot: Snapshot, newest: Snapshot, evidence: str) -> EmacliError:
    return EmacliError(
        f"{snapshot}: its master weights are not laid out as those of {newest}: {evidence}. Choose saves with the "
        f"same model parallelism and bucket size, or {weights_alone()}"
    )
