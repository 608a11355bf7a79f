"""Follows one stored average through the saves of a series, and samples its values beside the raw weights'."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from emacli.profiles.measure import Evidence, Sample, combine, read_gap
from emacli.profiles.schedules import Floats, Schedule
from emacli.profiles.solve import ROUNDING, Problem
from emacli.recognise import values
from emacli.recognise.members import Member, Term
from emacli.tensors.table import Table

MOST_GAPS = 20
VALUES = 4096  # of each tensor; a decay takes more to measure than a swap takes to see
FEWEST_MOVING = 16  # values, for a tensor to be read


@dataclass(eq=False)
class Track:
    member: Member  # the newest that holds it
    term: Term
    tables: dict[int, Table] = field(default_factory=dict)  # by the step of the save
    times: dict[int, int] = field(default_factory=dict)  # of its last update before each save
    raw: dict[int, Table] = field(default_factory=dict)
    sibling: "Track | None" = None  # another average of the run, which can stand in for the raw weights

    def __str__(self) -> str:
        return f"{self.member} ({self.term.weights.name})"

    @property
    def has_raw(self) -> bool:
        return len(self.raw.keys() & self.tables.keys()) > 1

    @cached_property
    def evidence(self) -> Evidence | None:
        """None if there is nothing to compare it with, or too few values move."""
        has_raw = self.has_raw
        others = self.raw if has_raw else self.sibling.tables if self.sibling else {}
        steps = sorted(others.keys() & self.tables.keys())
        if len(steps) < 2:
            return None
        ends = sorted({round(at) for at in np.linspace(len(steps) - 1, 1, MOST_GAPS).tolist()})
        needed = sorted({near for at in ends for near in (at - 1, at, at + 1) if near < len(steps)})
        tensors = _sample([(self.tables[steps[at]], others[steps[at]]) for at in needed])
        gaps = []
        for at in ends:
            begin, end, row = self.times[steps[at - 1]], self.times[steps[at]], needed.index(at)
            readings = [
                read_gap(saves[row - 1], saves[row], saves[row + 1].raw if row + 1 < len(saves) else None)
                for saves in tensors
                if begin < end
            ]
            gaps.append((begin, end, [reading for reading in readings if reading]))
        return combine(gaps, has_raw)

    @property
    def forgets(self) -> bool:
        """Whether its first save counts for little in its last. If not, a small error in its decay ruins a result."""
        evidence = self.evidence
        if evidence is None:
            return False
        sampled = (evidence.ends - evidence.begins).sum() / (evidence.ends[-1] - evidence.begins[0])
        return bool(np.prod(1 - evidence.estimate) ** (1 / sampled) < 0.1)

    @cached_property
    def statistics(self) -> Literal["averaged", "copied", "stale"]:
        """What the trainer does with BatchNorm statistics in this average."""
        steps = sorted(self.tables)[-2:]
        names = values.spread([name for name in self.term.table.layout.names if name.endswith("running_mean")])
        own = values.samples([self.tables[step] for step in steps], names)
        if own is None:
            return "stale" if self.raw else "averaged"  # other buffers, which few trainers average
        raw = values.samples([self.raw[steps[-1]]], names) if steps[-1] in self.raw else None
        # Frozen layers are alike everywhere, so they say nothing.
        differing = [i for i in range(len(names)) if raw is None or not np.array_equal(raw[0][i], own[-1][i])]
        if not differing:
            return "copied"
        is_still = len(own) > 1 and all(np.array_equal(own[0][i], own[1][i]) for i in differing)
        return "stale" if is_still and raw else "averaged"

    def rounding(self, schedule: Schedule) -> float:
        """Its squared error from 16 bits, in steps of the drift over the last half of the saves. 0 if unknown."""
        tables = [self.term.table, *list(self.raw.values())[-1:]]
        if not any(dtype.name in ("float16", "bfloat16") for table in tables for dtype in set(table.layout.dtypes)):
            return 0
        has_raw = self.has_raw
        others = self.raw if has_raw else self.tables
        steps = sorted(others.keys() & self.tables.keys())
        steps = [steps[(len(steps) - 1) // 2], steps[-1]]
        times = steps if has_raw else [self.times[step] for step in steps]
        names = values.moving_names(others[steps[0]], others[steps[1]])
        found = values.trained([others[step] for step in steps], names) is not None and values.samples(
            [others[steps[0]], others[steps[1]], self.tables[steps[1]]], names, VALUES
        )
        if not found:
            return 0
        shares = [
            max(_rounding(own, self.tables[steps[1]], name), _rounding(new, others[steps[1]], name))
            / float(np.square(new - old).sum())
            for name, old, new, own in zip(names, *found, strict=True)
        ]
        drift = Problem(times, [None if has_raw else schedule] * 2).squared_size(np.array([-1.0, 1.0]))
        return float(f"{np.median(shares) * drift:.2g}")


def _sample(saves: list[tuple[Table, Table]]) -> list[list[Sample]]:
    """For each tensor that is trained and that the average tracks, its sample at each save."""
    names = values.moving_names(saves[-2][1], saves[-1][1]) or values.moving_names(saves[0][1], saves[-1][1])
    names = [name for name in names if name in saves[-1][0].layout.rows]
    found = values.samples([table for pair in saves for table in pair], names, VALUES) or []
    tensors, moving = [], 0
    for name, rows in zip(names, zip(*found, strict=True), strict=False):
        averages, raws = np.array(rows[0::2]), np.array(rows[1::2])
        count = np.count_nonzero(np.ptp(raws, axis=0))
        if count >= FEWEST_MOVING and np.ptp(raws, axis=1).any() and not np.array_equal(averages, raws):
            moving += int(count)
            tensors.append(
                [
                    Sample(average, raw, _rounding(average, own, name) + _rounding(raw, other, name))
                    for average, raw, (own, other) in zip(averages, raws, saves, strict=True)
                ]
            )
    return tensors if moving >= values.FEWEST_MOVING else []


def _rounding(sample: Floats, table: Table, name: str) -> float:
    """Values may have passed through a coarser type than the one that they are stored in."""
    dtype = table.layout.dtypes[table.layout.rows[name]].name
    with np.errstate(over="ignore"):
        if not (sample.astype(np.float32).view(np.uint32) & 0xFFFF).any():
            dtype = "bfloat16"
        elif np.array_equal(sample.astype(np.float16), sample):
            dtype = "float16"
    return float(np.square(sample).sum()) * ROUNDING.get(dtype, ROUNDING["float32"]) ** 2
