"""Reads a pickle without importing or calling anything.

The standard unpickler cannot be used: even with every import refused, a few bytes make it
allocate gigabytes or overflow the C stack. torch's is several times slower than this one, has
no limits either, and cannot leave tensors in the file.
"""

import pickle
import struct
from collections import Counter, OrderedDict
from typing import Any, Protocol

from lowmem_ckpt.errors import CheckpointError, DamagedCheckpointError
from lowmem_ckpt.formats import limits
from lowmem_ckpt.formats.tree import Call, count_values


class Vocabulary(Protocol):
    """Gives meaning to the instructions that would run code."""

    def find(self, module: str, name: str) -> Any: ...
    def call(self, function: Any, args: tuple[Any, ...], is_new: bool) -> Any: ...
    def storage(self, persistent_id: Any) -> Any: ...
    def spend(self, value: Any) -> None: ...
    def finish(self) -> None: ...


class PickleEndsEarlyError(DamagedCheckpointError):
    pass


_uint32 = struct.Struct("<I").unpack_from
_CONSTANTS = {pickle.NONE[0]: None, pickle.NEWTRUE[0]: True, pickle.EMPTY_TUPLE[0]: ()}
_EMPTY = {pickle.EMPTY_DICT[0]: dict, pickle.EMPTY_LIST[0]: list, pickle.EMPTY_SET[0]: set}
_NUMBERS = {
    pickle.BININT[0]: struct.Struct("<i"),
    pickle.BININT2[0]: struct.Struct("<H"),
    pickle.BINFLOAT[0]: struct.Struct(">d"),
}
_SKIPPED = {pickle.PROTO[0]: 1, pickle.FRAME[0]: 8}


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


# The width of the length that comes first, and what the bytes after it become.
_SIZED: dict[int, tuple[int, Any]] = {
    pickle.SHORT_BINUNICODE[0]: (1, _text),
    pickle.SHORT_BINSTRING[0]: (1, _text),
    pickle.BINSTRING[0]: (4, _text),
    pickle.SHORT_BINBYTES[0]: (1, bytes),
    pickle.BINBYTES[0]: (4, bytes),
    pickle.BYTEARRAY8[0]: (8, bytearray),
    pickle.LONG1[0]: (1, lambda data: int.from_bytes(data, "little", signed=True)),
}


def parse(data: bytes, start: int, vocabulary: Vocabulary) -> tuple[Any, int]:
    """Return the index that the pickle at `start` describes, and the offset after it."""
    machine = _Machine(data, start, vocabulary)
    try:
        value = machine.run()
    except CheckpointError:
        raise
    except (ArithmeticError, LookupError, TypeError, ValueError, struct.error) as error:
        # No instruction is longer than this, its sized data apart.
        if machine.position + 8 > len(data):
            raise PickleEndsEarlyError("its index is cut short") from None
        raise DamagedCheckpointError(
            f"its index is not well formed at byte {machine.position} ({error})"
        ) from None
    vocabulary.finish()
    count_values(value)
    return value, machine.position


