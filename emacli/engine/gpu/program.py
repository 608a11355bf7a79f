"""The Triton program: one tile of one tensor, for one output, over every input.

It must be compiled with `enable_fp_fusion=False`, since a fused multiply-add would not give the CPU kernel's bits.
"""

import triton
import triton.language as tl

from emacli.engine import arithmetic

# Element types. MIXED inputs have theirs looked up one by one.
FLOAT64, FLOAT32, FLOAT16, BFLOAT16, MIXED = map(tl.constexpr, range(5))
# The columns of a segment, which is what a block holds of one tensor. Each input's address follows them.
FIRST_TILE, LENGTH, OUT_ADDRESS, TENSOR, IS_ALIGNED, ADDRESSES = map(tl.constexpr, range(6))
# A ragged or unaligned tile needs a pointer per value, and is done in parts to spare the registers.
TILE, PART = tl.constexpr(2048), tl.constexpr(512)
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}

SENTINEL, INFINITY = tl.constexpr(arithmetic.SENTINEL), tl.constexpr(float("inf"))
STATS = tl.constexpr(len(arithmetic.Stat))
NEWEST, RESULT, DISTANCE, INTENDED, MOVED, CHANGED, NON_FINITE, INVALID, OVERFLOW = (
    tl.constexpr(int(stat)) for stat in arithmetic.Stat
)


@triton.jit(do_not_specialize=["slab_stride", "inputs", "outputs"])
def average(
    tiles: tl.tensor,
    segments: tl.tensor,
    kinds: tl.tensor,
    weights: tl.tensor,
    stats: tl.tensor,
    distances: tl.tensor,
    slab_stride: tl.int64,
    inputs: tl.int32,
    outputs: tl.int32,
    source: tl.constexpr,
    target: tl.constexpr,
) -> None:
    """`tiles` gives each tile's segment. `weights` has a row per input, and the last row holds the totals."""
    # A tile's outputs run side by side, so they share its inputs through the cache.
    tile, output = tl.program_id(0) // outputs, tl.program_id(0) % outputs
    segment = segments + tl.load(tiles + tile) * (ADDRESSES + inputs)
    first = (tile - tl.load(segment + FIRST_TILE)) * TILE
    left = tl.load(segment + LENGTH) - first
    out = tl.load(segment + OUT_ADDRESS) + output * slab_stride
    own = stats + (tl.load(segment + TENSOR) * outputs + output) * STATS
    rows = segment + ADDRESSES
    # Without masks, and with a known alignment, the compiler moves 16 bytes at a time.
    if (left >= TILE) & (tl.load(segment + IS_ALIGNED) != 0):
        _tile(rows, kinds, weights, out, own, distances, first, left, inputs, outputs, output, source, target, TILE)
    else:
        end = first + tl.minimum(left, TILE)
        while first < end:
            left = end - first
            _tile(rows, kinds, weights, out, own, distances, first, left, inputs, outputs, output, source, target, PART)
            first += PART


