"""Tensors that are still in the file, so that an object's own `load_state_dict` can stream.

Inside a `Loading`, `target.copy_(handle)` is only noted, and the noted copies run together, on
threads, as soon as anything else touches a tensor. Any other use of a handle reads that one
tensor. A handle that the object keeps becomes a real tensor when the loading ends.
"""

import contextlib
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from zlib_ng import zlib_ng

from lowmem_ckpt import torch_private
from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.streaming.memory import allocate, raw_bytes
from lowmem_ckpt.streaming.plan import Copy
from lowmem_ckpt.streaming.stored import StoredTensor, contiguous_stride

_Tensor: Any = torch.Tensor
_TORCH_OWN = (torch.Tensor.__torch_function__.__module__, "torch._C", None)
_CPU = torch.device("cpu")


def _operations(names: str) -> frozenset[Any]:
    """Return what a TorchFunctionMode is given for these methods and properties of a tensor."""
    members = [getattr(_Tensor, name) for name in names.split()]
    return frozenset(member if callable(member) else member.__get__ for member in members)


# These need no data, of a handle or of a tensor whose copy is still to come.
_DESCRIBING = _operations(
    "shape ndim dtype device layout requires_grad is_leaf itemsize nbytes is_cpu is_cuda is_meta "
    "is_nested is_quantized is_sparse size dim numel element_size __len__ is_floating_point "
    "is_complex requires_grad_"
) | {torch.is_floating_point, torch.is_complex, torch_private.set_grad_enabled}
_ALIASING = _operations("detach data")
_CLONING = _operations("clone __deepcopy__")
_CASTING = _operations("to cpu cuda type_as float double half bfloat16")


@dataclass(slots=True, eq=False)
class Content:
    """What a handle and its aliases stand for."""

    stored: StoredTensor
    dtype: torch.dtype
    device: torch.device
    loading: "weakref.ref[Loading]"
    # Set while the data is in memory, where the object may have changed it.
    value: torch.Tensor | None = None


