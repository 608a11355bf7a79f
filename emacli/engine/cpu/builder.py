"""Writes functions in LLVM's language, and compiles them with llvmlite.

llvmlite is the compiler under Numba. Used alone it starts in a tenth of the time, which decides small jobs, and needs
no cache on disk.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from emacli.base.threads import process_lock

I64 = ir.IntType(64)
WORD = 8

Value = Any  # llvmlite has no type annotations
_lock = process_lock()


class Compiled(NamedTuple):
    address: int
    call: Callable[..., int]  # releases the GIL
    engine: object  # owns the machine code


@cache
def _host_features() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        return llvm.get_host_cpu_features()
    except RuntimeError:
        return llvm.FeatureMap()


def converts_float16() -> bool:
    """x86 processors from before 2013 do not."""
    with _lock:
        return _host_features().get("f16c", llvm.get_process_triple().startswith(("arm64", "aarch64")))


def compiled(build: Callable[..., "Function"]) -> Callable[..., Compiled]:
    """Compile what `build` returns, once for each set of arguments."""
    compile_once = cache(lambda *key: build(*key).compile())

    @wraps(build)
    def locked(*key: object) -> Compiled:
        with _lock:
            return compile_once(*key)

    return locked


class Int:
    """A count or address in generated code. Its operators write the instructions."""

    def __init__(self, builder: Any, value: Value) -> None:
        self._b, self.ir = builder, value

    def __add__(self, other: "Int | int") -> "Int":
        return Int(self._b, self._b.add(self.ir, lowered(other)))

    def __sub__(self, other: "Int | int") -> "Int":
        return Int(self._b, self._b.sub(self.ir, lowered(other)))

    def __mul__(self, other: "Int | int") -> "Int":
        return Int(self._b, self._b.mul(self.ir, lowered(other)))

    def __lt__(self, other: "Int | int") -> Value:
        return self._b.icmp_signed("<", self.ir, lowered(other))

    def __le__(self, other: "Int | int") -> Value:
        return self._b.icmp_signed("<=", self.ir, lowered(other))

    def equals(self, other: "Int | int") -> Value:
        return self._b.icmp_signed("==", self.ir, lowered(other))

    def differs(self, other: "Int | int") -> Value:
        return self._b.icmp_signed("!=", self.ir, lowered(other))

    def at_most(self, other: "Int") -> "Int":
        return Int(self._b, self._b.select(self < other, self.ir, other.ir))


def lowered(value: Any) -> Value:
    return I64(value) if isinstance(value, int) else value.ir if isinstance(value, Int) else value


class Record:
    """One element of a NumPy array of 64-bit fields, whose attributes load and store them."""

    def __init__(self, function: "Function", fields: np.dtype[np.void], address: Int) -> None:
        vars(self).update(_function=function, _names=fields.names, _address=address)

    def address_of(self, name: str) -> Int:
        return self._address + WORD * self._names.index(name)

    def __getattr__(self, name: str) -> Any:
        return self._function.word(self.address_of(name))

    def __setattr__(self, name: str, value: Int | int) -> None:
        self._function.store(self.address_of(name), value)


class Function:
    """A function of 64-bit integers that returns one."""

    def __init__(self, arguments: int, optimised: bool = True) -> None:
        self._module, self._optimised = ir.Module(), optimised
        self._function = ir.Function(self._module, ir.FunctionType(I64, [I64] * arguments), "generated")
        self._entry = ir.IRBuilder(self._function.append_basic_block())
        self.b = ir.IRBuilder(self._function.append_basic_block())
        self.arguments = [Int(self.b, argument) for argument in self._function.args]

    def compile(self) -> Compiled:
        self._entry.branch(self._function.blocks[1])
        self.b.ret(I64(0))
        features = _host_features().flatten()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(llvm.get_host_cpu_name(), features, opt=int(self._optimised), jit=True)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(self._module)), machine)
        engine.finalize_object()
        address = engine.get_function_address("generated")
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(self.arguments))
        return Compiled(address, signature(address), engine)

    def pointer(self, address: Int, kind: Value) -> Value:
        return self.b.inttoptr(address.ir, kind.as_pointer())

    def load(self, address: Int, kind: Value) -> Value:
        return self.b.load(self.pointer(address, kind), align=1)

    def word(self, address: Int) -> Int:
        return Int(self.b, self.load(address, I64))

    def store(self, address: Int, value: Any) -> None:
        value = lowered(value)
        self.b.store(value, self.pointer(address, value.type), align=1)

    def variables(self, **initial: Int | int) -> Record:
        memory = self._entry.ptrtoint(self._entry.alloca(I64, len(initial)), I64)
        record = Record(self, fields(*initial), Int(self.b, memory))
        for name, value in initial.items():
            setattr(record, name, value)
        return record

    def call(self, address: Int, *arguments: Int | int) -> Int:
        signature = ir.FunctionType(I64, [I64] * len(arguments))
        return Int(self.b, self.b.call(self.pointer(address, signature), list(map(lowered, arguments))))

    def intrinsic(self, name: str, result: Value, *arguments: Value, flags: tuple[str, ...] = ()) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        declared = self._module.globals.get(name) or ir.Function(self._module, signature, name)
        return self.b.call(declared, arguments, fastmath=flags)

    def return_if(self, condition: Value, result: Int | int) -> None:
        with self.b.if_then(condition):
            self.b.ret(lowered(result))

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, inside, after = (self._function.append_basic_block() for _ in range(3))
        self.b.branch(test)
        self.b.position_at_end(test)
        self.b.cbranch(condition(), inside, after)
        self.b.position_at_end(inside)
        yield
        self.b.branch(test)
        self.b.position_at_end(after)

    @contextmanager
    def loop(
        self, start: Int | int, stop: Int | int, step: Int | int, sums: list[Value] | None = None
    ) -> Iterator[Int]:
        """`for index in range(start, stop, step)`. The body may replace items of `sums`, which stay in registers."""
        b, before, carried = self.b, self.b.block, sums or []
        test, inside, after = (self._function.append_basic_block() for _ in range(3))
        initial = [lowered(start), *carried]
        b.branch(test)
        b.position_at_end(test)
        phis = [b.phi(value.type) for value in initial]
        index = Int(b, phis[0])
        b.cbranch(index < stop, inside, after)
        b.position_at_end(inside)
        carried[:] = phis[1:]
        yield index
        for phi, first, later in zip(phis, initial, [(index + step).ir, *carried], strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(later, b.block)
        b.branch(test)
        b.position_at_end(after)
        carried[:] = phis[1:]


def fields(*names: str) -> np.dtype[np.void]:
    return np.dtype([(name, np.int64) for name in names])
