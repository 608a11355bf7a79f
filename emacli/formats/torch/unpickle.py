"""A pickle interpreter that can only build data.

It has no import and no call: a global becomes a `Symbol`, and applying one runs a function from the caller's table
or makes an `Inert`. The standard unpickler cannot be bounded in memory or depth, and it loads every byte string,
which in a plain pickle means every tensor.
"""

import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from emacli.base import limits
from emacli.base.errors import DamagedError, EmacliError
from emacli.storage.sources import Source
from emacli.tensors.records import Inert, Mapping, Storage

WINDOW = 1 << 16
TORCH_STREAM = b"\x80\x02\x8a\x0a\x6c\xfc"  # begins a pickled storage, which stays in the file however short
LOOKAHEAD = 600  # any opcode with a fixed-size or short argument fits in this

_u4 = struct.Struct("<I").unpack_from
_i4 = struct.Struct("<i").unpack_from
_u8 = struct.Struct("<Q").unpack_from
_f8 = struct.Struct(">d").unpack_from
_PLAIN_KEYS = frozenset({str, int, float, bool, bytes, type(None), Inert})


@dataclass(frozen=True, slots=True)
class Symbol:
    name: str


class Memo(dict[int, Any]):
    """A pickle's memo. A subclass may take over some of the opcodes, and answer for their slots."""

    skipped = 0  # slots that those opcodes would have filled

    def after_build(self, stack: list[Any], data: bytes, at: int) -> int:
        """Return where in `data` the interpreter goes on."""
        return at

    def before_batch(self, target: dict[Any, Any], start: int) -> int:
        """A batch of items may begin at this position of the source. Return how many bytes that takes over."""
        return 0

    def after_batch(self, target: object, keys: list[Any], values: list[Any], end: int) -> None:
        """Learn what the interpreter made of a batch."""


def _no_storage(_: Any) -> None:
    raise ValueError("a tensor where none belongs")


