"""Fills a model from a file or a folder, creating its weights where they will live."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch.nn.parameter import is_lazy

from lowmem_ckpt import background, interrupts, torch_private, torch_versions
from lowmem_ckpt.cleanup import collector_paused
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.models import hub
from lowmem_ckpt.models.device_maps import DeviceMap, Layout
from lowmem_ckpt.models.files import ModelFiles, open_model_files
from lowmem_ckpt.models.fit import COUNTER, GIVE_VALUES, REBUILD, STAYS_ON_META, Fit, Names
from lowmem_ckpt.models.weights import Weight, has_plain_storage
from lowmem_ckpt.state.mismatch import mismatch
from lowmem_ckpt.state.module_check import walk
from lowmem_ckpt.state.modules import fill_module
from lowmem_ckpt.state.sharded import require_support
from lowmem_ckpt.storage.urls import path_of
from lowmem_ckpt.store.mirror.view import reading_buckets
from lowmem_ckpt.streaming.memory import ALIGNMENT, allocate
from lowmem_ckpt.streaming.stored import contiguous_stride, is_dense


class UnmatchedKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


@interrupts.guard(outcome="The model may have changed in part. Load it again before you use it.")
def load_model(
    model: torch.nn.Module,
    path: str | os.PathLike[str],
    *,
    device_map: DeviceMap = None,
    max_memory: Mapping[Any, int | float | str] | None = None,
    strict: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> UnmatchedKeys:
    """Fill `model` from a file, a checkpoint folder or a Hugging Face folder.

    Weights on `meta` are created once, on their device and in the model's dtype. The others are
    overwritten in place. Beyond the weights, the host needs at most 64 MiB.

    `path` may be a URL in a bucket, for which `storage_options` are as for `Checkpointer`.
    `device_map` is a device, a dict from module names to devices, or "auto" for what
    `plan_placement` makes of `max_memory`. With `strict=False`, keys that only the model or only
    the file has are returned instead of raised, but nothing may stay on `meta`.

    >>> path = getfixture("tmp_path") / "model.pt"
    >>> torch.save(torch.nn.Linear(4, 2).state_dict(), path)
    >>> model = torch.nn.Linear(4, 2, device="meta", dtype=torch.bfloat16)
    >>> load_model(model, path)
    UnmatchedKeys(missing_keys=[], unexpected_keys=[])
    >>> model.weight.device.type, model.weight.dtype
    ('cpu', torch.bfloat16)
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"load_model fills a torch.nn.Module, not a {type(model).__name__}")
    require_support(model)
    background.wait()
    with collector_paused(), contextlib.ExitStack() as stack:
        stack.enter_context(reading_buckets([path], storage_options))
        names = Names(model)
        children = torch_private.children(model)
        files = open_model_files(path_of(path).expanduser(), names.rate, children, stack)
        fit = Fit(names, files, strict)
        layout = Layout(model, fit.weights, device_map, max_memory)
        unsourced = [w for w in fit.weights if not fit.has_values(w) and w.first.is_meta]
        # From here on only the weights hold tensors, so that one that moves is freed.
        names.tensors.clear()
        with created(model, layout.devices):
            result = _fill(names, files, fit, unsourced, strict)
    layout.connect()
    return result


def _fill(
    names: Names, files: ModelFiles, fit: Fit, unsourced: list[Weight], strict: bool
) -> UnmatchedKeys:
    """`unsourced` are new weights that only a load hook can fill, and BatchNorm's counters."""
    model, title = names.model, type(names.model).__name__
    tensors = {name: tensor for weight in fit.weights for name, tensor in weight.tensors.items()}
    for weight in unsourced:
        # NaN shows afterwards if no hook has written to it.
        weight.first.detach().fill_(torch.nan if weight.first.is_floating_point() else 0)
    files.fill((stored, tensors[key]) for key, stored in fit.unsaved.items())
    # A tensor stands in for itself where its absence from the file has been dealt with.
    absent = [key for key in names.expected if key in tensors and key not in fit.saved]
    open_keys = set(hub.unexcused_missing(model, absent)) - fit.settled - set(fit.missing)
    files.index = fit.saved
    files.index.update({key: tensors[key] for key in absent if key not in open_keys})
    result = fill_module(cast(TensorFile, files), model, title, strict, REBUILD)
    # An override need not pass torch's result on.
    missing, unexpected = result if isinstance(result, tuple) else ([], [])

    unfilled = [
        f"{name} {STAYS_ON_META}"
        for weight in unsourced
        if not (name := next(iter(weight.tensors))).endswith(COUNTER)
        and (weight.tensors.keys() <= set(missing) or _is_nan(weight.first))
    ]
    if unfilled:
        raise mismatch(files.path, title, unfilled, GIVE_VALUES)
    return UnmatchedKeys(
        list(dict.fromkeys([*fit.missing, *missing])), [*fit.unexpected, *unexpected]
    )


