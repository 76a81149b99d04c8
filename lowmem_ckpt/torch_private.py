"""Every use of a private torch interface. Tests pin each of them."""

import ctypes
import functools
import itertools
import operator
import pkgutil
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import _weights_only_unpickler
from torch.multiprocessing.reductions import StorageWeakRef

from lowmem_ckpt.supported import torch_is_at_least

T = TypeVar("T", bound=torch.Tensor)

# What torch.no_grad() calls. A TorchFunctionMode sees it as an operation.
set_grad_enabled = torch._C._set_grad_enabled
# A context in which no TorchFunctionMode sees our own operations.
outside_modes = torch._C.DisableTorchFunction
# Sets or clears the flag that `is_neg` reads, without touching the data.
lazily_negated = torch._neg_view
# Every build's `c10::TensorImpl` is larger.
_TENSOR_IMPL_BYTES = 128

DTENSOR_MODULE = "torch.distributed." + ("tensor" if torch_is_at_least("2.5") else "_tensor")
ANNEALERS = {
    "torch.optim.lr_scheduler.OneCycleLR": ("_annealing_cos", "_annealing_linear"),
    "torch.optim.swa_utils.SWALR": ("_cosine_anneal", "_linear_anneal"),
}

# Where the load hooks of `fully_shard` come from. They reshard, and change no key or value.
FSDP_HOOK_SOURCES = frozenset(
    f"torch.distributed.fsdp._fully_shard.{name}" for name in ("_fsdp_param", "_fsdp_param_group")
)


def compute_on_this_thread_alone() -> None:
    """Keep torch from starting a team for this thread. `set_num_threads` would reach all others."""
    torch.get_num_threads()  # The first call on a thread overwrites OpenMP's setting.
    if set_team_size := _openmp_setter():
        set_team_size(1)


@functools.cache
def _openmp_setter() -> Callable[[int], object] | None:
    """Windows does not search the libraries that torch's depends on, and gets teams."""
    return getattr(ctypes.PyDLL(torch._C.__file__), "omp_set_num_threads", None)


def default_safe_globals() -> Mapping[str, Any]:
    """What `torch.load(weights_only=True)` lets a file refer to, by name."""
    # As later releases do. In torch 2.1 these are the classes, which warn when asked their dtype.
    names = (kind.__name__ for kind in storage_classes().values())
    storages = {f"torch.{name}": torch.serialization.StorageType(name) for name in names}
    return {**_weights_only_unpickler._get_allowed_globals(), **storages}


def rebuild_functions() -> dict[str, Any]:
    """Those that torch 2.6 lets a file call and torch 2.1 does not, as far as they exist here."""
    kinds = ("device_tensor_from_numpy", "parameter_with_state", "qtensor", "wrapper_subclass")
    names = [f"_rebuild_{kind}" for kind in (*kinds, "nested_tensor", "tensor_v3")]
    return {f"torch._utils.{n}": f for n in names if (f := getattr(torch._utils, n, None))}


def annealing_functions() -> dict[str, Any]:
    """The formulas that older releases put into the state dicts of two schedulers."""
    members = [
        (f"{path}.{name}", getattr(pkgutil.resolve_name(path), name, None))
        for path, names in ANNEALERS.items()
        for name in names
    ]
    return {path: function for path, function in members if function}


def optimizers_keep_dtypes() -> bool:
    """Whether torch's loader leaves state in its saved dtype, as from 2.16 on it can be told to."""
    parameter, state = (torch.empty(0, dtype=d, device="cpu") for d in (torch.half, torch.float))
    policy = torch.optim.Optimizer._process_value_according_to_param_policy
    return policy(parameter, state, 0, [], "exp_avg").dtype is state.dtype


def location_restorer(map_location: Any) -> Callable[[Any, str], Any]:
    """What `torch.load` calls with each storage and the name of the device that it was saved on."""
    return torch.serialization._get_restore_location(map_location)


def storage_id(storage: torch.UntypedStorage) -> int:
    """Like `id`. In torch 2.1, each call of `untyped_storage` makes a new object."""
    return storage._cdata


def weak_storage(storage: torch.UntypedStorage) -> Callable[[], torch.UntypedStorage | None]:
    """Like `weakref.ref`, which in torch 2.1 would follow the object and not its memory."""
    reference = StorageWeakRef(storage)
    return lambda: torch.UntypedStorage._new_with_weak_ptr(reference.cdata)


def swap_tensors_of_2_1(first: torch.Tensor, second: torch.Tensor) -> None:
    """`torch.utils.swap_tensors`, which came with 2.2, for the three releases of 2.1.

    A Python tensor and its C++ object point at each other, and torch's function exchanges those
    pointers. Assigning to `.data` is no substitute: a handle would go on dispatching to Python.
    """
    if weakref.getweakrefs(first) or weakref.getweakrefs(second):
        raise RuntimeError("A tensor with weak references cannot be swapped.")
    changes: list[tuple[object, str, object]] = []
    for this, other in ((first, second), (second, first)):
        # Python has to be the owner.
        this._fix_weakref()  # type: ignore[attr-defined]
        changes += [
            (this, "__class__", type(other)),
            (this, "__dict__", vars(other)),
            (_pointer(id(this), torch.Tensor.__basicsize__, this._cdata), "value", other._cdata),
            (_pointer(this._cdata, _TENSOR_IMPL_BYTES, id(this)), "value", id(other)),
        ]
    # All are made from C, where no interrupt can come between them.
    list(itertools.starmap(setattr, changes))