class Unpickler:
    """Reads consecutive pickles from a byte range. Long byte strings become `Storage` records."""

    def __init__(
        self,
        data: Storage,
        builders: dict[str, Callable[..., Any]],
        persistent: Callable[[Any], Any] = _no_storage,
        inert: set[str] | None = None,
    ) -> None:
        self._source: Source = data.source
        self._end = data.start + data.size
        self._builders, self._persistent, self._inert = builders, persistent, set() if inert is None else inert
        self._budget = limits.PICKLE_BYTES
        self._listed = 0
        self.position = data.start

    def load(self, memo: Memo | None = None) -> Any:
        try:
            return self._run(memo)
        except (IndexError, KeyError, TypeError, ValueError, AttributeError, OverflowError, struct.error) as error:
            raise DamagedError(f"{self._source.name}: its pickle is damaged or cut short ({error})") from None

    def _read(self, start: int, size: int) -> bytes:
        self._budget -= size
        if self._budget < 0:
            raise EmacliError(f"{self._source.name}: its pickle is over the limit of {limits.PICKLE_BYTES:,} bytes")
        if start + size > self._end:
            raise ValueError("it ends early")
        return self._source.read(start, size)

    def _run(self, own: Memo | None) -> Any:
        stack: list[Any] = []
        marks: list[int] = []
        memo, skipped = ({}, 0) if own is None else (own, own.skipped)
        push, pop, persistent, apply = stack.append, stack.pop, self._persistent, self._apply
        data, base, at, safe, allocated = b"", self.position, 0, -1, 0
        # Opcodes are tested in order of frequency in torch files. This loop is most of the cost of describing one.
        while True:
            if at > safe:
                if data:  # the allocator's own count costs this loop nothing per object
                    allocated = allocated or sys.getallocatedblocks()
                    if (
                        sys.getallocatedblocks() - allocated + len(stack) + len(marks) + self._listed
                        > limits.PICKLE_OBJECTS
                    ):
                        raise EmacliError(f"{self._source.name}: over the limit of {limits.PICKLE_OBJECTS:,} objects")
                base, at = base + at, 0
                data = self._read(base, max(1, min(WINDOW, self._end - base)))
                safe = len(data) - (LOOKAHEAD if base + len(data) < self._end else 1)
            op = data[at]
            at += 1
            if op == 0x72:  # LONG_BINPUT
                memo[_u4(data, at)[0]] = stack[-1]
                at += 4
            elif op == 0x68:  # BINGET
                push(memo[data[at]])
                at += 1
            elif op == 0x4B:  # BININT1
                push(data[at])
                at += 1
            elif op == 0x94:  # MEMOIZE
                memo[len(memo) + skipped] = stack[-1]
            elif op == 0x28:  # MARK
                follows_dict = stack and isinstance(stack[-1], dict)
                if follows_dict and own is not None and (taken := own.before_batch(stack[-1], base + at)):
                    at += taken
                else:
                    marks.append(len(stack))
            elif op == 0x74:  # TUPLE
                mark = marks.pop()
                stack[mark:] = (tuple(stack[mark:]),)
            elif op == 0x52 or op == 0x81:  # REDUCE, NEWOBJ
                args = pop()
                stack[-1] = apply(stack[-1], args)
            elif op == 0x58:  # BINUNICODE
                size = _u4(data, at)[0]
                at += 4 + size
                text = data[at - size : at] if at <= len(data) else self._read(base + at - size, size)
                push(text.decode("utf-8", "surrogatepass"))
            elif op == 0x4D:  # BININT2
                push(data[at] | data[at + 1] << 8)
                at += 2
            elif op == 0x86:  # TUPLE2
                last = pop()
                stack[-1] = (stack[-1], last)
            elif op == 0x85:  # TUPLE1
                stack[-1] = (stack[-1],)
            elif op == 0x29:  # EMPTY_TUPLE
                push(())
            elif op == 0x51:  # BINPERSID
                stack[-1] = persistent(stack[-1])
            elif op == 0x89:  # NEWFALSE
                push(False)
            elif op == 0x71:  # BINPUT
                memo[data[at]] = stack[-1]
                at += 1
            elif op == 0x6A:  # LONG_BINGET
                push(memo[_u4(data, at)[0]])
                at += 4
            elif op == 0x4A:  # BININT
                push(_i4(data, at)[0])
                at += 4
            elif op == 0x7D:  # EMPTY_DICT
                push({})
            elif op == 0x75 or op == 0x73:  # SETITEMS, SETITEM
                mark = marks.pop() if op == 0x75 else len(stack) - 2
                target, keys, values = stack[mark - 1], stack[mark::2], stack[mark + 1 :: 2]
                _set_items(target, keys, values)
                if op == 0x75 and own is not None:
                    own.after_batch(target, keys, values, base + at)
                del stack[mark:]
            elif op == 0x62:  # BUILD
                state = pop()
                if isinstance(stack[-1], Inert | Mapping):
                    stack[-1].state = state
                if own is not None:
                    end = own.after_build(stack, data, at)
                    self._budget += end - at  # what it takes over, it also bounds
                    at, skipped = end, own.skipped
            elif op == 0x8C or op == 0x55:  # SHORT_BINUNICODE, SHORT_BINSTRING
                size = data[at]
                at += 1 + size
                push(data[at - size : at].decode(*(("utf-8", "surrogatepass") if op == 0x8C else ("latin-1",))))
            elif op == 0x47:  # BINFLOAT
                push(_f8(data, at)[0])
                at += 8
            elif op == 0x2E:  # STOP
                self.position = base + at
                return pop()
            elif op in _STRINGS:
                width, convert = _STRINGS[op]
                size = int.from_bytes(data[at : at + width], "little")
                at += width + size
                if base + at > self._end:
                    raise ValueError("it ends early")
                if convert is None or (convert is bytes and data.startswith(TORCH_STREAM, at - size)):
                    push(Storage(self._source, base + at - size, size))
                else:
                    push(convert(data[at - size : at] if at <= len(data) else self._read(base + at - size, size)))
            elif op == 0x63:  # GLOBAL
                module, name, _ = data[at : at + LOOKAHEAD].split(b"\n", 2)
                at += len(module) + len(name) + 2
                push(Symbol(f"{module.decode()}.{name.decode()}"))
            elif op == 0x80 or op == 0x95:  # PROTO, FRAME
                at += 1 if op == 0x80 else 8
            else:
                self._rearrange(op, stack, marks)

    def _rearrange(self, op: int, stack: list[Any], marks: list[int]) -> None:
        """The rarer opcodes that take no argument from the stream."""
        if op in (0x4E, 0x88):  # NONE, NEWTRUE
            stack.append(None if op == 0x4E else True)
        elif op in (0x5D, 0x8F):  # EMPTY_LIST, EMPTY_SET; a set is kept as a list, so nothing is hashed
            stack.append([])
        elif op in (0x65, 0x90, 0x61):  # APPENDS, ADDITEMS, APPEND
            mark = len(stack) - 1 if op == 0x61 else marks.pop()
            target = stack[mark - 1]
            self._listed += len(stack) - mark
            (target.elements if isinstance(target, Inert) else target).extend(stack[mark:])
            del stack[mark:]
        elif op == 0x87:  # TUPLE3
            stack[-3:] = [(stack[-3], stack[-2], stack[-1])]
        elif op == 0x91:  # FROZENSET
            mark = marks.pop()
            stack[mark:] = [stack[mark:]]
        elif op == 0x93:  # STACK_GLOBAL
            stack[-2:] = [Symbol(".".join(stack[-2:]))]
        elif op == 0x92:  # NEWOBJ_EX
            stack[-3:] = [self._apply(stack[-3], stack[-2])]
        elif op in (0x30, 0x31):  # POP, POP_MARK
            del stack[marks.pop() if op == 0x31 else -1 :]
        elif op == 0x32:  # DUP
            stack.append(stack[-1])
        elif op != 0x98:  # READONLY_BUFFER changes nothing here
            raise ValueError(f"opcode {op:#04x} is not one that pickle protocols 2 to 5 write")

    def _apply(self, callee: Any, args: Any) -> Any:
        name = callee.name
        builder = self._builders.get(name)
        if builder is not None:
            return builder(*args)
        self._inert.add(name)
        return Inert(name, args)


