"""Entries that are one box of a tensor, for outputs that store their tensors in pieces."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import count

from emacli.plan.tensors import Entry, Window
from emacli.storage.sources import reading
from emacli.tensors.records import Weight, dense_order
from emacli.tensors.table import Layout, Table
from emacli.tensors.windows import Box, windows

Wanted = dict[str, dict[Box, int]]  # by the tensor's name: each box, and its row


def window(whole: Entry, box: Box) -> Entry:
    """It can be read only after `open_windows`."""
    if box[1] == whole.shape:
        return replace(whole)
    return replace(whole, shape=box[1], order=None, keep_order=False, window=Window(whole, box[0]))


def open_windows(entries: list[Entry], tables: list[Table]) -> None:
    """Give each window a row in tables that hold the same boxes of its inputs. `tables` are those that are summed."""
    groups: dict[Table | None, list[Entry]] = {}
    for entry in entries:
        if entry.window:
            groups.setdefault(entry.table if entry.action == "copy" else None, []).append(entry)
    for copied, group in groups.items():
        boxes = [(entry.source_name, (entry.window.corner, entry.shape)) for entry in group if entry.window]
        wanted = _numbered(boxes)
        labels = [_label(name, box) for name, own in wanted.items() for box in own]
        layouts: list[Layout] = []
        with reading():
            terms = tuple(_table(table, wanted, labels, layouts) for table in ([copied] if copied else tables))
        for entry, (name, box) in zip(group, boxes, strict=True):
            entry.table, entry.row, entry.terms = terms[-1], wanted[name][box], terms
            if not entry.keep_order and (strides := entry.table.layout.strides[entry.row]):
                entry.order = dense_order(entry.shape, strides)


def _numbered(boxes: Iterable[tuple[str, Box]]) -> Wanted:
    wanted: Wanted = {}
    for name, box in boxes:
        wanted.setdefault(name, {})[box] = 0
    rows = count()
    return {name: dict(zip(own, rows, strict=False)) for name, own in wanted.items()}


def _label(name: str, box: Box) -> str:
    return f"{name}[{', '.join(f'{start}:{start + size}' for start, size in zip(*box, strict=True))}]"


def _table(table: Table, wanted: Wanted, labels: list[str], layouts: list[Layout]) -> Table:
    found: list[Weight] = []
    for name, own in wanted.items():
        found += windows(table.tensor(table.layout.rows[name]), list(own))
    return Table(dict(zip(labels, found, strict=True)), layouts)
