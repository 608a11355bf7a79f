"""The CPU kernel's two loops, generated for the types at hand and compiled by llvmlite.

One fused loop is several times faster than a chain of NumPy calls and holds no GIL. llvmlite is the compiler under
Numba; used alone it starts in a tenth of the time, which decides small jobs, and needs no cache on disk.
Loops run in whole vectors, so every buffer needs `LANES` values of padding.
"""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from emacli.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from emacli.engine.kernel import SENTINEL, Stat

LANES = 16
I16, I32, I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
SCALARS = {FLOAT64: ir.DoubleType(), FLOAT32: ir.FloatType(), FLOAT16: ir.HalfType(), BFLOAT16: I16}

Value = Any  # llvmlite has no type annotations
_lock = threading.Lock()


@cache
def _host_features() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        return llvm.get_host_cpu_features()
    except RuntimeError:
        return llvm.FeatureMap()


def supported_dtypes() -> set[DType]:
    """x86 processors from before 2013 cannot convert float16."""
    with _lock:
        converts = _host_features().get("f16c", llvm.get_process_triple().startswith(("arm64", "aarch64")))
    return set(SCALARS) - (set() if converts else {FLOAT16})


class _Function:
    """A function of integer arguments (counts and addresses), with helpers for vectors in one precision."""

    def __init__(self, arguments: int, precision: DType) -> None:
        self.module = ir.Module()
        self.function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [I64] * arguments), "kernel")
        self.b = ir.IRBuilder(self.function.append_basic_block())
        self.precision, self.scalar = precision, SCALARS[precision]
        self.zero = self.constant(0.0)

    def compile(self) -> Callable[..., None]:
        self.b.ret_void()
        features = _host_features().flatten()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(llvm.get_host_cpu_name(), features, opt=1, jit=True)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(self.module)), machine)
        engine.finalize_object()
        call = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(self.function.args))(
            engine.get_function_address("kernel")
        )
        call.engine = engine  # type: ignore[attr-defined]  # it owns the machine code
        return call

    def loop(self, start: Value, stop: Value, step: int, body: Callable[..., Sequence[Value]], *carried: Value) -> Any:
        """`for i in range(start, stop, step): carried = body(i, *carried)`, and return the last `carried`."""
        b, before = self.b, self.b.block
        test, inside, after = (self.function.append_basic_block() for _ in range(3))
        b.branch(test)
        b.position_at_end(test)
        phis = [b.phi(value.type) for value in (start, *carried)]
        b.cbranch(b.icmp_signed("<", phis[0], stop), inside, after)
        b.position_at_end(inside)
        updated = body(*phis)
        for phi, first, later in zip(phis, (start, *carried), (b.add(phis[0], I64(step)), *updated), strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(later, b.block)
        b.branch(test)
        b.position_at_end(after)
        return phis[1:]

    def constant(self, value: float, scalar: Value = None) -> Value:
        return ir.Constant(ir.VectorType(scalar or self.scalar, LANES), [value] * LANES)

    def splat(self, value: Value) -> Value:
        empty = ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined)
        return self.b.shuffle_vector(self.b.insert_element(empty, value, I32(0)), empty, self.constant(0, I32))

    def at(self, base: Value, index: Value, size: Value | int) -> Value:
        return self.b.add(base, self.b.mul(index, I64(size) if isinstance(size, int) else size))

    def load(self, address: Value, kind: Value) -> Value:
        return self.b.load(self.b.inttoptr(address, kind.as_pointer()), align=1)

    def store(self, address: Value, value: Value) -> None:
        self.b.store(value, self.b.inttoptr(address, value.type.as_pointer()), align=1)

    def read(self, base: Value, index: Value, dtype: DType) -> Value:
        return self.widen(self.load(self.at(base, index, dtype.size), ir.VectorType(SCALARS[dtype], LANES)), dtype)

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
        rounded = b.select(b.fcmp_unordered("uno", value, value), self.constant(0x7FC00000, I32), b.add(bits, bias))
        return self.cast("trunc", b.lshr(rounded, shift), I16)

    def abs(self, value: Value) -> Value:
        integer = ir.IntType(8 * self.precision.size)
        bits = self.b.and_(self.cast("bitcast", value, integer), self.constant((1 << integer.width - 1) - 1, integer))
        return self.cast("bitcast", bits, self.scalar)

    def below(self, value: Value, limit: float) -> Value:
        return self.b.fcmp_ordered("<", self.abs(value), self.constant(limit))

    def inside(self, index: Value, stop: Value) -> Value:
        lanes = ir.Constant(ir.VectorType(I32, LANES), list(range(LANES)))
        return self.b.icmp_signed("<", lanes, self.splat(self.b.trunc(self.b.sub(stop, index), I32)))

    def square(self, value: Value, mask: Value) -> Value:
        return self.b.select(mask, self.b.fmul(value, value), self.zero)