class _Machine:
    def __init__(self, data: bytes, position: int, vocabulary: Vocabulary) -> None:
        self.data = data
        self.position = position
        self.vocabulary = vocabulary
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def run(self) -> Any:
        # The instructions that every tensor needs, commonest first and as bare numbers: with
        # thousands of tensors, this loop is a large part of a load.
        data, position, stack, marks, memo = (
            self.data, self.position, self.stack, self.marks, self.memo
        )  # fmt: skip
        push, call, storage = stack.append, self.vocabulary.call, self.vocabulary.storage
        try:
            for _ in range(limits.MAX_VALUES):
                op = data[position]
                position += 1
                if op == 0x72:  # LONG_BINPUT
                    memo[_uint32(data, position)[0]] = stack[-1]
                    position += 4
                elif op == 0x68:  # BINGET
                    push(memo[data[position]])
                    position += 1
                elif op == 0x4B:  # BININT1
                    push(data[position])
                    position += 1
                elif op == 0x28:  # MARK
                    marks.append(len(stack))
                elif op == 0x74:  # TUPLE
                    mark = marks.pop()
                    stack[mark:] = (tuple(stack[mark:]),)
                elif op == 0x52:  # REDUCE
                    args = stack.pop()
                    stack[-1] = call(stack[-1], args, False)
                elif op == 0x58:  # BINUNICODE
                    first = position + 4
                    position = first + _uint32(data, position)[0]
                    push(data[first:position].decode("utf-8", "surrogatepass"))
                elif op == 0x29:  # EMPTY_TUPLE
                    push(())
                elif op == 0x51:  # BINPERSID
                    stack[-1] = storage(stack[-1])
                elif op == 0x89:  # NEWFALSE
                    push(False)
                elif op == 0x85:  # TUPLE1
                    stack[-1] = (stack[-1],)
                elif op == 0x86:  # TUPLE2
                    stack[-2:] = ((stack[-2], stack[-1]),)
                elif op == 0x71:  # BINPUT
                    memo[data[position]] = stack[-1]
                    position += 1
                elif number := _NUMBERS.get(op):
                    push(number.unpack_from(data, position)[0])
                    position += number.size
                elif op == 0x2E:  # STOP
                    return stack.pop()
                else:
                    self.position = position
                    try:
                        self._step(op)
                    finally:
                        position = self.position
        finally:
            self.position = position
        raise limits.beyond("values", limits.MAX_VALUES)

    def _step(self, op: int) -> None:
        stack, code = self.stack, bytes([op])
        if op in _EMPTY:
            stack.append(_EMPTY[op]())
        elif code == pickle.SETITEMS:
            self._assign(self._since_mark())
        elif code == pickle.SETITEM:
            self._assign([stack.pop(-2), stack.pop()])
        elif op in _CONSTANTS:
            stack.append(_CONSTANTS[op])
        elif code == pickle.LONG_BINGET:
            stack.append(self.memo[self._integer(4)])
        elif code == pickle.MEMOIZE:
            self.memo[len(self.memo)] = stack[-1]
        elif code == pickle.TUPLE3:
            stack[-3:] = [(stack[-3], stack[-2], stack[-1])]
        elif code == pickle.APPENDS:
            self._append(self._since_mark())
        elif code == pickle.APPEND:
            self._append([stack.pop()])
        elif op in _SIZED:
            width, convert = _SIZED[op]
            stack.append(convert(self._take(self._integer(width))))
        elif code == pickle.GLOBAL:
            stack.append(self.vocabulary.find(self._line(), self._line()))
        elif code == pickle.STACK_GLOBAL:
            module, name = stack.pop(-2), stack.pop()
            stack.append(self.vocabulary.find(expect(module, str), expect(name, str)))
        elif code == pickle.NEWOBJ:
            args = stack.pop()
            stack[-1] = self.vocabulary.call(stack[-1], args, True)
        elif code == pickle.BUILD:
            self._build(stack.pop())
        elif code == pickle.ADDITEMS:
            items = self._hashable(self._since_mark())
            expect(stack[-1], set).update(items)
        elif code == pickle.FROZENSET:
            stack.append(frozenset(self._hashable(self._since_mark())))
        elif op in _SKIPPED:
            self._take(_SKIPPED[op])
        else:
            raise DamagedCheckpointError(
                f"its index has the unknown pickle instruction {code!r} at byte {self.position}"
            )

    def _take(self, size: int) -> bytes:
        self.position += size
        if self.position > len(self.data):
            raise IndexError
        return self.data[self.position - size : self.position]

    def _integer(self, width: int) -> int:
        return int.from_bytes(self._take(width), "little")

    def _line(self) -> str:
        end = self.data.find(b"\n", self.position)
        return _text(self._take((len(self.data) if end < 0 else end) + 1 - self.position)[:-1])

    def _since_mark(self) -> list[Any]:
        mark = self.marks.pop()
        items = self.stack[mark:]
        del self.stack[mark:]
        return items

    def _hashable(self, keys: list[Any]) -> list[Any]:
        # Hashing a tuple recurses in C, without any limit.
        self.vocabulary.spend([key for key in keys if type(key) is not str])
        return keys

    def _assign(self, items: list[Any]) -> None:
        target = expect(self.stack[-1], dict, OrderedDict, Counter, Call)
        pairs = list(zip(self._hashable(items[::2]), items[1::2], strict=True))
        if type(target) is Call:
            target.assigned += items
        else:
            for key, value in pairs:
                target[key] = value

    def _append(self, items: list[Any]) -> None:
        target = expect(self.stack[-1], list, Call)
        (target.appended if type(target) is Call else target).extend(items)

    def _build(self, state: Any) -> None:
        target = expect(self.stack[-1], OrderedDict, Call)
        if type(target) is Call:
            target.state = state
            return
        self.vocabulary.spend(list(expect(state, dict)))
        if any(hasattr(OrderedDict, name) for name in state):
            raise ValueError("an attribute would hide a method")
        vars(target).update(state)


def expect(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise TypeError(f"expected {kinds[0].__name__}, found {type(value).__name__}")
    return value
