"""Restores a module in place, as its own `load_state_dict` would."""

import contextlib
import logging
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch

from lowmem_ckpt import torch_private, torch_versions
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.formats.tree import Call, as_stored_tensor, has_text_keys, substitute
from lowmem_ckpt.state import frozen, quantized, shared_memory
from lowmem_ckpt.state.handles import Loading, can_stream_into
from lowmem_ckpt.state.keys import fit_wrappers, fitting_after_hooks, match_keys
from lowmem_ckpt.state.mismatch import REBUILD, as_mismatch, is_torch_complaint, mismatch
from lowmem_ckpt.state.module_check import (
    EXTRA_STATE,
    Problem,
    find_problems,
    has_own_loader,
    has_post_hooks,
    has_unknown_hooks,
    load_strictly,
    only_copies,
    quantization_problems,
    walk,
)
from lowmem_ckpt.state.sharded import require_support, reshard
from lowmem_ckpt.streaming.plan import expanded_dims
from lowmem_ckpt.streaming.stored import StoredTensor

logger = logging.getLogger(__name__)


def check_module(file: TensorFile, module: torch.nn.Module, name: str) -> None:
    """Raise if the file cannot fit. Nothing changes."""
    require_support(module)
    if has_own_loader(module, torch.nn.Module):
        problems = quantization_problems(list(quantized.layers(module, file.index)))
    else:
        problems = problems_of(file, module, name)
    if problems:
        raise mismatch(file.path, name, problems)


def problems_of(file: TensorFile, module: torch.nn.Module, name: str) -> list[Problem]:
    if not _is_state_dict(file.index):
        raise mismatch(file.path, name, ["the file holds no state dict of a module"])
    if _plain_copies(file.index, module) is not None:
        return []
    return find_problems(file, module, fit_wrappers(file.index, module, _hooked(module)))


def relies_on_hooks(file: TensorFile, module: torch.nn.Module) -> bool:
    """Whether the file fits only if the module's hooks do something, such as resize it."""
    return not _is_state_dict(file.index) or bool(
        find_problems(file, module, fit_wrappers(file.index, module, ()), ignore_hooks=True)
    )


def fill_module(
    file: TensorFile, module: torch.nn.Module, name: str, strict: bool, advice: str = REBUILD
) -> Any:
    """Act as `module.load_state_dict`, and return its missing and unexpected keys.

    This needs the buffer size, and whatever is no dense tensor, on the host.
    """
    try:
        return _stream_into(file, module, name, strict)
    except RuntimeError as error:
        if not is_torch_complaint(error):
            raise
        raise as_mismatch(file.path, name, error, advice) from None


def _stream_into(file: TensorFile, module: torch.nn.Module, name: str, strict: bool) -> Any:
    reshard(module)
    saved = file.index
    copies = _plain_copies(saved, module)
    if copies is None:
        hooked = _hooked(module)
        saved = fit_wrappers(saved, module, hooked) if _is_state_dict(saved) else saved
        copies = None if hooked else _plain_copies(saved, module)
    if copies is not None:
        if shared_memory.may_have_ties(copies[1]):
            shared_memory.warn_of_untied(file, saved, live_tensors(module))
        file.fill(zip(*copies, strict=True))
        return [], []
    layers = list(quantized.layers(module, saved))
    if problems := quantization_problems(layers):
        raise mismatch(file.path, name, problems)
    if isinstance(saved, dict):
        shared_memory.warn_of_untied(file, saved, live_tensors(module))
    for key in [key for layer in layers for key in layer.keys_in_file]:
        del saved[key]  # It is a copy of the index by now.
    loading = Loading(file)
    results = []

    def load() -> None:
        with torch_private.outside_modes():
            state_dict = _with_handles(saved, loading)
        with fitting_after_hooks(hooked), _copying_before_hooks(module, hooked, loading):
            results.append(load_strictly(module, state_dict, strict))

    loading.run(load, lambda: torch_private.drop_own_module_hooks(module))
    for layer in layers:
        layer.load_scales(file)
    return results[0]


