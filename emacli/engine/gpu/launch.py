"""Describes ranges of the GPU's memory to the Triton programs, and launches those."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from emacli.base.errors import DeviceError, EmacliError, RequestError
from emacli.base.threads import process_lock
from emacli.engine.arithmetic import Arithmetic
from emacli.engine.gpu import program
from emacli.engine.kernel import Halted
from emacli.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from emacli.tensors.table import Indices

DTYPES = (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)  # in the order of the program's numbers for them
OPTIONS = {"num_warps": 1, "enable_fp_fusion": False}
VECTOR_BYTES: int = program.VECTOR_BYTES.value
WIDTH, GROUP = 512, 4  # values in a tile, and inputs whose tiles are loaded together
RAGGED_WIDTH, COPY_WIDTH = 128, 4096
SPANS = 1 << 15  # enough to keep a large GPU evenly busy to the end
LONGEST_SPAN = 1 << 16  # values; its statistics are summed in float32
_launching = process_lock()  # the first launch compiles, and the interpreter has global state


class Ranges(NamedTuple):
    """What to compute: a range of each of some tensors, in the output and in every input."""

    tensors: Indices  # their rows in the statistics
    lengths: Indices  # in real values
    addresses: Indices  # the output and then the inputs, by tensors
    sizes: Indices  # of a value, in the output and then in each input


class Grid(NamedTuple):
    """The tables of one launch: each span's segment, and the segments' columns."""

    spans: Any  # arrays, until they are uploaded
    segments: Any
    columns: int
    span: int
    vector: int


def grids(ranges: Ranges) -> list[Grid]:
    """One for what can be moved in whole, aligned vectors, and one for the ragged ends. Either may be missing."""
    _, lengths, addresses, sizes = ranges
    narrowest = int(sizes.argmin())
    vector = VECTOR_BYTES // int(sizes[narrowest])
    heads = np.minimum(lengths, -addresses[narrowest] % VECTOR_BYTES // sizes[narrowest])
    is_aligned = ((addresses + np.outer(sizes, heads)) % VECTOR_BYTES == 0).all(axis=0)
    tails = heads + np.where(is_aligned, (lengths - heads) // vector * vector, 0)
    whole = _segments(ranges, heads, tails)
    ragged = np.vstack([_segments(ranges, np.zeros_like(heads), heads), _segments(ranges, tails, lengths)])
    return [_grid(segments, size) for segments, size in ((whole, vector), (ragged, 1)) if len(segments)]


def _segments(ranges: Ranges, starts: Indices, stops: Indices) -> Indices:
    kept = np.flatnonzero(stops > starts)
    addresses = ranges.addresses[:, kept] + np.outer(ranges.sizes, starts[kept])
    return np.vstack([np.zeros_like(kept), (stops - starts)[kept], ranges.tensors[kept], addresses]).T


def _grid(segments: Indices, vector: int) -> Grid:
    lengths = segments[:, program.LENGTH.value]
    span = min(LONGEST_SPAN, -(-int(lengths.sum()) // (SPANS * WIDTH)) * WIDTH)
    counts = -(-lengths // span)
    segments[:, program.FIRST_SPAN.value] = np.cumsum(counts) - counts
    return Grid(np.repeat(np.arange(len(segments)), counts), segments.ravel(), segments.shape[1], span, vector)


def terms_of(arithmetic: Arithmetic, inputs: Sequence[int]) -> list[NDArray[Any]]:
    """The program's `terms` and `weights`. `inputs` are the places of the arithmetic's inputs among the ranges'."""
    terms = np.array([(input, DTYPES.index(dtype)) for input, dtype in zip(inputs, arithmetic.dtypes, strict=True)])
    return [terms.ravel(), np.concatenate([arithmetic.weights.ravel(), arithmetic.totals])]


def upload(arrays: Sequence[NDArray[Any]], device: str) -> list[torch.Tensor]:
    """In one transfer, which does not wait for the GPU."""
    starts = [0, *accumulate(-(-array.nbytes // 8) * 8 for array in arrays)]
    packed = np.empty(starts[-1], np.uint8)
    for start, array in zip(starts, arrays, strict=False):
        packed[start : start + array.nbytes] = array.view(np.uint8)
    data = torch.from_numpy(packed).to(device, non_blocking=True)
    types = {"i8": torch.int64, "f8": torch.float64, "f4": torch.float32}
    return [data[at : at + a.nbytes].view(types[a.dtype.str[1:]]) for at, a in zip(starts, arrays, strict=False)]


def download(tensor: torch.Tensor) -> NDArray[Any]:
    """Waits for the current stream."""
    return tensor.cpu().numpy()


def uploaded(on_host: Sequence[Grid], device: str) -> list[Grid]:
    tables = upload([table for grid in on_host for table in (grid.spans, grid.segments)], device)
    return [grid._replace(spans=tables[2 * n], segments=tables[2 * n + 1]) for n, grid in enumerate(on_host)]


def constants(source: int, target: int, vector: int) -> dict[str, int]:
    """What `program.average` is compiled for."""
    width, group = WIDTH if vector > 1 else RAGGED_WIDTH, GROUP
    if source == program.FLOAT32.value:
        width = min(width, 256)
    if source == program.MIXED.value or program.FLOAT64.value in (source, target):  # these need more registers
        width, group = min(width, 256), 1
    return {"source": source, "target": target, "vector": vector, "width": width, "group": group}


def average(
    grid: Grid,
    arithmetic: Arithmetic,
    terms: Sequence[torch.Tensor],
    distances: torch.Tensor,
    stats: torch.Tensor,
    out_stride: int = 0,
    keeps_invalid: bool = True,
) -> None:
    """Adds to `distances` and `stats`. Each output lies `out_stride` bytes after the one before."""
    outputs, is_uniform = len(arithmetic.totals), len(set(arithmetic.dtypes)) == 1
    source = DTYPES.index(arithmetic.dtypes[0]) if is_uniform else program.MIXED.value
    with _launching:
        program.average[(len(grid.spans) * outputs,)](
            *(grid.spans, grid.segments, grid.columns, grid.span, *terms, distances, stats),
            *(out_stride, len(arithmetic.dtypes), outputs, int(keeps_invalid)),
            **constants(source, DTYPES.index(arithmetic.dtype), grid.vector),
            **OPTIONS,
        )


def copy(grid: Grid) -> None:
    width = COPY_WIDTH if grid.vector > 1 else RAGGED_WIDTH
    with _launching:
        program.copy[(len(grid.spans),)](*grid, width, **OPTIONS)


def memory_of(device: str) -> str:
    """Triton's interpreter works on the host's."""
    return device if device.startswith("cuda") else "cpu"


@contextmanager
def failures_named(device: str) -> Iterator[None]:
    """Triton and torch raise many kinds of error for a GPU that is full, too old, or lacks a compiler."""
    try:
        yield
    except (EmacliError, OSError, RequestError, Halted):
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise DeviceError(f"{device} failed ({reason})") from error
