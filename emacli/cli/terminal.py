"""Writes lines and tables. Users' text is never read as markup, and paths are never wrapped."""

import os
import shutil
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TextIO

import click

from emacli.base.errors import EmacliError
from emacli.base.text import printable
from emacli.report.schema import Result
from emacli.settings.options import Progress

STYLES: dict[str, dict[str, Any]] = {
    "": {},
    "bold": {"bold": True},
    "dim": {"dim": True},
    "good": {"fg": "green", "bold": True},
    "bar": {"fg": "cyan"},
    "negative": {"fg": "magenta"},
    "warning": {"fg": "yellow"},
    "error": {"fg": "red", "bold": True},
}


class Styled(NamedTuple):
    text: str
    style: str = ""


Cell = str | Styled


def _styled(cell: Cell) -> Styled:
    return Styled(printable(cell)) if isinstance(cell, str) else Styled(printable(cell.text), cell.style)


def line(*cells: Cell, err: bool = False) -> None:
    stream: TextIO | None = sys.stderr if err else sys.stdout
    if stream is None:
        return
    colour = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    parts = (click.style(text, **STYLES[style]) if colour and style else text for text, style in map(_styled, cells))
    _write(stream, "".join(parts).rstrip())


def print_json(result: Result) -> None:
    if sys.stdout:
        _write(sys.stdout, result.to_json())


def _write(stream: TextIO, text: str) -> None:
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):  # if nobody is reading, nothing is lost
            raise EmacliError(f"cannot write to standard output: {error.strerror}") from None


def width() -> int:
    return shutil.get_terminal_size((100, 24)).columns


def _length(text: str) -> int:
    return len(text) if text.isascii() else sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def table(header: Sequence[str], rows: Sequence[Sequence[Cell]], elastic: int | None = None) -> None:
    """A `>` before a heading aligns its column right. On a terminal, the `elastic` column is cut to fit."""
    lines = [[Styled(heading.lstrip(">"), "dim") for heading in header], *([_styled(c) for c in row] for row in rows)]
    widths = [max(_length(cell.text) for cell in column) for column in zip(*lines, strict=True)]
    if elastic is not None and sys.stdout is not None and sys.stdout.isatty():
        widths[elastic] = min(widths[elastic], max(12, width() - sum(widths) + widths[elastic] - 2 * len(widths) - 1))
    for cells in lines:
        parts: list[Cell] = []
        for heading, (text, style), size in zip(header, cells, widths, strict=True):
            text = text if len(text) <= size else glyph("…", "~") + text[1 - size :]
            space = " " * (size - _length(text))
            parts += (
                ["  " + space, Styled(text, style)] if heading.startswith(">") else ["  ", Styled(text, style), space]
            )
        line(*parts)


def fields(*pairs: tuple[str, object]) -> None:
    for label, value in pairs:
        if value is not None and value != "":
            line(Styled(f"  {label:<9}", "dim"), str(value))


def glyph(wanted: str, plain: str) -> str:
    return wanted if (getattr(sys.stdout, "encoding", "") or "").lower().startswith("utf") else plain


def bar(share: float, size: int) -> Styled:
    whole, eighths = divmod(round(abs(share) * size * 8), 8)
    text = glyph("█", "#") * whole + glyph(" ▏▎▍▌▋▊▉"[eighths], " ").strip()
    return Styled(text, "negative" if share < 0 else "bar")


def remarks(result: Result, quiet: bool) -> None:
    for note in () if quiet else result.notes:
        line(Styled("note: ", "dim"), note, err=True)
    for warning in result.warnings:
        line(Styled("warning: ", "warning"), warning, err=True)


@contextmanager
def progress_bar(quiet: bool) -> Iterator[Progress | None]:
    """On a terminal only. It is drawn from the first report that finds work left, so a quick run never loads Rich."""
    if quiet or sys.stderr is None or not sys.stderr.isatty():
        yield None
        return
    shown: list[Any] = []

    def update(done: int, total: int) -> None:
        if not shown and done < total:
            shown.append(_start_bar(total))
        if shown:
            shown[0].update(shown[0].task_ids[0], completed=done, total=total)
            if done >= total:
                shown.pop().stop()

    try:
        yield update
    finally:
        if shown:
            shown.pop().stop()


def _start_bar(total: int) -> Any:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    display = progress.Progress("reading", *columns, console=Console(stderr=True), transient=True)
    display.add_task("", total=total)
    display.start()
    return display