class Handle(torch.Tensor):
    content: Content

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Handle(shape={list(self.content.stored.shape)}, dtype={self.content.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Reached only around the mode: from C++, from another thread, or after a failed load.
        return func(*_with_values(args), **_with_values(kwargs or {}))


def _with_values(value: Any) -> Any:
    if type(value) is Handle:
        loading = value.content.loading()
        if loading is None:
            raise CheckpointError("This tensor comes from a load that failed, and has no data.")
        return loading.value_of(value.content)
    if type(value) in (list, tuple):
        return type(value)([_with_values(item) for item in value])
    if type(value) is dict:
        return {key: _with_values(item) for key, item in value.items()}
    return value


def can_stream_into(tensor: torch.Tensor) -> bool:
    """Whether a tensor can be filled a slice at a time."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        return False
    kind = type(tensor)
    if kind is torch.Tensor or kind is torch.nn.Parameter:
        return True
    # A subclass that wraps other tensors, or intercepts calls, gives copy_ a meaning of its own.
    is_wrapper = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper and (tensor.is_cpu or hasattr(kind, "__tensor_flatten__")):
        return False
    return getattr(kind.__torch_function__, "__module__", None) in _TORCH_OWN


class Loading(TorchFunctionMode):
    """One call of `load_state_dict`. With `lazy_casts`, casting a handle gives a handle."""

    def __init__(self, file: TensorFile, lazy_casts: bool = False) -> None:
        super().__init__()
        self.file = file
        self._lazy_casts = lazy_casts
        self._copies: list[Copy] = []
        self._handles: list[weakref.ref[Handle]] = []
        self._last_read: list[tuple[Content, object]] = []
        self._failure: Exception | None = None

    def handle(self, stored: StoredTensor) -> Handle:
        return self._new_handle(Content(stored, stored.dtype, _CPU, weakref.ref(self)))

    def run(self, load: Callable[[], object]) -> None:
        """Call `load`, which makes the handles and passes them on, and finish what it began."""
        try:
            with self:
                load()
            self._flush()
        except Exception as error:
            self._copies.clear()
            # Its frames hold all the handles, which would then count as kept by the object.
            traceback.clear_frames(error.__traceback__)
            with contextlib.suppress(Exception):
                self._make_kept_handles_real()
            # Module.load_state_dict reduces an error in copy_ to text.
            if self._failure is None or self._failure is error:
                raise
            raise self._failure from None
        else:
            if self._failure is not None:
                raise self._failure
            self._make_kept_handles_real()
        finally:
            self._failure = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        handle = args[0] if args and type(args[0]) is Handle else None
        is_unread = handle is not None and handle.content.value is None
        if func in _DESCRIBING and (handle is None or is_unread or func is _Tensor.requires_grad_):
            return func(*args, **kwargs)
        if func is _Tensor.copy_ and len(args) > 1 and self._defer_copy(args[0], args[1]):
            return args[0]
        if func in _ALIASING:
            return func(*args, **kwargs) if handle is None else self._new_handle(handle.content)
        if handle is not None and (func in _CLONING or (self._lazy_casts and func in _CASTING)):
            derived = self._derive(handle, func, args[1:], kwargs)
            if derived is not None:
                return derived
        try:
            self._flush()
            self._drop_unused_values()
            args, kwargs = _with_values(args), _with_values(kwargs)
        except Exception as error:
            self._failure = self._failure or error
            raise
        return func(*args, **kwargs)

    def value_of(self, content: Content) -> torch.Tensor:
        if content.value is not None:
            return content.value
        stored = content.stored
        with torch_private.outside_modes():
            if content.device == _CPU and content.dtype == stored.dtype:
                content.value = self.file.load(stored)
                self._last_read.append((content, _fingerprint(content.value)))
            else:
                layout = contiguous_stride(stored.shape)
                value = allocate(stored.shape, layout, content.dtype, content.device)
                self.file.fill([(stored, value)])
                content.value = value
        return content.value

    def _new_handle(self, content: Content) -> Handle:
        handle = torch_private.tensor_without_data(
            Handle, content.stored.shape, content.dtype, content.device
        )
        handle.content = content
        self._handles.append(weakref.ref(handle))
        return handle

    def _defer_copy(self, target: torch.Tensor, source: object) -> bool:
        if type(source) is not Handle or source.content.value is not None:
            return False
        stored = source.content.stored
        if (
            source.content.dtype not in (stored.dtype, target.dtype)
            or not can_stream_into(target)
            or target.shape != stored.shape
        ):
            return False
        self._copies.append((stored, target))
        return True

    def _derive(self, handle: Handle, func: Any, args: Any, kwargs: Any) -> Handle | None:
        """Clone or cast without reading, unless the object may have changed the values."""
        content = handle.content
        dtype, device = content.dtype, content.device
        if func is _Tensor.to and not args and kwargs.keys() == {"dtype", "device"}:
            dtype, device = kwargs["dtype"] or dtype, torch.device(kwargs["device"] or device)
        elif func in _CASTING:
            result = func(torch.empty(0, dtype=dtype, device=device), *args, **kwargs)
            dtype, device = result.dtype, result.device
        unchanged = dtype == content.dtype and device == content.device
        if func in _CASTING and unchanged and not kwargs.get("copy"):
            return handle
        self._drop_unused_values()
        if content.value is not None:
            return None
        return self._new_handle(Content(content.stored, dtype, device, content.loading))

    def _flush(self) -> None:
        if self._failure is not None:
            raise self._failure
        if self._copies:
            copies, self._copies = self._copies, []
            self.file.fill(copies)

    def _drop_unused_values(self) -> None:
        """Forget what was only looked at, or a hook that reads each tensor would hold them all."""
        while self._last_read:
            content, fingerprint = self._last_read.pop()
            if content.value is None or _fingerprint(content.value) != fingerprint:
                continue
            storage = weakref.ref(content.value.untyped_storage())
            content.value = None
            # A view of it is still about, and what is written there must show in the handle.
            if (kept := storage()) is not None:
                stored = content.stored
                empty = torch.empty(0, dtype=stored.dtype, device=_CPU)
                content.value = empty.set_(kept, 0, stored.shape, stored.stride)

    def _make_kept_handles_real(self) -> None:
        kept = [handle for reference in self._handles if (handle := reference()) is not None]
        self._handles.clear()
        self._last_read.clear()
        for handle in kept:
            real = self.value_of(handle.content).detach()
            if torch_private.is_marked_as_parameter(handle):
                real = torch.nn.Parameter(real, handle.requires_grad)
            torch.utils.swap_tensors(handle, real.requires_grad_(handle.requires_grad))


def _fingerprint(value: torch.Tensor) -> object:
    # Only the content tells: writes through `.data` or NumPy leave no other trace.
    data = torch.empty(0, dtype=torch.uint8, device=_CPU).set_(value.untyped_storage())
    return value.shape, value.stride(), value.dtype, zlib_ng.crc32(raw_bytes(data))
