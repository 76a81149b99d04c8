"""Reads a pickle without importing or calling anything.

The standard unpickler cannot be used: even with every import refused, a few bytes make it
allocate gigabytes or overflow the C stack. torch's is several times slower than this one, has
no limits either, and cannot leave tensors in the file.
"""

import pickle
import re
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable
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


# Makes a tensor like an earlier one, in the storage that has this key.
Repeat = Callable[[str], Any]
# Takes what the instructions of a tensor have made, and tells how to repeat it, if it can be.
Learn = Callable[[Any], Repeat | None]


class PickleEndsEarlyError(DamagedCheckpointError):
    pass


_uint32 = struct.Struct("<I").unpack_from
_CONSTANTS = {pickle.NONE[0]: None, pickle.NEWTRUE[0]: True, pickle.EMPTY_TUPLE[0]: ()}
_EMPTY = {pickle.EMPTY_LIST[0]: list, pickle.EMPTY_SET[0]: set}
_NUMBERS = {
    pickle.BININT[0]: struct.Struct("<i"),
    pickle.BINFLOAT[0]: struct.Struct(">d"),
}
_DICTS = (dict, OrderedDict, Counter)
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


# A place in the memo is kept as the four bytes that name it. These are the first 256.
_SHORT_PLACES = [number.to_bytes(4, "little") for number in range(256)]
# Whatever may be a LONG_BINGET. The limit on values keeps the last byte of its place at 0.
_FETCH = re.compile(rb"j(?=(...\0))", re.DOTALL)
_ANY_FETCH = re.compile(rb"j(?=(....))", re.DOTALL)


def _tensor_pattern() -> re.Pattern[bytes]:
    """The instructions for a plain tensor that follow its function and the first MARK."""
    get, put, number = rb"(?:h.|j....)", rb"r(....)", rb"(?:K.|M..|J....)"
    text = b"X(?:%s)" % b"|".join(rb"\x%02x\0\0\0[ -~]{%d}" % (n, n) for n in range(1, 9))
    sizes = rb"(?:\)|(%s\x85|%s%s\x86|%s{3}\x87|\(%s*t)%s)" % (*[number] * 5, put)
    # fmt: off
    return re.compile(b"".join([
        rb"\((%s%s)" % (get, get),  # "storage" and its class
        rb"(%s)%s" % (text, put),  # its key
        rb"(?:(%s)|(%s)%s)" % (get, text, put),  # its device
        rb"(%s)t%sQ" % (number, put),  # its size
        rb"(%s)%s%s" % (number, sizes, sizes),  # offset, shape and strides
        rb"\x89(%s)\)R%s" % (get, put),  # no gradient and no hooks
        rb"t%sR%s" % (put, put),
    ]), re.DOTALL)
    # fmt: on


_TENSOR = _tensor_pattern()
# Its groups: the key, the places in the memo that it fills, and all the rest.
_KEY = 2
_PLACES = (3, 6, 8, 11, 13, 15, 16, 17)
_FORM = (1, 4, 5, 7, 9, 10, 12, 14)
# An instruction with four bytes after it.
_LONG_OP = 5
_MAX_FORMS = 1024


