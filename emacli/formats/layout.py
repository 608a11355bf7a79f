"""Where each tensor goes in an output, and the bytes around the tensors."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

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

    def add_framed(self, name: str, size: int, frame: list[tuple[int, bytes]]) -> None:
        self.files.append(OutputFile(name, size, lambda _: frame))

    def add_bytes(self, name: str, data: bytes) -> None:
        self.add_framed(name, len(data), [(0, data)])