def _plain_copies(
    saved: Any, root: torch.nn.Module
) -> tuple[list[StoredTensor], list[torch.Tensor]] | None:
    """Pair the tensors up, if that is all that `load_state_dict` would do.

    It filters all keys for each child, which with a thousand layers takes longer than the read.
    """
    is_stock = not (
        has_own_loader(root, torch.nn.Module) or torch_private.has_patched_module_loading()
    )
    swaps = torch_versions.swaps_parameters_on_load()
    if swaps or not (is_stock and isinstance(saved, dict)):
        return None
    # Two lists take a quarter of the room of their pairs.
    sources, targets, unused = [], [], len(saved)
    for prefix, module in walk(root):
        if not only_copies(module):
            return None
        for name, target in torch_private.own_tensors(module).items():
            unused -= 1
            value = saved.get(prefix + name)
            if value is target:  # It stands in for one that was left out.
                continue
            stored = as_stored_tensor(value)
            if not (stored and can_stream_into(target) and target.shape == stored.shape):
                return None
            if expanded_dims(target):  # Its values have to be checked.
                return None
            sources.append(stored)
            targets.append(target)
    return None if unused else (sources, targets)


def live_tensors(root: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for prefix, module in walk(root):
        for name, tensor in torch_private.own_tensors(module).items():
            yield prefix + name, tensor


def _hooked(root: torch.nn.Module) -> set[torch.nn.Module]:
    hooked = set(filter(has_unknown_hooks, root.modules()))
    return hooked | {root} if has_own_loader(root, torch.nn.Module) else hooked


@contextlib.contextmanager
def _copying_before_hooks(
    root: torch.nn.Module, hooked: set[torch.nn.Module], loading: Loading
) -> Iterator[None]:
    """A user's code may read new weights through NumPy or TorchScript, which `loading` misses."""
    complaints: list[list[str]] = []

    def flush(module: torch.nn.Module, keys: Any) -> None:
        # Where torch is about to raise, it is better to have changed nothing.
        if not any(complaints) and (module in with_post_hooks or not any(keys)):
            loading.flush()

    with_post_hooks = set(filter(has_post_hooks, root.modules()))
    has_override = has_own_loader(root, torch.nn.Module)
    with contextlib.ExitStack() as stack:
        for module in with_post_hooks | ({root} if has_override else set()):
            note = torch_private.add_module_pre_hook(
                module, lambda *args: complaints.append(args[-1])
            )
            stack.enter_context(note)
            stack.enter_context(torch_private.prepend_module_post_hook(module, flush))
        for module in hooked:
            if torch_private.module_loader(module).__module__ != torch.nn.Module.__module__:
                loading.urgent.update(map(id, torch_private.own_tensors(module).values()))
        yield


def _is_state_dict(index: Any) -> bool:
    if not has_text_keys(index):
        return False
    metadata = torch_private.get_metadata(index)
    return metadata is None or (
        has_text_keys(metadata)
        and all(issubclass(kind, dict) for kind in set(map(type, metadata.values())))
    )


def _with_handles(saved: Any, loading: Loading) -> Any:
    file = loading.file

    def replace(node: Any) -> Any:
        stored = as_stored_tensor(node)
        return loading.handle(stored) if stored else file.load(node)

    # Extra state is there to be kept, so it is made real at once.
    done: dict[int, Any] = {}
    for key, value in saved.items() if isinstance(saved, dict) else ():
        if str(key).endswith(EXTRA_STATE):
            done[id(value)] = (value, file.load(value))
        elif type(value) is Call and not value.tensor:
            logger.info(
                "%r in %s cannot be streamed, so it is loaded onto the CPU.", key, file.path
            )
    return substitute(saved, replace, done)


@contextlib.contextmanager
def standing_in(
    file: TensorFile, module: torch.nn.Module, for_frozen: bool = True
) -> Iterator[None]:
    """Add the frozen tensors that were left out, and the ties that safetensors stores once."""
    index = file.index
    absent = frozen.left_out(index) if for_frozen else {}
    added = frozen.counterparts(module, absent) if absent else {}
    if file.format == "safetensors":
        added = {**tied_to_saved(file, module), **added}
    if added:
        file.index = OrderedDict({**index, **added})
        torch_private.set_metadata(file.index, torch_private.get_metadata(index))
    try:
        yield
    finally:
        file.index = index


def tied_to_saved(file: TensorFile, module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The live tensors that the file lacks, but fills under another name."""
    index = file.index
    if not isinstance(index, dict) or all(key in index for key, _ in live_tensors(module)):
        return {}
    live = dict(live_tensors(module))
    tied = match_keys(index, live, tensor_of=lambda key: shared_memory.identity(live[key])).tied
    return {key: live[key] for key in tied}
