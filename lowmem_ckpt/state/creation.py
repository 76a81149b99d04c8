"""Gives weights their memory on their devices, and takes it back if the load fails."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch.nn.parameter import is_lazy

from lowmem_ckpt import torch_private
from lowmem_ckpt.state.weights import Weight, has_plain_storage, walk
from lowmem_ckpt.streaming.memory import ALIGNMENT, allocate
from lowmem_ckpt.streaming.stored import contiguous_stride, is_dense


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
        torch.utils.swap_tensors(old, new)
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