def _compiled(build: Callable[..., _Function]) -> Callable[..., Callable[..., None]]:
    compile_once = cache(lambda *key: build(*key).compile())

    @wraps(build)
    def locked(*key: object) -> Callable[..., None]:
        with _lock:
            return compile_once(*key)

    return locked


@_compiled
def fold(dtype: DType, reference: DType, precision: DType, inputs: int, outputs: int) -> _Function:
    """Add a few inputs' weighted differences from the reference to each output's running sum."""
    f = _Function(9, precision)
    count, rows, row_stride, refs, weights, sums, sum_stride, distances, resume = f.function.args
    b, size = f.b, precision.size
    resuming = b.icmp_signed("!=", resume, I64(0))
    row_starts = [f.at(rows, I64(i), row_stride) for i in range(inputs)]
    sum_starts = [f.at(sums, I64(k), sum_stride) for k in range(outputs)]

    def vector(j: Value, *running: Value) -> Sequence[Value]:
        ref = f.read(refs, j, reference)
        counted = b.and_(f.inside(j, count), f.below(ref, SENTINEL))
        values = [f.read(start, j, dtype) for start in row_starts]
        differences = [b.select(b.fcmp_ordered("==", x, ref), f.zero, b.fsub(x, ref)) for x in values]
        for k, start in enumerate(sum_starts):
            total = b.select(resuming, f.read(start, j, precision), f.zero)
            for i, difference in enumerate(differences):
                weight = f.splat(f.load(f.at(weights, I64(i * outputs + k), size), f.scalar))
                total = b.fadd(total, b.fmul(weight, difference))
            f.store(f.at(start, j, size), total)
        return [b.fadd(so_far, f.square(d, counted)) for so_far, d in zip(running, differences, strict=True)]

    for i, lanes in enumerate(f.loop(I64(0), count, LANES, vector, *[f.zero] * inputs)):
        f.store(f.at(distances, I64(i), LANES * size), lanes)
    return f


@_compiled
def finish(reference: DType, dtype: DType, precision: DType) -> _Function:
    """Add the reference back to one output's sum, round it, and gather each tensor's statistics."""
    f = _Function(7, precision)
    refs, sums, total_at, out, bounds, tensors, stats = f.function.args
    b, infinity = f.b, float("inf")
    total = f.splat(f.load(total_at, f.scalar))

    def tensor(t: Value) -> Sequence[Value]:
        stop = f.load(f.at(bounds, b.add(t, I64(1)), 8), I64)

        def vector(j: Value, *running: Value) -> Sequence[Value]:
            ref, change = f.read(refs, j, reference), f.read(sums, j, precision)
            finite, moved = f.below(ref, infinity), b.fcmp_unordered("!=", change, f.zero)
            base = b.select(finite, b.fmul(total, ref), ref)
            exact = b.select(moved, b.fadd(base, change), base)  # adding 0 would turn -0 into +0
            rounded = f.narrow(exact, dtype)
            f.store(f.at(out, j, dtype.size), rounded)  # lanes past the tensor's end hold the next one's values
            result, inside = f.widen(rounded, dtype), f.inside(j, stop)
            counted = b.and_(inside, b.and_(f.below(ref, SENTINEL), f.below(result, SENTINEL)))
            unrounded = ref if dtype is reference else f.widen(f.narrow(ref, dtype), dtype)
            lost = b.not_(f.below(result, infinity))
            shared = b.and_(b.fcmp_ordered("==", f.abs(ref), f.constant(infinity)), b.not_(moved))
            squares = (ref, result, b.fsub(result, ref), b.fsub(exact, ref))
            flags = (
                moved,
                b.fcmp_unordered("!=", result, unrounded),
                b.not_(finite),
                b.and_(lost, b.not_(shared)),
                b.and_(lost, f.below(exact, infinity)),
            )
            terms = [f.square(value, counted) for value in squares]
            terms += [b.select(b.and_(inside, flag), f.constant(1.0), f.zero) for flag in flags]
            return list(map(b.fadd, running, terms))

        lanes = f.loop(f.load(f.at(bounds, t, 8), I64), stop, LANES, vector, *[f.zero] * len(Stat))
        for stat, values in zip(Stat, lanes, strict=True):
            f.store(f.at(f.at(stats, t, len(Stat) * LANES * precision.size), I64(stat), LANES * precision.size), values)
        return ()

    f.loop(I64(0), tensors, 1, tensor)
    return f
