"""The loop over a slab's blocks, generated once: read each input, update its CRC, and call the arithmetic."""

import ctypes
import os
from functools import cache
from typing import Any

from zlib_ng import zlib_ng

from emacli.engine.arithmetic import SENTINEL, Stat
from emacli.engine.columns import IN_MEMORY, RUN, THROUGH_PYTHON
from emacli.engine.cpu.builder import I64, WORD, Function, Int, Record, compiled, fields
from emacli.engine.cpu.sums import DOUBLE, LANES

# One per input. `run` is the address of its current `RUN`, and `crc` covers what was read of that so far.
CURSOR = fields("index", "size", "run", "crc")
# Inputs of one type that are summed in one pass.
GROUP = fields("first", "count", "fold")
# What `walk` needs. Lengths count elements, sizes and strides count bytes, and the rest are addresses.
SLAB = fields(
    *("block_length", "reals", "sum_size", "out_size", "outputs", "inputs", "cursors", "groups", "groups_end"),
    *("weights", "totals", "bounds", "rows", "row_stride", "row_list", "sums", "sum_stride", "slabs", "slab_stride"),
    *(
        "distances",
        "stats",
        "halt",
        "checks_crcs",
        "fetch",
        "finish",
        "python_read",
        "memmove",
        "pread",
        "crc32",
        "crc32_combine",
    ),
)
STOPPED, UNUSUAL = 1, 2  # the second: the statistics show a value that needs the careful arithmetic

# Reads elements `start` to `stop` of an input to an address, and returns STOPPED if it could not.
PythonRead = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 4)


@cache
def library_calls() -> dict[str, int]:
    """The addresses of the C functions that the walk calls. Windows lacks `pread`, and a build may hide the CRCs."""
    found: dict[str, Any] = {"memmove": ctypes.memmove}
    if hasattr(os, "pread"):
        found["pread"] = ctypes.CDLL(None).pread
    checksums = ctypes.CDLL(zlib_ng.__file__)
    if hasattr(checksums, "zng_crc32_z") and hasattr(checksums, "zng_crc32_combine"):
        found |= {"crc32": checksums.zng_crc32_z, "crc32_combine": checksums.zng_crc32_combine}
    return {name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in found.items()}


@compiled
def fetch() -> Function:
    """Return where elements `start` to `stop` of an input are: in `buffer`, or in place. 0 if they cannot be read."""
    f = Function(6, optimised=False)
    slab_at, cursor_at, start, stop, slab_stop, buffer = f.arguments
    slab, cursor, b = Record(f, SLAB, slab_at), Record(f, CURSOR, cursor_at), f.b
    state = f.variables(at=start, end=stop)

    def following() -> Record:
        return Record(f, RUN, cursor.run + RUN.itemsize)

    with f.repeat_while(lambda: state.at < stop):
        at = state.at
        with f.repeat_while(lambda: following().begin <= at):
            cursor.run += RUN.itemsize
        run, run_end = Record(f, RUN, cursor.run), following().begin
        state.end = run_end.at_most(stop)
        position, length = run.position + (at - run.begin) * cursor.size, (state.end - at) * cursor.size
        target = buffer + (at - start) * cursor.size
        done = f.variables(length=0)

        with b.if_then(run.handle.equals(IN_MEMORY)):
            f.return_if(b.and_(at.equals(start), stop + LANES <= run_end), position)
            f.call(slab.memmove, target, position, length)
            done.length = length
        with b.if_then(run.handle.equals(THROUGH_PYTHON)):  # together, so that Python can merge their requests
            with f.repeat_while(lambda: b.and_(following().begin < stop, following().handle.equals(THROUGH_PYTHON))):
                cursor.run += RUN.itemsize
            state.end = following().begin.at_most(stop)
        is_file = b.not_(run.handle < 0)
        with b.if_then(is_file):
            done.length = f.call(slab.pread, run.handle, target, length, position)
        with b.if_then(done.length.differs(length)):  # after a failed read, Python tries again or names the cause
            f.return_if(f.call(slab.python_read, cursor.index, at, state.end, target).equals(STOPPED), 0)

        with b.if_then(b.and_(is_file, (run.crc * slab.checks_crcs).differs(0))):
            cursor.crc = _low_half(f, f.call(slab.crc32, cursor.crc, target, length))
            with b.if_then(state.end.equals(run_end.at_most(slab_stop))):
                part = f.call(slab.crc32_combine, cursor.crc, 0, run.storage + run.storage_size - position - length)
                b.atomic_rmw("xor", f.pointer(run.address_of("found_crc"), I64), _low_half(f, part).ir, "monotonic")
                cursor.crc = 0
        state.at = state.end
    f.return_if(buffer.differs(0), buffer)
    return f


