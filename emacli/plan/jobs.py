"""Groups the entries that are read and computed alike, so that a chunk can span many small tensors."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from emacli.plan.tensors import Action, Entry
from emacli.profiles.schedules import Floats
from emacli.tensors.dtypes import DType
from emacli.tensors.table import Indices, Layout, Table


@dataclass(eq=False)
class Job:
    entries: list[int]
    tables: list[Table]  # what is summed; differences are taken from the last
    rows: list[Indices]  # of the entries, in each table
    dtypes: list[DType]  # in each table
    dtype: DType  # of the output
    coefficients: Floats | None  # outputs by tables; None for a plain copy of the bytes
    action: Action
    averaged: bool  # so NaN is refused, and the statistics count
    lengths: Indices  # of the entries, in elements

    @cached_property
    def values(self) -> int:
        return int(self.lengths.sum())

    @cached_property
    def bytes_per_element(self) -> int:
        """Over all tables."""
        return sum(dtype.size for dtype in self.dtypes)

    def reweighed(self, read: list[int], coefficients: Floats) -> "Job":
        """The same job, as a sum of only those tables."""
        tables, rows = [self.tables[index] for index in read], [self.rows[index] for index in read]
        dtypes = [self.dtypes[index] for index in read]
        return replace(self, tables=tables, rows=rows, dtypes=dtypes, coefficients=coefficients)


def statistics_action(coefficients: Floats, statistics: Floats | None) -> Action:
    """BatchNorm statistics need a job of their own only if they are neither weighed as the weights are, nor copied."""
    if statistics is None or np.array_equal(statistics, coefficients):
        return "average"
    return "statistic" if statistics[:, :-1].any() else "copy"


def make_jobs(
    entries: list[Entry], tables: list[Table], coefficients: Floats, statistics: Floats | None = None
) -> list[Job]:
    """`statistics` has the coefficients of BatchNorm statistics, if they have their own."""
    layouts: dict[int, list[Layout]] = {}  # the distinct ones, for each list of terms
    statistic = statistics_action(coefficients, statistics)

    groups: dict[object, list[int]] = {}
    for index, entry in enumerate(entries):
        if entry.action == "statistic":
            entry.action = statistic
        own = entry.table.layout.dtypes[entry.row]
        terms = entry.terms or tables
        kinds = layouts.get(id(terms)) or layouts.setdefault(id(terms), list(dict.fromkeys(t.layout for t in terms)))
        if entry.action == "copy":
            key: object = (entry.table, own, entry.dtype)
        elif len(kinds) == 1:
            key = (id(terms), entry.action, own, entry.dtype)
        else:
            key = (id(terms), entry.action, entry.dtype, *(k.dtypes[k.rows[entry.source_name]] for k in kinds))
        if 0 not in entry.shape:
            groups.setdefault((key, entry.is_bucket), []).append(index)

    jobs = []
    for indices in groups.values():
        first, names = entries[indices[0]], [entries[index].source_name for index in indices]
        averaged = first.action != "copy"
        summed = list(first.terms or tables) if averaged else [first.table]
        rows: dict[Layout, Indices] = {}
        for table in summed:
            if table.layout not in rows:
                rows[table.layout] = np.array(list(map(table.layout.rows.__getitem__, names)))
        types = [table.layout.dtypes[rows[table.layout][0]] for table in summed]
        matrix: Floats | None
        if averaged:
            matrix = statistics if first.action == "statistic" else coefficients
        else:
            matrix = None if types[0] is first.dtype else np.ones((len(coefficients), 1))
        lengths = np.array([math.prod(entries[index].shape) for index in indices], np.int64)
        is_checked = averaged and not first.is_bucket
        own_rows = [rows[table.layout] for table in summed]
        jobs.append(Job(indices, summed, own_rows, types, first.dtype, matrix, first.action, is_checked, lengths))
    return jobs
