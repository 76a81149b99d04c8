"""Pickles containers, numbers, text and ordinary tensors, which is all that most states hold.

The bytes are those that the standard pickler makes of the `canonical` state. That one calls back
into Python for each part of each tensor, and keeps all those parts until it is done.
"""

import functools
import itertools
import pickle
import struct
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch

from lowmem_ckpt import torch_private

# The only one that `torch.load(weights_only=True)` reads.
PROTOCOL = 2
_BATCH = 1000
_SCALARS = frozenset([int, float, bool, type(None)])
_SHORT_PUTS = [pickle.BINPUT + bytes([number]) for number in range(256)]
_SHORT_TUPLES = {1: pickle.TUPLE1, 2: pickle.TUPLE2, 3: pickle.TUPLE3}
_with_number = struct.Struct("<cI").pack


class NotPlainError(Exception):
    pass


def is_ordinary(tensor: torch.Tensor) -> bool:
    return (
        (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and not tensor.__dict__
    )


def dump(state: Any) -> tuple[bytes, list[torch.UntypedStorage]]:
    """Return the pickle, and the storages in the order of their keys."""
    pickler = _Pickler()
    pickler.add(state)
    pickler.out += pickle.STOP
    return bytes(pickler.out), pickler.storages


class _Pickler:
    def __init__(self) -> None:
        self.out = bytearray(pickle.PROTO + bytes([PROTOCOL]))
        self.storages: list[torch.UntypedStorage] = []
        long_puts = map(_with_number, itertools.repeat(pickle.LONG_BINPUT), itertools.count(256))
        # Returns the instruction that puts an object in the next place of the memo.
        self._put = itertools.chain(_SHORT_PUTS, long_puts).__next__
        # That instruction for each text, class and function, and by id for the other objects.
        self._puts: dict[Any, bytes] = {}
        self._kinds = torch_private.storage_classes()
        # And for the key of each storage. The format gives a record one dtype.
        self._keys: dict[torch.dtype, dict[torch.UntypedStorage, bytes]] = {}
        self._rebuild = torch_private.default_safe_globals()["torch._utils._rebuild_tensor_v2"]
        # The instructions up to a tensor's key and those for its hooks, once they only fetch.
        self._fetches: dict[torch.dtype, tuple[bytes, bytes]] = {}

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind is str:
            self.out += self._text(value)
        elif kind in _SCALARS:
            self.out += _integer(value) if kind is int else _scalar(value)
        elif kind is tuple:
            self.out += pickle.MARK if len(value) > len(_SHORT_TUPLES) else b""
            for item in value:
                self.add(item)
            self.out += _SHORT_TUPLES.get(len(value), b"t") + self._put() if value else b")"
        elif put := self._puts.get(id(value)):
            self.out += _get(put)
        elif kind is torch.Tensor:
            self._puts[id(value)] = self._add_tensor(value)
        else:
            # Only now is it known, so that a container inside itself recurses without end.
            self._puts[id(value)] = self._add_container(value)

    def _add_container(self, value: Any) -> bytes:
        kind = type(value)
        if kind is OrderedDict:
            self.out += self._global(kind) + b")R"
        elif kind is dict or kind is list:
            self.out += pickle.EMPTY_DICT if kind is dict else pickle.EMPTY_LIST
        else:
            raise NotPlainError
        put = self._put()
        self.out += put
        count = len(value)
        if kind is list:
            values, width, one, many = iter(value), 1, pickle.APPEND, pickle.APPENDS
        else:
            values = itertools.chain.from_iterable(value.items())
            width, one, many = 2, pickle.SETITEM, pickle.SETITEMS
        # The standard pickler ends each kind's batches in a slightly different way.
        for start in range(0, count + (kind is dict and count > 0), _BATCH):
            is_single = count == 1 or (kind is OrderedDict and count - start == 1)
            self.out += b"" if is_single else pickle.MARK
            for item in itertools.islice(values, width * _BATCH):
                self.add(item)
            self.out += one if is_single else many
        if kind is OrderedDict and vars(value):
            self._add_container(vars(value))
            self.out += pickle.BUILD
        return put

    def _add_tensor(self, tensor: torch.Tensor) -> bytes:
        dtype, put = tensor.dtype, self._put
        if dtype not in self._kinds or not is_ordinary(tensor):
            raise NotPlainError
        start, hooks = self._fetches.get(dtype) or (self._start(dtype), None)
        storage, keys = tensor.untyped_storage(), self._keys.setdefault(dtype, {})
        if storage in keys:
            key = _get(keys[storage])
        else:
            keys[storage] = put()
            key = _unicode(str(len(self.storages))) + keys[storage]
            self.storages.append(storage)
        is_scalar = not (shape := tensor.shape)
        # fmt: off
        self.out += b"".join([
            start, key,
            # The name of a GPU is a new string each time.
            self._text("cpu") if tensor.is_cpu else _unicode(str(tensor.device)) + put(),
            _integer(storage.nbytes() // dtype.itemsize), b"t", put(), pickle.BINPERSID,
            _integer(tensor.storage_offset()),
            b"))" if is_scalar else _sizes(shape) + put() + _sizes(tensor.stride()) + put(),
            pickle.NEWTRUE if tensor.requires_grad else pickle.NEWFALSE,
            hooks or self._global(OrderedDict), b")R", put(),
            b"t", put(), pickle.REDUCE, whole := put(),
        ])
        # fmt: on
        if not hooks:
            self._fetches[dtype] = self._start(dtype), self._global(OrderedDict)
        return whole

    def _start(self, dtype: torch.dtype) -> bytes:
        function = self._global(self._rebuild)
        return function + b"((" + self._text("storage") + self._global(self._kinds[dtype])

    def _text(self, text: str) -> bytes:
        if put := self._puts.get(text):
            return _get(put)
        put = self._puts[text] = self._put()
        return _unicode(text) + put

    def _global(self, named: Any) -> bytes:
        if put := self._puts.get(named):
            return _get(put)
        put = self._puts[named] = self._put()
        return f"c{named.__module__}\n{named.__qualname__}\n".encode() + put


def _get(put: bytes) -> bytes:
    return (pickle.BINGET if len(put) == 2 else pickle.LONG_BINGET) + put[1:]


def _unicode(text: str) -> bytes:
    data = text.encode("utf-8", "surrogatepass")
    return _with_number(pickle.BINUNICODE, len(data)) + data


def _scalar(value: object) -> bytes:
    return pickle.dumps(value, PROTOCOL)[2:-1]


_integer = functools.lru_cache(maxsize=256)(_scalar)


@functools.lru_cache(maxsize=256)
def _sizes(sizes: Iterable[int]) -> bytes:
    listed = list(map(_scalar, sizes))
    if end := _SHORT_TUPLES.get(len(listed)):
        return b"".join(listed) + end
    return pickle.MARK + b"".join(listed) + pickle.TUPLE
