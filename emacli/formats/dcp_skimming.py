"""Takes the two records that a distributed checkpoint's pickle repeats for every chunk straight into columns.

Interpreted, a chunk costs 70 opcodes and 20 objects. But a pickler writes records of one class with the same bytes,
apart from a few spans. So after each record that the interpreter builds, those that follow are matched as text, and
only spans not seen before are interpreted. Whatever does not match is left to the interpreter.
"""

import re
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, repeat
from typing import Any, Literal, NamedTuple

from emacli.base import limits
from emacli.base.errors import DamagedError, EmacliError
from emacli.formats.torch.builders import BUILDERS
from emacli.formats.torch.unpickle import Memo, Symbol, Unpickler
from emacli.storage.sources import Memory
from emacli.tensors.records import Inert, Storage

CHUNK = "torch.distributed.checkpoint.metadata.ChunkStorageMetadata"
INDEX = "torch.distributed.checkpoint.metadata.MetadataIndex"
INFO = "torch.distributed.checkpoint.filesystem._StorageInfo"
SKIMMED = "skimmed records"  # names the stand-in for a run of them, whose `args` are their rows

# Opcodes, as patterns. \x94 puts the top of the stack in the memo's next slot.
_GET = rb"(?:j....|h.)"
_NEW = rb"\)\x81\x94\}\x94\("  # an object, and the start of its attributes
_INTEGER = rb"(?:K.|M..|J....|\x8a\x05.....)"
_TEXT = rb"(?:\x8c.[^\x94]{0,255}+\x94|%b)" % _GET
_SIZE = rb"%b(?:(?:\(?%b{1,32}+[\x85-\x87t]\x94|\))\x85\x94R\x94)?+" % (_GET, _INTEGER)
_COUNT = rb"(?:[KMJ]|\x8a\x05)((?<=J)...[\0-\x7f]|(?<=M)..|(?<=K).|(?<=\x05)....[\0-\x7f])"  # captures its bytes
_ENCODING = rb"(?:%b(?:N|\]\x94%ba))?+" % (_GET, _TEXT)

_CHUNK = re.compile(rb"(%b%b)%b%b%b%bub" % (_GET, _NEW, _GET, _SIZE, _GET, _SIZE), re.S)
# An item of `storage_data`: each class or attribute name, which comes from the memo, and what follows it.
_ITEM = (
    (Symbol(INDEX), _NEW),
    ("fqn", b"(%b)" % _TEXT),
    ("index", b"(?:%b|N)" % _INTEGER),
    ("offset", b"(%b)ub" % _SIZE),
    (Symbol(INFO), _NEW),
    ("relative_path", b"(%b)" % _TEXT),
    ("offset", _COUNT),
    ("length", b"%b(%b)ub" % (_COUNT, _ENCODING)),
)
_ANY_ITEM = re.compile(b"".join(b"(?P<n%d>%b)%b" % (n, _GET, rest) for n, (_, rest) in enumerate(_ITEM)), re.S)
_NEW_SLOTS = 2  # an object and its attributes


def check_count(name: str, chunks: int) -> None:
    if chunks > limits.CHUNKS:
        raise EmacliError(f"{name}: it has more chunks than the limit of {limits.CHUNKS:,}")


class Unskimmable(Exception):
    """The pickle needs something that skimming did not keep, so all of it must be interpreted."""


class PlansReached(Exception):
    """Megatron appends every rank's plan, which is larger than all the rest and says nothing new."""

    def __init__(self, attributes: dict[str, Any]) -> None:
        self.attributes = attributes


class _Borrowed(Memo):
    """For interpreting one span: its own slots lie beyond any that it can ask the whole pickle for."""

    skipped = 1 << 32

    def __init__(self, whole: Memo) -> None:
        self._whole = whole

    def __missing__(self, slot: int) -> Any:
        return self._whole[slot]


class Spans(dict[bytes, int]):
    """Numbers the distinct spans of opcodes, and keeps what each pushes and what it memoises."""

    def __init__(self, memo: Memo) -> None:
        self._memo = memo
        self._pushed: list[tuple[Any, ...] | int] = []
        self.memoised: list[tuple[Any, ...]] = []
        self.slots: list[int] = []

    def __missing__(self, span: bytes) -> int:
        own = _Borrowed(self._memo)
        if re.fullmatch(_GET, span, re.S):  # looked up later, since its slot may be in this very run
            self._pushed.append(int.from_bytes(span[1:], "little"))
        else:
            pickled = Memory("a span", b"(%bt." % span)
            unpickler = Unpickler(Storage(pickled, 0, pickled.size), BUILDERS)
            pushed = unpickler.load(own)
            if unpickler.position != pickled.size:
                raise Unskimmable
            self._pushed.append(pushed)
        self.memoised.append(tuple(own.values()))
        self.slots.append(len(own))
        self[span] = len(self)
        return self[span]

    def pushed(self, number: int) -> tuple[Any, ...]:
        values = self._pushed[number]
        return (self._memo[values],) if isinstance(values, int) else values