def _pointer(start: int, size: int, target: int) -> ctypes.c_size_t:
    """Find the field of a structure that points at `target`."""
    places = range(start, start + size, ctypes.sizeof(ctypes.c_size_t))
    for field in map(ctypes.c_size_t.from_address, places):
        if field.value == target:
            return field
    raise RuntimeError("This build of torch 2.1 cannot swap tensors. Use torch 2.2 or later.")


def typed_storage(values: torch.Tensor, dtype: torch.dtype) -> Any:
    """The storage object that torch's rebuild functions expect."""
    return torch.TypedStorage(wrap_storage=values.untyped_storage(), dtype=dtype, _internal=True)


def storage_classes() -> dict[torch.dtype, type]:
    """The class that a file names for each dtype. The newer dtypes have none."""
    names = torch.storage._dtype_to_storage_type_map()
    return {dtype: getattr(torch, name) for dtype, name in names.items()}


def unwrap_storage(storage: Any) -> tuple[torch.UntypedStorage, type, torch.dtype]:
    """The memory behind a storage that is being pickled, and the class and dtype to record."""
    if isinstance(storage, torch.UntypedStorage):
        return storage, torch.UntypedStorage, torch.uint8
    return storage._untyped_storage, getattr(torch, storage._pickle_storage_type()), storage.dtype