def _low_half(f: Function, value: Int) -> Int:
    return Int(f.b, f.b.and_(value.ir, I64(0xFFFFFFFF)))


@compiled
def walk() -> Function:
    """Fill the slabs with elements `start` to `stop`, of the `tensors` tensors from `first_tensor` on."""
    f = Function(5, optimised=False)
    slab_at, start, stop, first_tensor, tensors = f.arguments
    slab = Record(f, SLAB, slab_at)
    state = f.variables(tensor=first_tensor, at=start)

    stats_end = slab.stats + tensors * slab.outputs * (len(Stat) * WORD)
    for begin, end in ((slab.stats, stats_end), (slab.distances, slab.distances + (slab.inputs - 1) * WORD)):
        with f.loop(begin, end, WORD) as address:
            f.store(address, 0)

    def fetched(index: Int, block: Int, end: Int, buffer: Int) -> Int:
        address = f.call(slab.fetch, slab_at, slab.cursors + index * CURSOR.itemsize, block, end, stop, buffer)
        f.return_if(address.equals(0), STOPPED)
        return address

    with f.loop(start, stop, slab.block_length) as block:
        f.return_if(f.word(slab.halt).differs(0), STOPPED)
        end = (block + slab.block_length).at_most(stop)
        refs = fetched(slab.inputs - 1, block, end, slab.rows)
        with f.loop(slab.groups, slab.groups_end, GROUP.itemsize) as group_at:
            group = Record(f, GROUP, group_at)
            with f.loop(0, group.count, 1) as row:
                address = fetched(group.first + row, block, end, slab.rows + (row + 1) * slab.row_stride)
                f.store(slab.row_list + row * WORD, address)
            f.call(
                *(group.fold, (end - block) * slab.reals, slab.row_list, refs, group.first),
                *(slab.weights, slab.sums, slab.sum_stride, slab.distances),
            )

        ref_size = Record(f, CURSOR, slab.cursors + (slab.inputs - 1) * CURSOR.itemsize).size
        with f.repeat_while(lambda: state.at < end):
            tensor_end = f.word(slab.bounds + (state.tensor + 1) * WORD)
            at, until = state.at, tensor_end.at_most(end)
            with f.loop(0, slab.outputs, 1) as output:
                f.call(
                    *(slab.finish, (until - at) * slab.reals, refs + (at - block) * ref_size),
                    slab.sums + output * slab.sum_stride + (at - block) * slab.reals * slab.sum_size,
                    slab.totals + output * slab.sum_size,
                    slab.slabs + output * slab.slab_stride + (at - start) * slab.reals * slab.out_size,
                    slab.stats + ((state.tensor - first_tensor) * slab.outputs + output) * (len(Stat) * WORD),
                )
            with f.b.if_then(until.equals(tensor_end)):
                state.tensor += 1
            state.at = until

    with f.loop(slab.stats, stats_end, WORD) as address:
        f.return_if(f.b.fcmp_unordered(">=", f.load(address, DOUBLE), DOUBLE(SENTINEL**2 / 2)), UNUSUAL)
    return f