class _Run(NamedTuple):
    first_slot: int
    rows: range
    fields: "list[array[int] | None]"  # in the order of their slots: columns of spans, and None for a new object


class Skimmer(Memo):
    """Its columns hold the numbers of spans, except for `offsets` and `lengths`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.spans = Spans(self)
        self.chunks = array("i")
        self.names, self.corners, self.paths, self.encodings = (array("i") for _ in range(4))
        self.offsets, self.lengths = array("q"), array("q")
        self._item: re.Pattern[bytes] | None = None
        self._runs: list[_Run] = []
        self._slot_ends: dict[int, array[int]] = {}  # of each record, in the runs that were asked for a slot

    def after_build(self, stack: list[Any], data: bytes, at: int) -> int:
        if "all_local_plans" in stack[8:18:2]:
            raise PlansReached(dict(zip(stack[2:8:2], stack[3:8:2], strict=True)))
        kind = getattr(stack[-1], "name", None)
        if kind == CHUNK:
            return self._skim_chunks(stack, data, at)
        return self._skim_items(stack, data, at) if kind == INFO else at

    def _skim_chunks(self, stack: list[Any], data: bytes, at: int) -> int:
        """Tensors of one shape are cut alike, so a whole record is one span."""
        first = _CHUNK.match(data, at)
        if not first:
            return at
        opening, found = first[1], []
        end = data.find(b"ube", at)  # of the list, probably
        for rest in data[first.end(1) : end + 2 if end > 0 else None].split(opening):
            span = opening + rest
            number = self.spans.get(span)
            if number is None and _CHUNK.fullmatch(span):
                with suppress(DamagedError):  # it may need a slot of this run, which the next run will find
                    number = self.spans[span]
            if number is None:
                break
            found.append(number)
            at += len(span)
        if found:
            self.chunks.extend(found)
            stack.append(self._note_run(len(found), [self.chunks]))
        return at

    def _skim_items(self, stack: list[Any], data: bytes, at: int) -> int:
        self._item = self._item or self._learn_item(data, at)
        records = self._item.findall(data, at) if self._item else []
        left = len(records.pop()[-1]) if records and records[-1][-1] else 0
        if not records:
            return at
        names, corners, paths, offsets, lengths, encodings, _ = zip(*records, strict=True)
        columns = (self.names, self.corners, self.paths, self.encodings)
        try:
            for column, spans in zip(columns, (names, corners, paths, encodings), strict=True):
                column.fromlist(list(map(self.spans.__getitem__, spans)))
        except DamagedError:
            raise Unskimmable from None
        orders: Iterator[Literal["little"]] = repeat("little")
        for column, counts in ((self.offsets, offsets), (self.lengths, lengths)):
            column.fromlist(list(map(int.from_bytes, counts, orders)))
        run = self._note_run(len(records), [None, self.names, self.corners, None, self.paths, self.encodings])
        stack += run, run  # as a key and its value
        return len(data) - left

    def _learn_item(self, data: bytes, at: int) -> re.Pattern[bytes] | None:
        """The pattern of an item in this pickle. Its last group takes all that follows the run."""
        found, pattern = _ANY_ITEM.match(data, at), b""
        for number, (meaning, rest) in enumerate(_ITEM):
            if not found or self.get(int.from_bytes(found[f"n{number}"][1:], "little")) != meaning:
                return None
            pattern += re.escape(found[f"n{number}"]) + rest
        return re.compile(pattern + b"|(.+)", re.S)

    def _note_run(self, count: int, fields: "list[array[int] | None]") -> Inert:
        total = len(fields[-1] or ())
        check_count(self._name, total)
        rows = range(total - count, total)
        self._runs.append(_Run(len(self) + self.skipped, rows, fields))
        self.skipped += sum(sum(self._slots(field, rows)) for field in fields)
        return Inert(SKIMMED, rows, fields[-1])

    def __missing__(self, slot: int) -> Any:
        """What a skimmed record would have put in the memo."""
        number = bisect_right(self._runs, slot, key=lambda run: run.first_slot) - 1
        if number < 0 or slot >= len(self) + self.skipped:
            raise KeyError(slot)
        first_slot, rows, fields = self._runs[number]
        if number not in self._slot_ends:
            totals = map(sum, zip(*(self._slots(field, rows) for field in fields), strict=True))
            self._slot_ends[number] = array("i", accumulate(totals, initial=0))
        position = bisect_right(self._slot_ends[number], slot - first_slot) - 1
        row, within = rows[position], slot - first_slot - self._slot_ends[number][position]
        for field in fields:
            (width,) = self._slots(field, range(row, row + 1))
            if field and 0 <= within < width:
                return self.spans.memoised[field[row]][within]
            within -= width
        raise Unskimmable

    def _slots(self, field: "array[int] | None", rows: range) -> Iterator[int]:
        """How many each of these records fills for one field."""
        if field is None:
            return repeat(_NEW_SLOTS, len(rows))
        return map(self.spans.slots.__getitem__, field[rows.start : rows.stop])