@triton.jit
def _tile(
    rows: tl.tensor,
    kinds: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    stats: tl.tensor,
    distances: tl.tensor,
    first: tl.tensor,
    left: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    output: tl.tensor,
    source: tl.constexpr,
    target: tl.constexpr,
    width: tl.constexpr,
) -> None:
    precision: tl.constexpr = weights.dtype.element_ty
    last = inputs - 1
    ref = _input(rows, kinds, last, first, left, source, precision, width)
    is_weight = tl.abs(ref) < SENTINEL
    change = tl.zeros([width], precision)
    index = last * 0
    while index < last:
        x = _input(rows, kinds, index, first, left, source, precision, width)
        difference = tl.where(x == ref, 0.0, x - ref)
        change = change + tl.load(weights + index * outputs + output) * difference
        if output == 0:
            _add_squares(distances + index, difference, is_weight)
        index += 1

    finite, moved = tl.abs(ref) < INFINITY, ~(change == 0)
    base = tl.where(finite, tl.load(weights + last * outputs + output) * ref, ref)
    exact = tl.where(moved, base + change, base)  # adding 0 would turn -0 into +0
    rounded = _narrow(exact, target)
    if width == TILE:
        tl.store(_pointers(out, first, rounded.dtype, width), rounded)
    else:
        tl.store(_pointers(out, first, rounded.dtype, width), rounded, tl.arange(0, width) < left)

    # Lanes past the tensor's end hold zeros, which add to no statistic.
    result = _widen(rounded, precision)
    counted, lost = is_weight & (tl.abs(result) < SENTINEL), ~(tl.abs(result) < INFINITY)
    _add_squares(stats + NEWEST, ref, counted)
    _add_squares(stats + RESULT, result, counted)
    _add_squares(stats + DISTANCE, result - ref, counted)
    _add_squares(stats + INTENDED, exact - ref, counted)
    _count(stats + MOVED, moved)
    _count(stats + CHANGED, ~(result == _widen(_narrow(ref, target), precision)))
    if tl.max((lost | ~finite).to(tl.int32)) != 0:
        _count(stats + NON_FINITE, ~finite)
        _count(stats + INVALID, lost & (moved | ~(tl.abs(ref) == INFINITY)))
        _count(stats + OVERFLOW, lost & (tl.abs(exact) < INFINITY))


@triton.jit
def _input(
    rows: tl.tensor,
    kinds: tl.tensor,
    index: tl.tensor,
    first: tl.tensor,
    left: tl.tensor,
    source: tl.constexpr,
    precision: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    address = tl.load(rows + index)
    kind = tl.load(kinds + index) if source == MIXED else source
    if kind == FLOAT64:
        values = _widen(_load(address, first, left, tl.float64, width), precision)
    elif kind == FLOAT32:
        values = _widen(_load(address, first, left, tl.float32, width), precision)
    elif kind == FLOAT16:
        values = _widen(_load(address, first, left, tl.float16, width), precision)
    else:
        values = _widen(_load(address, first, left, tl.uint16, width), precision)
    return values


@triton.jit
def _pointers(address: tl.tensor, first: tl.tensor, stored: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    start = address.to(tl.pointer_type(stored)) + first
    if width == TILE:
        start = tl.multiple_of(start, 16)
    return start + tl.arange(0, width)


@triton.jit
def _load(
    address: tl.tensor, first: tl.tensor, left: tl.tensor, stored: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    if width == TILE:
        values = tl.load(_pointers(address, first, stored, width))
    else:
        values = tl.load(_pointers(address, first, stored, width), tl.arange(0, width) < left, 0)
    return values


@triton.jit
def _widen(values: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    """bfloat16 travels as uint16, and is converted by the same integer steps as on the CPU."""
    if values.dtype == tl.uint16:
        values = (values.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values.to(precision)


@triton.jit
def _narrow(values: tl.tensor, target: tl.constexpr) -> tl.tensor:
    """Round to nearest even, once."""
    if target == FLOAT64:
        rounded = values
    elif target == FLOAT32:
        rounded = values.to(tl.float32)
    else:
        single = values.to(tl.float32)
        bits = single.to(tl.uint32, bitcast=True)
        is_number = values == values
        if values.dtype == tl.float64:  # round to odd on the way, so that the second rounding is not a double one
            back = single.to(tl.float64)
            bits = (bits - (tl.abs(back) > tl.abs(values)).to(tl.uint32)) | (is_number & (back != values)).to(tl.uint32)
        if target == FLOAT16:
            rounded = bits.to(tl.float32, bitcast=True).to(tl.float16)
        else:
            rounded = (tl.where(is_number, bits + ((bits >> 16) & 1) + 0x7FFF, 0x7FC00000) >> 16).to(tl.uint16)
    return rounded


@triton.jit
def _add_squares(total: tl.tensor, values: tl.tensor, counted: tl.tensor) -> None:
    tl.atomic_add(total, tl.sum(tl.where(counted, values * values, 0.0)).to(tl.float64), sem="relaxed")


@triton.jit
def _count(total: tl.tensor, flags: tl.tensor) -> None:
    tl.atomic_add(total, tl.sum(flags.to(tl.int32)).to(tl.float64), sem="relaxed")