def validate_rebuilt_sparse_tensors() -> None:
    """Check the indices of the sparse tensors just rebuilt, and make torch forget them."""
    with torch.sparse.check_sparse_tensor_invariants(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch._utils._validate_loaded_sparse_tensors()


def tensor_without_data(
    cls: type[T],
    shape: Sequence[int],
    stride: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> T:
    return torch.Tensor._make_wrapper_subclass(cls, shape, stride, dtype=dtype, device=device)


def children(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Unlike `named_children`, this lists a shared module under each of its names."""
    listed = module._modules
    return {name: child for name, child in listed.items() if child is not None} if listed else {}


def is_child_set_to_none(module: torch.nn.Module, name: str) -> bool:
    return (name, None) in module._modules.items()


def own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and persistent buffers that a module itself loads."""
    own: dict[str, torch.Tensor] = {n: p for n, p in module._parameters.items() if p is not None}
    for name, buffer in module._buffers.items():
        if buffer is not None and name not in module._non_persistent_buffers_set:
            own[name] = buffer
    return own


def all_modules(root: torch.nn.Module) -> list[torch.nn.Module]:
    """Those of `root.modules()`, level by level. That one spends its time on their names."""
    found, seen = [root], {id(root)}
    for module in found:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def parameter_names(root: torch.nn.Module, prefix: str) -> dict[int, str]:
    """A name for each parameter, by its id. `named_parameters` takes several times as long."""
    names: dict[int, str] = {}
    found, seen = [(prefix, root)], {id(root)}
    for path, module in found:
        for name, parameter in module._parameters.items():
            names.setdefault(id(parameter), path + name)
        for name, child in module._modules.items():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append((f"{path}{name}.", child))
    return names


def tensor_types(root: torch.nn.Module) -> set[type]:
    """The classes of all parameters and buffers, which is much quicker than naming them."""
    kinds: set[type] = set()
    for module in all_modules(root):
        kinds.update(map(type, module._parameters.values()), map(type, module._buffers.values()))
    return kinds - {type(None)}


def has_stock_loading(module: torch.nn.Module) -> bool:
    """Whether no hook or override takes part in loading a module's own tensors."""
    loader = getattr(module._load_from_state_dict, "__func__", None)
    hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return loader is _FIRST_LOADER and _IS_FIRST_LOADER_STOCK and not hooks


def is_patched(function: Any) -> bool:
    """Whether a library has replaced or wrapped a method of one of torch's classes.

    `functools.wraps` copies a function's module and name, so its globals have to tell.
    """
    while function is not None:
        if not getattr(function, "__globals__", {}).get("__name__", "").startswith("torch."):
            return True
        function = getattr(function, "__wrapped__", None)
    return False


_FIRST_LOADER = torch.nn.Module._load_from_state_dict
_IS_FIRST_LOADER_STOCK = not is_patched(_FIRST_LOADER)


def has_patched_module_loading() -> bool:
    return any(
        map(is_patched, (torch.nn.Module.load_state_dict, torch.nn.Module._load_from_state_dict))
    )


def set_own_tensor(module: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Replace a parameter or buffer, past any patch of `register_parameter`."""
    tensors: Any = module._parameters if name in module._parameters else module._buffers
    tensors[name] = tensor


def own_state(module: torch.nn.Module) -> dict[str, Any]:
    """What a module itself saves, without its children."""
    state: dict[str, Any] = {}
    module._save_to_state_dict(state, "", True)
    return state


def module_loader(module: torch.nn.Module) -> Callable[..., None]:
    """The method that loads a module's own tensors."""
    return module._load_from_state_dict


def module_pre_hooks(module: torch.nn.Module) -> list[Callable[..., None]]:
    hooks = module._load_state_dict_pre_hooks.values()
    return [getattr(hook, "hook", hook) for hook in hooks]


def add_module_pre_hook(module: torch.nn.Module, hook: Callable[..., None]) -> Any:
    """It is `register_load_state_dict_pre_hook` since torch 2.5."""
    return module._register_load_state_dict_pre_hook(hook, with_module=True)


def has_module_post_hooks(module: torch.nn.Module) -> bool:
    return bool(module._load_state_dict_post_hooks)


def prepend_module_post_hook(module: torch.nn.Module, hook: Callable[..., None]) -> Any:
    registered = module.register_load_state_dict_post_hook(hook)
    hooks: Any = module._load_state_dict_post_hooks
    hooks.move_to_end(registered.id, last=False)
    return registered


def has_optimizer_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None))


def is_optimizers_default_cast(frame: FrameType | None) -> bool:
    """Whether this is where `Optimizer.load_state_dict` casts state to its parameter's dtype."""
    cast = torch.optim.Optimizer._process_value_according_to_param_policy
    return frame is not None and frame.f_code is getattr(cast, "__code__", None)


def drop_post_hook(optimizers: Sequence[torch.optim.Optimizer], hook: object) -> None:
    """Remove a load hook whose handle an interrupt may have lost."""
    for optimizer in optimizers:
        hooks = getattr(optimizer, "_optimizer_load_state_dict_post_hooks", {})
        for key in [key for key, found in hooks.items() if found is hook]:
            del hooks[key]


def drop_own_module_hooks(root: torch.nn.Module) -> None:
    """Remove the load hooks of this package, whose handles an interrupt may have lost."""
    for module in root.modules():
        for hooks in (module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks):
            for key, hook in list(hooks.items()):
                home = getattr(getattr(hook, "hook", hook), "__module__", None)
                if str(home).startswith("lowmem_ckpt."):
                    del hooks[key]


def keep_function_modes() -> Callable[[], None]:
    """Return a function that puts this thread's TorchFunctionModes back as they are now."""
    modes = torch.overrides._get_current_function_mode_stack()
    # Leaving this puts back whether modes were on when it was entered, as often as is wanted.
    # Both calls are made from C, where no interrupt can come between them.
    switch = outside_modes()
    steps = (switch.__enter__, functools.partial(switch.__exit__, None, None, None))
    list(map(operator.methodcaller("__call__"), steps))

    def restore() -> None:
        switch.__exit__(None, None, None)
        while torch._C._len_torch_function_stack():
            torch._C._pop_torch_function_stack()
        for mode in modes:
            torch._C._push_on_torch_function_stack(mode)

    return restore


def get_metadata(state_dict: Mapping[str, Any]) -> Any:
    """The versions of the submodules, which `state_dict()` attaches to its result."""
    return getattr(state_dict, "_metadata", None)


def set_metadata(state_dict: Any, metadata: Any) -> None:
    state_dict._metadata = metadata


def complete_parameter(tensor: torch.Tensor) -> None:
    """`Parameter(subclass_instance)` only sets a flag. Turn that into the class."""
    if vars(tensor).pop("_is_param", False):
        tensor.__class__ = torch.nn.Parameter


def post_hooks(module: Any) -> list[Any]:
    """What runs after a module's `load_state_dict`. `fully_shard` adds one for each parameter."""
    return list(module._load_state_dict_post_hooks.values())


def resharding_hooks(module: Any) -> list[Callable[..., None]]:
    """FSDP2 gives one to each module that has parameters, before it first gathers them."""
    hooks = module_pre_hooks(module)
    return [hook for hook in hooks if getattr(hook, "__module__", None) in FSDP_HOOK_SOURCES]


def storage_info(file: str, offset: int, length: int) -> Any:
    """Where an item lies, as DCP's `FileSystemReader` expects to be told."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


def load_shards_alone(reader: Any, planner: Any) -> None:
    """`dcp.load` with `no_dist=True`, which it does not take in torch 2.3 to 2.6."""
    from torch.distributed.checkpoint import state_dict_loader as loader

    load = getattr(loader, "_load_state_dict", None) or loader.load_state_dict
    load({}, storage_reader=reader, planner=planner, no_dist=True)


def shard_box(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The offsets and sizes of this rank's part of a DTensor, as it reports them to DCP."""
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(chunk.offsets), tuple(chunk.sizes)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()