def _integer(data: bytes) -> int:
    if len(data) > 1024:
        raise ValueError("an integer of over 1,024 bytes")
    return int.from_bytes(data, "little", signed=True)


# Opcodes with a counted argument: the width of the count, and what the bytes become (None: left in the file).
_STRINGS: dict[int, tuple[int, Callable[[bytes], Any] | None]] = {
    0x43: (1, bytes),
    0x42: (4, None),
    0x8E: (8, None),
    0x96: (8, None),
    0x8A: (1, _integer),
    0x8B: (4, _integer),
    0x54: (4, lambda data: data.decode("latin-1")),
    0x8D: (8, lambda data: data.decode("utf-8", "surrogatepass")),
}


def _set_items(target: Any, keys: list[Any], values: list[Any]) -> None:
    if not _PLAIN_KEYS.issuperset(map(type, keys)):
        keys = [key if _is_shallow(key) else Inert("key", (key,)) for key in keys]
    (target.items if isinstance(target, Inert) else target).update(zip(keys, values, strict=True))


def _is_shallow(key: Any) -> bool:
    """Hashing a tuple recurses without a check, so only flat ones may be keys."""
    return type(key) in _PLAIN_KEYS or (type(key) is tuple and len(key) < 64 and set(map(type, key)) <= _PLAIN_KEYS)
