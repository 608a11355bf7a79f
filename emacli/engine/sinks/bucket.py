"""Writes slabs, and the bytes around them, into objects whose parts leave as soon as they are full.

A part that has left cannot be changed, but a zip's header holds the CRC of the tensor after it. So each piece of a
file's frame is written once the tensors that it depends on are finished.
"""

import random
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from emacli.engine.sinks.bands import Bands
from emacli.engine.sinks.files import FileSink
from emacli.engine.stretch import Part
from emacli.formats.layout import OutputFile
from emacli.plan.plan import Plan
from emacli.storage.multipart import Multipart
from emacli.storage.spool import Spool
from emacli.tensors.table import Indices

ZEROS = 1 << 20


@dataclass
class _Object:
    file: OutputFile
    parts: Multipart
    slots: list[tuple[int, int]] = field(default_factory=list)  # offset and size
    unfinished: int = 0  # slots
    backlog: int = 0  # bytes of the slots that were finished since the frame was last tried
    framed: set[int] | None = None  # the offsets of the pieces that have been written
    is_framed: bool = False


class _Guesses(Sequence[int]):
    """The CRCs of finished slots, and noise for the others. What two frames made of it share, is final."""

    def __init__(self, crcs: Indices, missing: Indices) -> None:
        self._crcs, self._missing = crcs, missing
        self._noise = random.Random()  # the caller's own generator is left alone

    def __len__(self) -> int:
        return len(self._crcs)

    def __getitem__(self, slot: int) -> int:  # type: ignore[override]
        return self._noise.getrandbits(32) if self._missing[slot] else int(self._crcs[slot])


class BucketSink(FileSink):
    def __init__(self, plan: Plan, objects: list[dict[str, Multipart]], spool: Spool, window: int) -> None:
        """`objects` are each output's, by name. About `window` bytes of an object may wait for its frame."""
        self.bands = Bands(plan, self._store_rows)
        super().__init__(plan, self.bands, self._write)
        self._entries, self._spool, self._window = plan.entries, spool, window
        self._objects = [
            [_Object(file, own[file.name]) for file in layout.files]
            for layout, own in zip(plan.layouts, objects, strict=True)
        ]
        self._missing = np.zeros_like(self._crcs)  # bytes of each slot
        self._framing = threading.Lock()
        for layout, own, missing in zip(plan.layouts, self._objects, self._missing, strict=True):
            for slot, places in layout.places.items():
                missing[slot] = size = layout.sizes[slot]
                for number, offset in places if size else ():
                    own[number].slots.append((offset, size))
                    own[number].unfinished += 1

    def finish(self) -> None:
        """Write what is left of the frames: the files without tensors, and those that describe the others."""
        assert not self._missing.any()
        for objects, crcs in zip(self._objects, self._crcs.tolist(), strict=True):
            for own in objects:
                if not own.is_framed:
                    self._write_frame(own, ((offset, data, True) for offset, data in own.file.frame(crcs)))
        self._spool.finish()

    def _write(self, output: int, number: int, offset: int, data: memoryview) -> None:
        own = self._objects[output][number]
        self._spool.write(own.parts, own.file.size, offset, data)

    def _store_rows(self, output: int, index: int, start: int, rows: memoryview) -> None:
        entry = self._entries[index]
        self._store([Part(index, entry, None, start, 0, len(rows) // entry.dtype.size)], output, rows)

    def _store(self, parts: list[Part], output: int, view: memoryview) -> None:
        super()._store(parts, output, view)
        layout, missing, due = self._layouts[output], self._missing[output], {}
        with self._framing:  # the other threads wait here, so they never run far ahead of the frame
            for part in parts:
                missing[part.index] -= part.length * part.entry.dtype.size
                for number, _ in () if missing[part.index] else layout.places[part.index]:
                    own = self._objects[output][number]
                    own.unfinished -= 1
                    own.backlog += layout.sizes[part.index]
                    if not own.is_framed and (own.backlog >= self._window or not own.unfinished):
                        due[number] = own
            for own in due.values():
                own.backlog, guesses = 0, _Guesses(self._crcs[output], missing)
                pairs = zip(own.file.frame(guesses), own.file.frame(guesses), strict=True)
                self._write_frame(own, ((*first, first == second) for first, second in pairs))

    def _write_frame(self, own: _Object, pieces: Iterator[tuple[int, bytes, bool]]) -> None:
        """Each piece has its offset, and whether it is final."""
        is_first, framed, spans = own.framed is None, own.framed or set(), []
        own.is_framed, own.framed = True, framed
        for offset, data, is_final in pieces:
            spans.append((offset, len(data)))
            own.is_framed &= is_final
            if data and is_final and offset not in framed:
                framed.add(offset)
                self._spool.write(own.parts, own.file.size, offset, data)
        if is_first:
            self._fill_gaps(own, [*spans, *own.slots])

    def _fill_gaps(self, own: _Object, spans: list[tuple[int, int]]) -> None:
        """What a layout leaves unwritten is zero, as in a new file."""
        end, size = 0, own.file.size
        if not size:
            self._spool.write(own.parts, 0, 0, b"")
        for offset, length in [*sorted(span for span in spans if span[1]), (size, 0)]:
            assert offset >= end, "the pieces of an output overlap"
            for at in range(end, offset, ZEROS):
                self._spool.write(own.parts, size, at, bytes(min(ZEROS, offset - at)))
            end = offset + length