def parse(
    data: bytes, start: int, vocabulary: Vocabulary, learn: Learn | None = None
) -> tuple[Any, int]:
    """Return the index that the pickle at `start` describes, and the offset after it.

    With `learn`, the instructions of a tensor are skipped if they are those of an earlier one but
    for the key. They would be most of the time that a load of small tensors takes.
    """
    machine = _Machine(data, start, vocabulary, learn)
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
    def __init__(
        self, data: bytes, position: int, vocabulary: Vocabulary, learn: Learn | None
    ) -> None:
        self.data = data
        self.position = position
        self.vocabulary = vocabulary
        self.learn = learn
        self.stack: list[Any] = []
        self.marks: list[int] = []
        # A pickle puts every object in the memo. Only those that it may ask for again are kept.
        fetch = _FETCH if len(data) <= limits.MAX_INDEX_BYTES else _ANY_FETCH
        self.wanted = {*_SHORT_PLACES, *(found[1] for found in fetch.finditer(data, position))}
        self.memo: dict[bytes, Any] = {}
        self.memoized = 0
        # By a tensor's function and the groups of `_FORM`.
        self.repeats: dict[object, Repeat | None] = {}

    def run(self) -> Any:
        # The common instructions, commonest first and as bare numbers: with thousands of tensors,
        # this loop is a large part of a load.
        data, position, stack, marks, memo, wanted, repeats = (
            self.data, self.position, self.stack, self.marks, self.memo, self.wanted, self.repeats
        )  # fmt: skip
        push, call, storage = stack.append, self.vocabulary.call, self.vocabulary.storage
        learn, match_tensor = self.learn, _TENSOR.match
        # The tensor that is being learnt, and where its last call ends.
        form: object = None
        form_end = 0
        try:
            for _ in range(len(data) + 1 if limits.are_lifted() else limits.MAX_VALUES):
                op = data[position]
                position += 1
                if op == 0x68:  # BINGET
                    push(memo[_SHORT_PLACES[data[position]]])
                    position += 1
                elif op == 0x72:  # LONG_BINPUT
                    if (place := data[position : position + 4]) in wanted:
                        self._remember(place)
                    position += 4
                elif op == 0x28:  # MARK
                    found = match_tensor(data, position) if data[position] == 0x28 else None
                    if found and learn and wanted.isdisjoint(found.group(*_PLACES)):
                        form = id(stack[-1]), found.group(*_FORM)
                        if repeat := repeats.get(form):
                            stack[-1] = repeat(found[_KEY][_LONG_OP:].decode())
                            position = found.end()
                            continue
                        form_end = found.end() - _LONG_OP
                    marks.append(len(stack))
                elif op == 0x58:  # BINUNICODE
                    first = position + 4
                    position = first + _uint32(data, position)[0]
                    push(data[first:position].decode("utf-8", "surrogatepass"))
                elif op == 0x4B:  # BININT1
                    push(data[position])
                    position += 1
                elif op == 0x4D:  # BININT2
                    push(data[position] | data[position + 1] << 8)
                    position += 2
                elif op == 0x7D:  # EMPTY_DICT
                    push({})
                elif op == 0x75:  # SETITEMS
                    self._assign(marks.pop())
                elif op == 0x73:  # SETITEM
                    self._assign(len(stack) - 2)
                elif op == 0x6A:  # LONG_BINGET
                    push(memo[data[position : position + 4]])
                    position += 4
                elif op == 0x71:  # BINPUT
                    self._remember(_SHORT_PLACES[data[position]])
                    position += 1
                elif op == 0x74:  # TUPLE
                    mark = marks.pop()
                    stack[mark:] = (tuple(stack[mark:]),)
                elif op == 0x52:  # REDUCE
                    args = stack.pop()
                    stack[-1] = call(stack[-1], args, False)
                    if position == form_end and learn and len(repeats) < _MAX_FORMS:
                        repeats[form] = learn(stack[-1])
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

    def _remember(self, place: bytes) -> None:
        if place in self.memo:  # The same instructions now mean something else.
            self.repeats.clear()
        self.memo[place] = self.stack[-1]

    def _step(self, op: int) -> None:
        stack, code = self.stack, bytes([op])
        if code == pickle.MEMOIZE:
            # A pickle that has this instruction fills the memo with no other.
            if (place := self.memoized.to_bytes(4, "little")) in self.wanted:
                self._remember(place)
            self.memoized += 1
        elif op in _EMPTY:
            stack.append(_EMPTY[op]())
        elif op in _CONSTANTS:
            stack.append(_CONSTANTS[op])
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

    def _assign(self, start: int) -> None:
        """Move the keys and values from `start` on into what lies below them."""
        stack = self.stack
        if not 0 < start <= len(stack) or (len(stack) - start) % 2:
            raise ValueError("keys and values do not pair up")
        target = stack[start - 1]
        if type(target) in _DICTS:
            for at in range(start, len(stack), 2):
                if type(key := stack[at]) is not str:
                    self.vocabulary.spend(key)
                target[key] = stack[at + 1]
        else:
            expect(target, dict, Call).assigned += stack[start:]
            self._hashable(stack[start::2])
        del stack[start:]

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
