"""Tensors that are still in the file, so that an object's own `load_state_dict` can stream.

Inside a `Loading`, `target.copy_(handle)` is only noted, and the noted copies run together, on
threads, as soon as anything else touches a tensor. Any other use of a handle reads that one
tensor. A handle that the object keeps becomes a real tensor when the loading ends.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from zlib_ng import zlib_ng

from lowmem_ckpt import cleanup, torch_private, torch_versions
from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.formats.dcp.dtensors import copy_own_part, is_dtensor, local_tensor
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.streaming.memory import allocate, storage_bytes
from lowmem_ckpt.streaming.plan import Copy
from lowmem_ckpt.streaming.stored import StoredTensor, contiguous_stride, dense_run

_Tensor: Any = torch.Tensor
_TORCH_OWN = (torch.Tensor.__torch_function__.__module__, "torch._C", None)
_CPU = torch.device("cpu")
_MODULE_LOAD = getattr(_Tensor, "module_load", None)  # Since torch 2.3.


def _operations(names: str) -> frozenset[Any]:
    """Return what a TorchFunctionMode is given for these methods and properties of a tensor."""
    members = [getattr(_Tensor, name) for name in names.split()]
    return frozenset(member if callable(member) else member.__get__ for member in members)


# These need no data, of a handle or of a tensor whose copy is still to come.
_DESCRIBING = _operations(
    "shape ndim dtype device layout requires_grad is_leaf itemsize nbytes is_cpu is_cuda is_meta "
    "is_nested is_quantized is_sparse size dim numel element_size __len__ is_floating_point "
    "is_complex stride is_contiguous"
) | {torch.is_floating_point, torch.is_complex, torch_private.set_grad_enabled}
# The first step in making a Parameter, which has to be a real tensor from then on.
_ADOPTING = frozenset([_Tensor.requires_grad_, _Tensor.requires_grad.__set__])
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
    # The strides that it had, where the file's format has none.
    layout: tuple[int, ...] | None = None
    # Whether nothing but torch's loader for optimizers has chosen the dtype.
    has_default_dtype: bool = False

    @property
    def stride(self) -> tuple[int, ...]:
        """As in torch, a cast keeps the saved layout where that has no gaps."""
        stored = self.stored
        if self.layout:
            return self.layout
        if self.is_as_saved or dense_run(stored.shape, stored.stride) == stored.numel:
            return stored.stride
        return contiguous_stride(stored.shape)

    @property
    def is_as_saved(self) -> bool:
        return self.device == _CPU and self.dtype == self.stored.dtype and not self.layout


class Handle(torch.Tensor):
    content: Content

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Handle(shape={list(self.content.stored.shape)}, dtype={self.content.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Reached only around the mode: from C++, or from another thread.
        return func(*_with_values(args), **_with_values(kwargs or {}))


def _with_values(value: Any) -> Any:
    if type(value) is Handle:
        loading = value.content.loading()
        if loading is None:
            raise CheckpointError("This tensor comes from a load that was interrupted.")
        return loading.value_of(value.content)
    if type(value) in (list, tuple):
        return type(value)([_with_values(item) for item in value])
    if type(value) is dict:
        return {key: _with_values(item) for key, item in value.items()}
    return value


def can_stream_into(tensor: torch.Tensor) -> bool:
    """Whether a tensor, or this rank's shard of it, can be filled a slice at a time."""
    tensor = local_tensor(tensor)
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
    """One call of `load_state_dict`. With `lazy_casts`, casting a handle gives a handle.

    With `keeps_dtypes`, torch's loader for optimizers casts no state. Any other loader still can.
    """

    def __init__(
        self, file: TensorFile, lazy_casts: bool = False, keeps_dtypes: bool = False
    ) -> None:
        super().__init__()
        self.file = file
        self._lazy_casts = lazy_casts
        self._keeps_dtypes = keeps_dtypes
        self._copies: list[Copy] = []
        self._contents: dict[object, Content] = {}
        self._handles: dict[Content, list[weakref.ref[Handle]]] = {}
        self._adopted: list[torch.Tensor] = []
        # The ids of tensors whose copy cannot wait, as code may read them behind torch's back.
        self.urgent: set[int] = set()
        self._last_read: list[tuple[Content, object]] = []
        self._failure: Exception | None = None

    def handle(self, stored: StoredTensor, layout: tuple[int, ...] | None = None) -> Handle:
        # Tied weights are one tensor: what a hook writes to one of them shows in the other.
        key = (stored.record, stored.offset, stored.shape, stored.stride, stored.dtype)
        if key not in self._contents:
            self._contents[key] = Content(
                stored, stored.dtype, _CPU, weakref.ref(self), None, layout
            )
        return self._new_handle(self._contents[key])

    def run(self, load: Callable[[], object], undo: Callable[[], object] = lambda: None) -> None:
        """Call `load`, which makes the handles and passes them on, and finish what it began.

        After a failure, `undo` may take handles back. The object keeps the others as tensors.
        """
        try:
            with cleanup.on_failure(functools.partial(self._abandon, undo, sys.exc_info()[1])):
                with self:
                    load()
                self.flush()
                if self._failure is not None:
                    raise self._failure
                self._make_kept_handles_real()
        except Exception as error:
            # Module.load_state_dict reduces an error in copy_ to text.
            if self._failure is None or self._failure is error:
                raise
            raise self._failure from None
        finally:
            self._failure = None

    def _abandon(self, undo: Callable[[], object], earlier: BaseException | None) -> None:
        self._copies.clear()
        undo()
        # They hold all the handles, which would then count as kept by the object.
        cleanup.release_frames(earlier)
        with contextlib.suppress(Exception):
            self._make_kept_handles_real(or_zeros=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        handle = args[0] if args and type(args[0]) is Handle else None
        is_unread = handle is not None and handle.content.value is None
        if func in _DESCRIBING and (handle is None or is_unread):
            return func(*args, **kwargs)
        if func in _ADOPTING and handle is not None:
            self._make_real(handle.content)
            self._adopted.append(handle)
            return func(*args, **kwargs)
        if func is _MODULE_LOAD and is_dtensor(args[0]):
            # With torch's option to swap parameters. Its own `copy_` would pass this mode by.
            self.__torch_function__(_Tensor.copy_, types, args[:2])
            self.flush()
            return args[0].detach()
        if func is _Tensor.copy_ and len(args) > 1 and self._defer_copy(args[0], args[1]):
            if id(args[0]) in self.urgent:
                self.flush()
            return args[0]
        if func in _ALIASING:
            return func(*args, **kwargs) if handle is None else self._new_handle(handle.content)
        is_cast = self._lazy_casts and func in _CASTING
        is_default = is_cast and torch_private.is_optimizers_default_cast(sys._getframe().f_back)
        if is_default and self._keeps_dtypes and "dtype" in kwargs:
            kwargs = {**kwargs, "dtype": args[0].dtype}
        if handle is not None and (is_cast or func in _CLONING):
            derived = self._derive(handle, func, args[1:], kwargs)
            if derived is not None:
                derived.content.has_default_dtype = is_default
                return derived
        self.flush()
        self._drop_unused_values()
        if func is _Tensor.copy_ and list(map(is_dtensor, args[:2])) == [True, False]:
            # A hook has computed a whole tensor, which torch would not copy into a shard.
            return copy_own_part(args[0], _with_values(args[1]))
        return func(*_with_values(args), **_with_values(kwargs))

    def flush(self) -> None:
        """Make the copies that have been noted."""
        copies, self._copies = self._copies, []
        if copies:
            with self._reading():
                self.file.fill(copies)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with torch_private.outside_modes():
                yield
        except Exception as error:
            self._failure = self._failure or error
            raise

    def value_of(self, content: Content) -> torch.Tensor:
        if content.value is not None:
            return content.value
        stored = content.stored
        with self._reading():
            if content.is_as_saved:
                content.value = self.file.load(stored)
                self._last_read.append((content, _fingerprint(content.value)))
            else:
                value = allocate(stored.shape, content.stride, content.dtype, content.device)
                self.file.fill([(stored, value)])
                content.value = value
        return content.value

    def _new_handle(self, content: Content) -> Handle:
        handle = torch_private.tensor_without_data(
            Handle, content.stored.shape, content.stride, content.dtype, content.device
        )
        handle.content = content
        self._handles.setdefault(content, []).append(weakref.ref(handle))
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
        # A second cast has to start from the rounding of the first.
        is_recast = content.dtype not in (dtype, content.stored.dtype)
        if content.value is not None or is_recast:
            return None
        return self._new_handle(
            Content(content.stored, dtype, device, content.loading, None, content.layout)
        )

    def _drop_unused_values(self) -> None:
        """Forget what was only looked at, or a hook that reads each tensor would hold them all."""
        while self._last_read:
            content, fingerprint = self._last_read.pop()
            if content.value is None or _fingerprint(content.value) != fingerprint:
                continue
            storage = torch_private.weak_storage(content.value.untyped_storage())
            content.value = None
            # A view of it is still about, and what is written there must show in the handle.
            if (kept := storage()) is not None:
                stored = content.stored
                empty = torch.empty(0, dtype=stored.dtype, device=_CPU)
                content.value = empty.set_(kept, 0, stored.shape, stored.stride)

    def _make_kept_handles_real(self, or_zeros: bool = False) -> None:
        for content in list(self._handles):
            try:
                self._make_real(content)
            except (CheckpointError, OSError):
                if not or_zeros:
                    raise
                # The next load has to find a tensor there, to overwrite.
                shape = content.stored.shape
                content.value = torch.zeros(shape, dtype=content.dtype, device=content.device)
                self._make_real(content)
        for tensor in self._adopted:
            torch_private.complete_parameter(tensor)
        self._adopted.clear()

    def _make_real(self, content: Content) -> None:
        references = self._handles[content]
        handles = [handle for ref in references if type(handle := ref()) is Handle]
        if not handles:
            return
        value = self.value_of(content)
        kept = [{k: v for k, v in vars(handle).items() if k != "content"} for handle in handles]

        def swap() -> None:
            # Tensors with weak references cannot be swapped.
            references.clear()
            with torch_private.outside_modes():
                for handle, attributes in zip(handles, kept, strict=True):
                    real = value.detach()
                    vars(real).update(attributes)
                    torch_versions.swap_tensors(handle, real)

        # Half a swap leaves a tensor without memory.
        with cleanup.on_failure(swap):
            swap()


def _fingerprint(value: torch.Tensor) -> object:
    if not value.is_cpu:  # A hook has moved it, through `.data`.
        return None
    # Only the content tells: writes through `.data` or NumPy leave no other trace.
    data = storage_bytes(value.untyped_storage())
    return value.shape, value.stride(), value.dtype, zlib_ng.crc32(data)