def _is_nan(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and bool(tensor.detach()[(0,) * tensor.dim()].isnan())


@contextlib.contextmanager
def created(model: torch.nn.Module, devices: Mapping[Weight, torch.device]) -> Iterator[None]:
    """Create what is on `meta`, unfilled, and move the rest.

    After an error the created tensors are on `meta` again: garbage must not pass for weights.
    """
    modules = dict(walk(model))
    with contextlib.ExitStack() as undo:
        # A weight that is made in inference mode could never be trained.
        with torch.inference_mode(False), torch.no_grad():
            for weight, device in devices.items():
                _install(weight, device, modules, undo)
        yield
        undo.pop_all()


def _install(
    weight: Weight,
    device: torch.device,
    modules: Mapping[str, torch.nn.Module],
    undo: contextlib.ExitStack,
) -> None:
    first = weight.first
    was_meta = first.is_meta
    if first.device != device and not is_lazy(first):
        _replace_tensors(weight, device, undo)
    for name, tensor in weight.tensors.items():
        cut = name.rfind(".") + 1
        module, attribute = modules[name[:cut]], name[cut:]
        if (before := getattr(module, attribute)) is not tensor:
            weight.tensors[name] = _of_kind(tensor, before)
            _assign(module, attribute, weight.tensors[name])
            if was_meta:
                undo.callback(_assign, module, attribute, before)


def _assign(module: torch.nn.Module, attribute: str, tensor: torch.Tensor) -> None:
    # An RNN updates its own list of weights here.
    setattr(module, attribute, tensor)
    # Inside accelerate's `init_empty_weights()`, the module got a copy on `meta` instead.
    if getattr(module, attribute) is not tensor:
        torch_private.set_own_tensor(module, attribute, tensor)


def _replace_tensors(weight: Weight, device: torch.device, undo: contextlib.ExitStack) -> None:
    """Afterwards all names with one view of the memory have one tensor."""
    views = weight.views()
    olds = [weight.tensors[view[0]] for view in views]
    for view, old, new in zip(views, olds, _remade(weight, olds, device), strict=True):
        # An optimizer may hold the old object, so that one stays if torch allows it.
        keeps_object = _swap(old, new)
        if keeps_object and new.is_meta:
            undo.callback(_swap, old, new)
        weight.tensors.update(dict.fromkeys(view, old if keeps_object else new))


def _swap(old: torch.Tensor, new: torch.Tensor) -> bool:
    try:
        torch_versions.swap_tensors(old, new)
    except RuntimeError:  # It has views or, as in an RNN, weak references.
        return False
    return True


def _of_kind(tensor: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
    """A buffer may be tied to a parameter, and each has to stay what it was."""
    if isinstance(tensor, torch.nn.Parameter) == isinstance(before, torch.nn.Parameter):
        return tensor
    return _dressed(tensor.detach(), before)


def _remade(weight: Weight, olds: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    datas = [_alone(olds[0], device)] if len(olds) == 1 else _sharing_memory(weight, olds, device)
    news = [_dressed(data, old) for data, old in zip(datas, olds, strict=True)]
    for old, new in zip(olds, news, strict=True):
        if not old.is_meta and old.is_leaf and old.grad is not None:
            new.grad = old.grad.to(device)
    return news


def _alone(old: torch.Tensor, device: torch.device) -> torch.Tensor:
    if not old.is_meta:
        return old.detach().to(device)
    if not has_plain_storage(old):
        return torch.empty_like(old, device=device)
    stride = old.stride() if is_dense(old) else contiguous_stride(old.shape)
    return allocate(old.shape, stride, old.dtype, device)


def _sharing_memory(
    weight: Weight, olds: list[torch.Tensor], device: torch.device
) -> list[torch.Tensor]:
    start, end = weight.extent()
    start -= start % ALIGNMENT
    memory = allocate((end - start + -end % ALIGNMENT,), (1,), torch.uint8, device)
    datas = []
    for old in olds:
        offset = int(old.storage_offset()) - start // old.itemsize
        data = memory.view(old.dtype).as_strided(old.shape, old.stride(), offset).detach()
        datas.append(data if old.is_meta else data.copy_(old))
    return datas


def _dressed(data: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    """Give `data` the class, the attributes and the `requires_grad` of `old`."""
    is_plain = type(old).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    keeps_class = is_plain and type(data) is torch.Tensor
    new: torch.Tensor
    if isinstance(old, torch.nn.Parameter):
        # A subclass's own constructor may take other arguments, or quantize what it is given.
        kind = type(old) if keeps_class else torch.nn.Parameter
        new = torch.nn.Parameter.__new__(kind, data, old.requires_grad)
    else:
        new = data.as_subclass(type(old)) if keeps_class and type(old) is not type(data) else data
        new.requires_grad_(old.requires_grad and old.is_leaf)
    if is_plain:
        vars(new).update(vars(old) | vars(new))
    return new
