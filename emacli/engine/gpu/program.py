"""The Triton programs. Each instance is one warp, which works through a span of one tensor, a tile at a time.

Within a warp, a sum needs no barrier. The statistics stay in registers, and reach memory once, at the span's end.
`average` must be compiled with `enable_fp_fusion=False`, since a fused multiply-add would not give the CPU's bits.
"""

import triton
import triton.language as tl

from emacli.engine import arithmetic

# Element types. MIXED inputs have theirs looked up one by one.
FLOAT64, FLOAT32, FLOAT16, BFLOAT16, MIXED = map(tl.constexpr, range(5))
# The columns of a segment, which is a range of one tensor. Its address in each input follows them.
FIRST_SPAN, LENGTH, TENSOR, OUT_ADDRESS, ADDRESSES = map(tl.constexpr, range(5))
# The columns of a term, which is an input that the sum needs.
INPUT, KIND, TERM_COLUMNS = map(tl.constexpr, range(3))
VECTOR_BYTES = tl.constexpr(16)  # the widest load
HELD_DISTANCES = tl.constexpr(64)  # those of further inputs go to memory after each tile

SENTINEL, INFINITY = tl.constexpr(arithmetic.SENTINEL), tl.constexpr(float("inf"))
ORDINARY_SQUARES = tl.constexpr(arithmetic.SENTINEL**2 / 2)  # a smaller sum of squares has no mask, NaN or infinity
STATS, STAT_LANES = tl.constexpr(len(arithmetic.Stat)), tl.constexpr(32)
NEWEST, RESULT, DISTANCE, INTENDED, MOVED, CHANGED, NON_FINITE, INVALID, OVERFLOW = (
    tl.constexpr(int(stat)) for stat in arithmetic.Stat
)


