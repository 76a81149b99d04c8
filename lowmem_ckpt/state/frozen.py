"""State dicts without their frozen parameters, and the fingerprints that stand in for those.

The fingerprints travel in the state dict's metadata, which torch saves and otherwise ignores.
"""

import hashlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.errors import UsageError
from lowmem_ckpt.formats.tree import has_text_keys
from lowmem_ckpt.state.handles import can_stream_into
from lowmem_ckpt.state.keys import corrected, match_keys
from lowmem_ckpt.streaming.writer import hash_each
from lowmem_ckpt.supported import speechbrain_renames_keys

# No module has this path.
_METADATA_KEY = ".frozen"
_PIECE = 2 * 1024 * 1024
# Where an average finds the tensors that its checkpoints lack.
_live_modules: "weakref.WeakValueDictionary[int, torch.nn.Module]" = weakref.WeakValueDictionary()

Fingerprints = dict[str, str]


def left_out(state_dict: Any) -> Fingerprints:
    """Return the fingerprints of the tensors that a state dict, or a file's index, is without."""
    metadata = torch_private.get_metadata(state_dict)
    found = metadata.get(_METADATA_KEY) if isinstance(metadata, dict) else None
    if not isinstance(found, dict) or not isinstance(state_dict, dict):
        return {}
    return {
        key: value for key, value in found.items() if type(key) is str and key not in state_dict
    }


def leave_out(state_dict: Mapping[str, Any], absent: Fingerprints) -> OrderedDict[str, Any]:
    kept = OrderedDict((key, value) for key, value in state_dict.items() if key not in absent)
    metadata = OrderedDict(torch_private.get_metadata(state_dict) or {})
    metadata.pop(_METADATA_KEY, None)
    if absent:
        metadata[_METADATA_KEY] = absent
    torch_private.set_metadata(kept, metadata)
    return kept


def parameters_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The parameters that a fingerprint can be taken of, under each of their names."""
    return {
        key: parameter
        for key, parameter in module.named_parameters(remove_duplicate=False)
        if not torch.nn.parameter.is_lazy(parameter) and can_stream_into(parameter)
    }


def is_memory_of(module: torch.nn.Module) -> Callable[[object], bool] | None:
    """Return a test for the tensors and storages of the module's frozen parameters, if any."""
    storages = {_storage(p) for p in module.parameters() if not p.requires_grad} - {None}
    return (lambda memory: _storage(memory) in storages) if storages else None


def _storage(memory: Any) -> int | None:
    if type(memory) in (torch.Tensor, torch.nn.Parameter) and memory.layout is torch.strided:
        memory = memory.untyped_storage()
    return torch_private.storage_id(memory) if isinstance(memory, torch.UntypedStorage) else None


def counterparts(module: torch.nn.Module, keys: Mapping[str, object]) -> dict[str, torch.Tensor]:
    """Return the module's parameter for each of `keys` that has one, with or without wrappers."""
    live = parameters_of(module)
    return {key: live[name] for key, name in match_keys(keys, live).pairs.items()}


def remember(module: torch.nn.Module) -> None:
    _live_modules[id(module)] = module


def completed(state_dict: Mapping[str, Any], absent: Fingerprints) -> OrderedDict[str, Any]:
    """Add the `absent` tensors, uncopied, if a module that was saved or loaded here has them."""
    for module in list(_live_modules.values()):
        live = counterparts(module, absent)
        if len(live) == len(absent) and not differences(module, absent):
            whole = leave_out(state_dict, {})
            whole.update({key: parameter.detach() for key, parameter in live.items()})
            return whole
    return leave_out(state_dict, absent)


def differences(module: torch.nn.Module, absent: Fingerprints) -> list[str]:
    """Say where a module does not have the tensors that a file was saved without."""
    found = fingerprints(counterparts(module, absent)) if absent else {}
    return [
        f"{key} has other values than the frozen tensor that the file was saved without"
        if key in found
        else f"{key} was left out as frozen, but is not in the model"
        for key in absent
        if found.get(key) != absent[key]
    ]


def fingerprints(tensors: Mapping[str, torch.Tensor]) -> Fingerprints:
    """Hash each dtype, shape and content, on any device, with at most 32 MiB of host memory."""
    distinct = {id(tensor): tensor.detach() for tensor in tensors.values()}
    digests = {
        n: hashlib.sha256(f"{t.dtype} {list(t.shape)}\n".encode()) for n, t in distinct.items()
    }
    pieces = [(n, piece) for n, tensor in distinct.items() for piece in _pieces(tensor)]
    hashed = hash_each([piece for _, piece in pieces], _PIECE)
    for (owner, _), digest in zip(pieces, hashed, strict=True):
        digests[owner].update(digest)
    return {key: digests[id(tensor)].hexdigest() for key, tensor in tensors.items()}


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Cut into small views, in row-major order. Stored fingerprints depend on these cuts."""
    if tensor.nbytes <= _PIECE:
        yield tensor
    elif (row := tensor.nbytes // len(tensor)) <= _PIECE:
        yield from tensor.split(_PIECE // row)
    else:
        for part in tensor.unbind():
            yield from _pieces(part)


def renamed(states: list[tuple[Any, Callable[[str], str]]]) -> OrderedDict[str, Any]:
    """Join states, each with a function for its keys. Versions and fingerprints are renamed too."""
    result: OrderedDict[str, Any] = OrderedDict()
    metadata: OrderedDict[str, Any] = OrderedDict()
    absent = {}
    for state, rename in states:
        for key, value in state.items():
            if rename(key) in result:
                raise UsageError(f'Two keys would both become "{rename(key)}".')
            result[rename(key)] = value
        absent.update({rename(key): value for key, value in left_out(state).items()})
        # A wrapper comes before what it wraps, so the inner entry wins.
        for path, entry in torch_private.get_metadata(leave_out(state, {})).items():
            metadata[rename(f"{path}." if path else "")[:-1]] = entry
    torch_private.set_metadata(result, metadata)
    return leave_out(result, absent)


def with_corrected_keys(state: Any) -> Any:
    """Rename what each load of the installed SpeechBrain renames."""
    is_misspelt = has_text_keys(state) and any(corrected(key) != key for key in state)
    return renamed([(state, corrected)]) if is_misspelt and speechbrain_renames_keys() else state
