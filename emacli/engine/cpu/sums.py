"""The two arithmetic loops, generated for the types at hand.

They run in whole vectors, so every buffer needs `LANES` values of padding. Each has a `careful` form, which allows for
NaN, infinities and masks. The other takes half the instructions, and gives the same bits for ordinary weights. Where
it meets anything else, its sums of squares show that by reaching `SENTINEL` squared.
"""

from llvmlite import ir

from emacli.engine.arithmetic import SENTINEL, Stat
from emacli.engine.cpu.builder import WORD, Function, Int, Value, compiled
from emacli.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType

LANES = 16
I16, I32, DOUBLE = ir.IntType(16), ir.IntType(32), ir.DoubleType()
SCALARS = {FLOAT64: DOUBLE, FLOAT32: ir.FloatType(), FLOAT16: ir.HalfType(), BFLOAT16: I16}
INFINITY = float("inf")


class _Vectors(Function):
    """A function with helpers for vectors in one precision."""

    def __init__(self, arguments: int, precision: DType, careful: bool) -> None:
        super().__init__(arguments)
        self.precision, self.scalar, self._careful = precision, SCALARS[precision], careful
        self.zero = self.constant(0.0)

    def constant(self, value: float, scalar: Value = None) -> Value:
        return ir.Constant(ir.VectorType(scalar or self.scalar, LANES), [value] * LANES)

    def splat(self, value: Value) -> Value:
        empty = ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined)
        return self.b.shuffle_vector(self.b.insert_element(empty, value, I32(0)), empty, self.constant(0, I32))

    def read(self, base: Int, index: Int, dtype: DType) -> Value:
        return self.widen(self.load(base + index * dtype.size, ir.VectorType(SCALARS[dtype], LANES)), dtype)

    def cast(self, operation: str, value: Value, scalar: Value) -> Value:
        return getattr(self.b, operation)(value, ir.VectorType(scalar, LANES))

    def widen(self, value: Value, dtype: DType) -> Value:
        if dtype is BFLOAT16:
            bits = self.b.shl(self.cast("zext", value, I32), self.constant(16, I32))
            value = self.cast("bitcast", bits, ir.FloatType())
        return self.cast("fpext", value, self.scalar)

    def narrow(self, value: Value, dtype: DType) -> Value:
        """Round to nearest even, once."""
        b = self.b
        if dtype.size >= 4:
            return self.cast("fptrunc", value, SCALARS[dtype])
        single = self.cast("fptrunc", value, ir.FloatType())
        bits = self.cast("bitcast", single, I32)
        if self.precision is FLOAT64:  # round to odd on the way, so that the second rounding is not a double one
            back = self.cast("fpext", single, self.scalar)
            bits = b.sub(bits, self.cast("zext", b.fcmp_ordered(">", self.abs(back), self.abs(value)), I32))
            bits = b.or_(bits, self.cast("zext", b.fcmp_ordered("!=", back, value), I32))
        if dtype is FLOAT16:
            return self.cast("fptrunc", self.cast("bitcast", bits, ir.FloatType()), ir.HalfType())
        shift = self.constant(16, I32)
        bias = b.add(b.and_(b.lshr(bits, shift), self.constant(1, I32)), self.constant(0x7FFF, I32))
        rounded = b.add(bits, bias)
        if self._careful:
            rounded = b.select(b.fcmp_unordered("uno", value, value), self.constant(0x7FC00000, I32), rounded)
        return self.cast("trunc", b.lshr(rounded, shift), I16)

    def abs(self, value: Value) -> Value:
        return self.intrinsic(f"llvm.fabs.v{LANES}f{8 * self.precision.size}", value.type, value)

    def below(self, value: Value, limit: float) -> Value:
        return self.b.fcmp_ordered("<", self.abs(value), self.constant(limit))

    def inside(self, index: Int, stop: Int) -> Value:
        lanes = ir.Constant(ir.VectorType(I32, LANES), list(range(LANES)))
        return self.b.icmp_signed("<", lanes, self.splat(self.b.trunc((stop - index).ir, I32)))

    def add_square(self, total: Value, value: Value, mask: Value) -> Value:
        """Only statistics use this, so it may round differently from one processor to the next."""
        name = f"llvm.fmuladd.v{LANES}f{8 * self.precision.size}"
        return self.b.select(mask, self.intrinsic(name, value.type, value, value, total), total)

    def add_lanes(self, address: Int, lanes: Value) -> None:
        """Add a vector's values to the float64 at an address."""
        name = f"llvm.vector.reduce.fadd.v{LANES}f{8 * self.precision.size}"
        total = self.intrinsic(name, self.scalar, self.scalar(-0.0), lanes, flags=("reassoc",))
        self.store(address, self.b.fadd(self.load(address, DOUBLE), self.b.fpext(total, DOUBLE)))


