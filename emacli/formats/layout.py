"""Where each tensor goes in an output, and the bytes around the tensors."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from zlib_ng.zlib_ng import crc32, crc32_combine

from emacli.tensors.dtypes import DType
from emacli.tensors.records import Shape


@dataclass(eq=False, slots=True)
class Slot:
    names: list[str]  # several for a tied tensor
    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.size


Segment = bytes | int  # of a file: its own bytes, or a slot
NO_CRCS: Sequence[int] = ()  # for measuring, since the CRCs change no length


def length(slots: Sequence[Slot], segment: Segment) -> int:
    return len(segment) if isinstance(segment, bytes) else slots[segment].size


def combined_crc(slots: Sequence[Slot], segments: Iterable[Segment], crcs: Sequence[int]) -> int:
    crc = 0
    for segment in segments:
        part = crc32(segment) if isinstance(segment, bytes) else crcs[segment] if crcs else 0
        crc = crc32_combine(crc, part, length(slots, segment)) if crc else part
    return crc


# Given each slot's CRC, the file's other bytes and their offsets.
Frame = Callable[[Sequence[int]], Iterable[tuple[int, bytes]]]


@dataclass
class OutputFile:
    name: str  # within the output folder; empty if the output is this one file
    size: int
    frame: Frame


@dataclass
class OutputLayout:
    files: list[OutputFile] = field(default_factory=list)
    places: dict[int, list[tuple[int, int]]] = field(default_factory=dict)  # by slot: each file number and offset
    sizes: dict[int, int] = field(default_factory=dict)  # of those slots
    needs_crcs: bool = False

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def place(self, slot: int, offset: int, size: int) -> None:
        """Put a slot in the file that will be added next."""
        self.places.setdefault(slot, []).append((len(self.files), offset))
        self.sizes[slot] = size

    def add_segments(
        self, name: str, slots: Sequence[Slot], segments: Callable[[Sequence[int]], Iterable[Segment]], needs_crcs: bool
    ) -> None:
        """Add a file whose segments follow each other. They are asked for again once the slots' CRCs are known."""

        def frame(crcs: Sequence[int]) -> Iterator[tuple[int, bytes]]:
            offset = 0
            for kind, own in groupby(segments(crcs), type):
                neighbours = list(own)
                if kind is bytes:
                    yield offset, b"".join(data for data in neighbours if isinstance(data, bytes))
                offset += sum(length(slots, segment) for segment in neighbours)

        size = 0
        for segment in segments(NO_CRCS):
            if isinstance(segment, int):
                self.place(segment, size, slots[segment].size)
            size += length(slots, segment)
        self.files.append(OutputFile(name, size, frame))
        self.needs_crcs |= needs_crcs

    def add_framed(self, name: str, size: int, frame: list[tuple[int, bytes]]) -> None:
        self.files.append(OutputFile(name, size, lambda _: frame))

    def add_bytes(self, name: str, data: bytes) -> None:
        self.add_framed(name, len(data), [(0, data)])
