"""The one interface between the stream and the arithmetic."""

import ctypes
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from emacli.engine.stretch import Stretch
from emacli.profiles.schedules import Floats

Halt = ctypes.c_int64  # set to 1 to stop every thread; generated code reads it too
Slabs = Any  # the bytes of each output: NumPy arrays, or torch tensors if the sink takes them on the GPU


class Halted(Exception):
    """The run is over, for a reason that another thread reports."""


@dataclass(frozen=True)
class Sizes:
    """Of one thread's buffers, in bytes."""

    outputs: int
    slab: int  # of each output, filled and then written at once
    scratch: int  # for one block's inputs and sums


class Sums(NamedTuple):
    """Views of the kernel's buffers, good until its next call."""

    slabs: Slabs
    stats: Floats  # the tensors that the slab overlaps, by outputs, by `Stat`
    distances: Floats  # squared, from each input to the last
    is_ordinary: bool = False  # every value is known to be finite


class Kernel(Protocol):
    """Belongs to one thread."""

    def prepare(self, stretch: Stretch, slow_reads: bool) -> None:
        """Called before each slab. `slow_reads` says that reading has meant waiting lately."""

    def average(self, stretch: Stretch, start: int, stop: int) -> Sums:
        """Read and sum a slab's worth of elements."""

    def close(self) -> None: ...