@compiled
def fold(dtype: DType, reference: DType, precision: DType, inputs: int, outputs: int, careful: bool) -> Function:
    """Add a few inputs' weighted differences from the reference to each output's running sum.

    `rows` lists where their values are, and `first` is the number of inputs that the sums hold already.
    """
    f = _Vectors(8, precision, careful)
    count, rows, refs, first, weights, sums, sum_stride, distances = f.arguments
    b, size = f.b, precision.size
    resuming, own_weights = first.differs(0), weights + first * (outputs * size)
    row_starts = [f.word(rows + i * WORD) for i in range(inputs)]
    squares = [f.zero] * inputs

    def add_to(output: Int | int, j: Int, differences: list[Value]) -> None:
        start = sums + sum_stride * output
        total = b.select(resuming, f.read(start, j, precision), f.zero)
        for i, difference in enumerate(differences):
            weight = f.splat(f.load(own_weights + i * outputs * size + output * size, f.scalar))
            total = b.fadd(total, b.fmul(weight, difference))
        f.store(start + j * size, total)

    with f.loop(0, count, LANES, squares) as j:
        ref = f.read(refs, j, reference)
        values, counted = [f.read(start, j, dtype) for start in row_starts], f.inside(j, count)
        differences = [b.fsub(x, ref) for x in values]
        if careful:
            counted = b.and_(counted, f.below(ref, SENTINEL))
            pairs = zip(values, differences, strict=True)
            differences = [b.select(b.fcmp_ordered("==", x, ref), f.zero, difference) for x, difference in pairs]
        squares[:] = [f.add_square(total, d, counted) for total, d in zip(squares, differences, strict=True)]
        if outputs == 1:
            add_to(0, j, differences)
        else:
            with f.loop(0, outputs, 1) as output:
                add_to(output, j, differences)
    for i, lanes in enumerate(squares):
        f.add_lanes(distances + (first + i) * WORD, lanes)
    return f


@compiled
def finish(reference: DType, dtype: DType, precision: DType, careful: bool) -> Function:
    """Add the reference back to one output's sum of one tensor, round it, and add to the tensor's statistics."""
    f = _Vectors(6, precision, careful)
    count, refs, sums, total_at, out, stats = f.arguments
    b, total = f.b, f.splat(f.load(total_at, f.scalar))
    found = [f.zero] * (len(Stat) if careful else Stat.NON_FINITE)

    with f.loop(0, count, LANES, found) as j:
        ref, change = f.read(refs, j, reference), f.read(sums, j, precision)
        finite, moved = f.below(ref, INFINITY), b.fcmp_unordered("!=", change, f.zero)
        base = b.select(finite, b.fmul(total, ref), ref) if careful else b.fmul(total, ref)
        exact = b.select(moved, b.fadd(base, change), base)  # adding 0 would turn -0 into +0
        rounded = f.narrow(exact, dtype)
        f.store(out + j * dtype.size, rounded)  # the next tensor overwrites the lanes past this one's end

        result = f.widen(rounded, dtype)
        unrounded = ref if dtype is reference else f.widen(f.narrow(ref, dtype), dtype)
        counted = inside = f.inside(j, count)
        flags = {Stat.MOVED: moved, Stat.CHANGED: b.fcmp_unordered("!=", result, unrounded)}
        if careful:
            counted = b.and_(inside, b.and_(f.below(ref, SENTINEL), f.below(result, SENTINEL)))
            lost = b.not_(f.below(result, INFINITY))
            shared = b.and_(b.fcmp_ordered("==", f.abs(ref), f.constant(INFINITY)), b.not_(moved))
            flags[Stat.NON_FINITE] = b.not_(finite)
            flags[Stat.INVALID] = b.and_(lost, b.not_(shared))
            flags[Stat.OVERFLOW] = b.and_(lost, f.below(exact, INFINITY))
        squared = {
            Stat.NEWEST: ref,
            Stat.RESULT: result,
            Stat.DISTANCE: b.fsub(result, ref),
            Stat.INTENDED: b.fsub(exact, ref),
        }
        for stat, value in squared.items():
            found[stat] = f.add_square(found[stat], value, counted)
        for stat, flag in flags.items():
            found[stat] = b.select(b.and_(inside, flag), b.fadd(found[stat], f.constant(1.0)), found[stat])
    for index, lanes in enumerate(found):
        f.add_lanes(stats + index * WORD, lanes)
    return f