@triton.jit(
    do_not_specialize=["columns", "span", "out_stride", "inputs", "outputs", "keeps_invalid"],
    do_not_specialize_on_alignment=["spans", "segments", "terms", "weights", "distances", "stats"],
)
def average(
    spans: tl.tensor,
    segments: tl.tensor,
    columns: tl.int32,
    span: tl.int32,
    terms: tl.tensor,
    weights: tl.tensor,
    distances: tl.tensor,
    stats: tl.tensor,
    out_stride: tl.int64,
    inputs: tl.int32,
    outputs: tl.int32,
    keeps_invalid: tl.int32,
    source: tl.constexpr,
    target: tl.constexpr,
    vector: tl.constexpr,
    width: tl.constexpr,
    group: tl.constexpr,
) -> None:
    """`weights` has a row per term, and the last row holds the totals. A tile has `width` values.

    With a `vector` above 1, every segment is aligned and has a multiple of so many values.
    """
    precision: tl.constexpr = weights.dtype.element_ty
    # A span's outputs run side by side, so they share its inputs through the cache.
    output, last = tl.program_id(0) % outputs, inputs - 1
    segment, first, left = _locate(spans, segments, columns, span, tl.program_id(0) // outputs)
    out, weights = tl.load(segment + OUT_ADDRESS) + output * out_stride, weights + output
    total = tl.load(weights + last * outputs)
    found, apart = tl.zeros([STAT_LANES], precision), tl.zeros([HELD_DISTANCES], precision)

    upcoming = _term(segment, terms, last, first, left, source, precision, vector, width)
    while left > 0:
        ref = _widen(upcoming, precision)
        upcoming = _term(segment, terms, last, first + width, left - width, source, precision, vector, width)
        ref_squares = tl.sum(ref * ref)
        tile = (segment, terms, weights, distances, first, left, last, outputs, output)
        if ref_squares < ORDINARY_SQUARES:
            change, apart = _weighted_differences(tile, ref, apart, source, vector, group, False)
            base = total * ref
        else:
            change, apart = _weighted_differences(tile, ref, apart, source, vector, group, True)
            base = tl.where(tl.abs(ref) < INFINITY, total * ref, ref)
        moved = ~(change == 0)
        exact = tl.where(moved, base + change, base)  # adding 0 would turn -0 into +0
        rounded = _narrow(exact, target)
        pointers, inside = _tile(out, first, left, rounded.dtype, vector, width)

        # Lanes past the span's end hold zeros, which add to no statistic.
        result = _widen(rounded, precision)
        unmoved = ref if source == target else _widen(_narrow(ref, target), precision)
        found = _count(_count(found, MOVED, moved), CHANGED, ~(result == unmoved))
        result_squares = tl.sum(result * result)
        if ref_squares + result_squares < ORDINARY_SQUARES:
            tl.store(pointers, rounded, inside)
        else:
            lost = ~(tl.abs(result) < INFINITY)
            invalid = lost & (moved | ~(tl.abs(ref) == INFINITY))
            # A refused tile is not written, so an input that is also the output still shows whose fault it was.
            if tl.max(invalid.to(tl.int32)) <= keeps_invalid:
                tl.store(pointers, rounded, inside)
            found = _count(found, NON_FINITE, ~(tl.abs(ref) < INFINITY))
            found = _count(_count(found, INVALID, invalid), OVERFLOW, lost & (tl.abs(exact) < INFINITY))
            is_weight = (tl.abs(ref) < SENTINEL) & (tl.abs(result) < SENTINEL)
            ref, result = tl.where(is_weight, ref, 0.0), tl.where(is_weight, result, 0.0)
            exact = tl.where(is_weight, exact, 0.0)
            ref_squares, result_squares = tl.sum(ref * ref), tl.sum(result * result)
        found = _add(_add(found, NEWEST, ref_squares), RESULT, result_squares)
        distance = tl.sum((result - ref) * (result - ref))
        intended = distance if rounded.dtype == precision else tl.sum((exact - ref) * (exact - ref))
        found = _add(_add(found, DISTANCE, distance), INTENDED, intended)
        first, left = first + width, left - width

    _flush(stats + (tl.load(segment + TENSOR) * outputs + output) * STATS, found, STATS)
    _flush(distances, apart, tl.where(output == 0, last, 0))


@triton.jit(do_not_specialize=["columns", "span"], do_not_specialize_on_alignment=["spans", "segments"])
def copy(
    spans: tl.tensor, segments: tl.tensor, columns: tl.int32, span: tl.int32, vector: tl.constexpr, width: tl.constexpr
) -> None:
    """The bytes of the one input, as they are."""
    segment, first, left = _locate(spans, segments, columns, span, tl.program_id(0))
    while left > 0:
        data = _load(tl.load(segment + ADDRESSES), first, left, tl.uint8, vector, width)
        pointers, inside = _tile(tl.load(segment + OUT_ADDRESS), first, left, tl.uint8, vector, width)
        tl.store(pointers, data, inside)
        first, left = first + width, left - width


@triton.jit
def _locate(
    spans: tl.tensor, segments: tl.tensor, columns: tl.tensor, span: tl.tensor, index: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A span's segment, its first value there, and its length."""
    segment = segments + tl.load(spans + index) * columns
    first = (index - tl.load(segment + FIRST_SPAN)) * span
    return segment, first, tl.minimum(tl.load(segment + LENGTH) - first, span).to(tl.int32)


@triton.jit
def _weighted_differences(
    tile: tl.tuple,
    ref: tl.tensor,
    apart: tl.tensor,
    source: tl.constexpr,
    vector: tl.constexpr,
    group: tl.constexpr,
    careful: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Their sum, and `apart` with each input's squared distance added. `careful` allows for masks and infinities."""
    segment, terms, weights, distances, first, left, last, outputs, output = tile
    change, start = tl.zeros_like(ref), last * 0
    while start < last:
        # All of a group's loads are under way before the first is used. Those past the last input read nothing.
        loaded: tl.tuple = ()
        for offset in tl.static_range(group):
            term, length = tl.minimum(start + offset, last), tl.where(start + offset < last, left, 0)
            loaded += (_term(segment, terms, term, first, length, source, ref.dtype, vector, ref.shape[0]),)
        for offset in tl.static_range(group):
            if start + offset < last:
                x = _widen(loaded[offset], ref.dtype)
                difference = tl.where(x == ref, 0.0, x - ref) if careful else x - ref
                change = change + tl.load(weights + (start + offset) * outputs) * difference
                counted = tl.where(tl.abs(ref) < SENTINEL, difference, 0.0) if careful else difference
                squares = tl.sum(counted * counted)
                apart = _add(apart, start + offset, squares)
                if (start + offset >= HELD_DISTANCES) & (output == 0):
                    tl.atomic_add(distances + start + offset, squares.to(tl.float64), sem="relaxed")
        start += group
    return change, apart


@triton.jit
def _term(
    segment: tl.tensor,
    terms: tl.tensor,
    index: tl.tensor,
    first: tl.tensor,
    left: tl.tensor,
    source: tl.constexpr,
    precision: tl.constexpr,
    vector: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    """A tile of one input. Unless the types are mixed it stays as stored, so that nothing waits for the load."""
    address = tl.load(segment + ADDRESSES + tl.load(terms + index * TERM_COLUMNS + INPUT))
    if source == MIXED:
        kind = tl.load(terms + index * TERM_COLUMNS + KIND)
        if kind == FLOAT64:
            values = _widen(_load(address, first, left, tl.float64, vector, width), precision)
        elif kind == FLOAT32:
            values = _widen(_load(address, first, left, tl.float32, vector, width), precision)
        elif kind == FLOAT16:
            values = _widen(_load(address, first, left, tl.float16, vector, width), precision)
        else:
            values = _widen(_load(address, first, left, tl.uint16, vector, width), precision)
    elif source == FLOAT64:
        values = _load(address, first, left, tl.float64, vector, width)
    elif source == FLOAT32:
        values = _load(address, first, left, tl.float32, vector, width)
    elif source == FLOAT16:
        values = _load(address, first, left, tl.float16, vector, width)
    else:
        values = _load(address, first, left, tl.uint16, vector, width)
    return values


@triton.jit
def _tile(
    address: tl.tensor,
    first: tl.tensor,
    left: tl.tensor,
    stored: tl.constexpr,
    vector: tl.constexpr,
    width: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Its pointers and their mask, written so that the compiler can see when whole vectors may be moved."""
    start = address.to(tl.pointer_type(stored)) + first
    if vector > 1:
        start = tl.multiple_of(start, VECTOR_BYTES)
    return start + tl.arange(0, width), tl.arange(0, width) < left // vector * vector


@triton.jit
def _load(
    address: tl.tensor,
    first: tl.tensor,
    left: tl.tensor,
    stored: tl.constexpr,
    vector: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    pointers, inside = _tile(address, first, left, stored, vector, width)
    return tl.load(pointers, inside, 0)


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
def _add(totals: tl.tensor, lane: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Totals lie side by side in the lanes of one vector."""
    return tl.where(tl.arange(0, totals.shape[0]) == lane, totals + value, totals)


@triton.jit
def _count(totals: tl.tensor, lane: tl.constexpr, flags: tl.tensor) -> tl.tensor:
    return _add(totals, lane, tl.sum(flags.to(tl.int32)).to(totals.dtype))


@triton.jit
def _flush(memory: tl.tensor, totals: tl.tensor, count: tl.tensor) -> None:
    lanes = tl.arange(0, totals.shape[0])
    tl.atomic_add(memory + lanes, totals.to(tl.float64), lanes < count, sem="relaxed")
