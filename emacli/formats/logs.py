"""Reads one metric from a training log: CSV, JSON or JSON lines, also as spreadsheets save them."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from emacli.base.errors import EmacliError
from emacli.base.text import listing
from emacli.formats.sidecars import read_small
from emacli.storage.places import Place

Row = tuple[str, dict[str, Any]]  # where it is in the file, and its cells by column
_NO_VALUE = re.compile(r"|-+|none|null|#?n/?a|#num!|#div/0!", re.I)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}([,.' \xa0\u202f])\d{3}(\1\d{3})*")


class Entry(NamedTuple):
    step: float | None
    epoch: float | None
    score: float | None


def read_log(place: Place, metric: str, step_names: Sequence[str], epoch_names: Sequence[str]) -> list[Entry]:
    """Every row, with or without a score. Of the names for a counter's column, the first that is there is taken."""
    if not place.exists():
        raise EmacliError(f"{place}: {place.absence}")
    if place.is_folder:
        raise EmacliError(f"{place}: a folder. Name the log in it, a CSV, JSON or JSON-lines file")
    data = read_small(place)
    text = data.decode(json.detect_encoding(data), errors="replace")
    is_json = re.match(r"\s*(\{|\[\s*[{\]])", text)
    rows = list(_json_rows(place, text) if is_json else _csv_rows(place, text, metric, {*step_names, *epoch_names}))
    if not any(cells for _, cells in rows):
        raise EmacliError(f"{place}: the log has no rows")
    columns = list(dict.fromkeys(name for _, cells in rows for name in cells))
    scores = [name for name in columns if name == metric] or [
        name for name in columns if _plain(name) == _plain(metric)
    ]
    if len(scores) != 1:
        raise EmacliError(f"{place}: it has no column '{metric}'. Its columns are {listing(columns, 12)}")
    step, epoch = _counter_column(columns, step_names), _counter_column(columns, epoch_names)
    if not step and not epoch:
        raise EmacliError(
            f"{place}: it has no column for the step or the epoch, only {listing(columns, 12)}. Name one step or epoch"
        )
    counters = _numbers(place, rows, step, are_whole=True), _numbers(place, rows, epoch)
    return list(map(Entry, *counters, _numbers(place, rows, scores[0])))


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _counter_column(columns: list[str], names: Sequence[str]) -> str | None:
    """Loggers put a group before the name, as in `trainer/global_step`."""
    return next((column for name in names for column in columns if _plain(column).split("/")[-1] == name), None)


def _csv_rows(place: Place, text: str, metric: str, counters: set[str]) -> Iterator[Row]:
    """A title may stand above the header, which is the first line that names a counter or the metric in a cell."""

    def lines(delimiter: str) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        return ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)

    def header_by(delimiter: str) -> tuple[int, int, str, list[str]]:
        best = (0, 0, delimiter, [""])
        for _, (line, cells) in zip(range(50), lines(delimiter), strict=False):
            names = {_plain(cell.lstrip("#")) for cell in cells}
            fit = (_plain(metric) in names) + any(name.split("/")[-1] in counters for name in names)
            best = (fit, line, delimiter, cells) if fit > best[0] else best
        return best

    try:
        fit, start, delimiter, header = max(map(header_by, ",;\t|"), key=lambda found: found[0])
        if not fit:
            raise EmacliError(
                f"{place}: not a CSV, JSON or JSON-lines log with a column '{metric}' and a step or epoch"
            )
        if list(map(_plain, header)).count(_plain(metric)) > 1 and header.count(metric) != 1:
            raise EmacliError(f"{place}: line {start} has several columns '{metric}'. Rename all but one")
        names = [cell.lstrip("# ") for cell in header]
        for line, cells in lines(delimiter):
            is_remark = not any(cells) or cells[0].startswith("#") or not re.search(r"\d", "".join(cells))
            if line <= start or is_remark or cells == header:  # a resumed job writes its header again
                continue
            if any(cells[len(header) :]):
                raise EmacliError(f"{place}: line {line} has {len(cells)} cells, but the header has {len(header)}")
            yield f"line {line}", {name: cell for name, cell in zip(names, cells, strict=False) if name}
    except csv.Error as error:
        raise EmacliError(f"{place}: not a CSV, JSON or JSON-lines log ({error})") from None


def _json_rows(place: Place, text: str) -> Iterator[Row]:
    documents, decoder, blank = [], json.JSONDecoder(), re.compile(r"\s*")
    at = len(text) - len(text.lstrip())
    try:
        while at < len(text):
            document, at = decoder.raw_decode(text, at)
            documents.append(document)
            at = gap.end() if (gap := blank.match(text, at)) else at
        records = _records(documents[0]) if len(documents) == 1 else documents
        yield from ((f"entry {n}", dict(_flat(record))) for n, record in enumerate(records, 1))
    except (ValueError, RecursionError) as error:
        raise EmacliError(f"{place}: not valid JSON or JSON lines ({error})") from None


def _records(document: Any) -> Iterable[Any]:
    """A list of rows, a dict that holds one as `trainer_state.json` does, or a dict of columns."""
    if not isinstance(document, dict):
        return document
    lists = {name: value for name, value in document.items() if isinstance(value, list) and value}
    if rows := [row for value in lists.values() for row in value if isinstance(row, dict)]:
        return rows
    # A column of another length was logged at other times, so nothing says which rows it belongs to.
    length = max(map(len, lists.values()), default=0)
    columns = {name: value for name, value in lists.items() if len(value) == length}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)] or [document]


def _flat(record: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items() if isinstance(record, dict) else ():
        yield from _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def _numbers(place: Place, rows: list[Row], column: str | None, are_whole: bool = False) -> list[float | None]:
    """None where a cell is empty, or is not finite."""
    cells = [str(row.get(column) if column else None).strip().replace("\u2212", "-") for _, row in rows]
    with_commas = [cell for cell in cells if "," in cell]
    # `1,234` beside `987` or `0.5` may be either number. Beside `0,987` it has a decimal comma.
    in_doubt = all(map(_THOUSANDS.fullmatch, with_commas)) and any(re.fullmatch(r"[-\d.]*\d", cell) for cell in cells)
    numbers: list[float | None] = []
    for (where, _), cell in zip(rows, cells, strict=True):
        problem = f"{place}: {where} has '{cell[:30]}' for {column}"
        if are_whole and _THOUSANDS.fullmatch(cell):
            cell = re.sub(r"\D", "", cell)
        elif "," in cell and in_doubt:
            raise EmacliError(f"{problem}, where the comma may mark decimals or thousands. Write it without one")
        try:
            number = math.nan if _NO_VALUE.fullmatch(cell) else float(cell.replace(",", ".").removesuffix("%"))
        except ValueError:
            raise EmacliError(f"{problem}, which is not a plain number") from None
        numbers.append(number / (100 if cell.endswith("%") else 1) if math.isfinite(number) else None)
    return numbers
