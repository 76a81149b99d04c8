"""Finds, during a save, what would make its checkpoint useless."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lowmem_ckpt import storage, torch_private
from lowmem_ckpt.dropin import steps
from lowmem_ckpt.dropin.hook_steps import is_speechbrains, limits_for
from lowmem_ckpt.dropin.hooks import Recoverable
from lowmem_ckpt.dropin.load import is_torch_recovery
from lowmem_ckpt.errors import CheckpointError, UnsafeCheckpointError
from lowmem_ckpt.formats import torch_reader, torch_writer
from lowmem_ckpt.formats.dcp.dtensors import local_tensor
from lowmem_ckpt.formats.dcp.index import FlatState
from lowmem_ckpt.formats.drafts import Draft
from lowmem_ckpt.formats.kinds import Kind, kind_of
from lowmem_ckpt.formats.refusals import refusal_of
from lowmem_ckpt.store.flaws import NON_FINITE, UNLOADABLE, Flaw
from lowmem_ckpt.streaming import finiteness
from lowmem_ckpt.streaming.finiteness import PLAIN_TYPES, Watch
from lowmem_ckpt.streaming.options import StreamOptions

# One bad batch spoils these for good, even if its step is skipped. Other buffers may hold anything.
_STATISTICS = ("running_mean", "running_var")
_VALUES_AT_ONCE = 1 << 20


class Inspection:
    """The findings of one rank. Making them changes nothing, and takes no device memory."""

    def __init__(self, options: StreamOptions) -> None:
        self._options = options
        self.flaws: list[Flaw] = []

    def check_index(self, recoverable: Recoverable, path: Path, state: Any, draft: Draft) -> None:
        if _is_parsed_on_load(recoverable) and (cause := refusal_of(state, draft)):
            self.flaws.append(Flaw(path.name, UNLOADABLE, cause))

    def check_shard_index(self, recoverable: Recoverable, path: Path, state: FlatState) -> None:
        self.check_index(recoverable, path, state.values, torch_writer.draft(state.values))

    def check_hook_file(self, recoverable: Recoverable, path: Path) -> None:
        if not (_is_parsed_on_load(recoverable) and storage.is_file(path)):
            return
        with storage.open_source(path) as source, limits_for(recoverable.load_hook):
            try:
                if kind_of(source) in (Kind.TORCH, Kind.OLD_TORCH):
                    torch_reader.read_contents(source, verify=False)
            except CheckpointError as error:
                if isinstance(error, UnsafeCheckpointError):
                    self.flaws.append(Flaw(path.name, UNLOADABLE, str(error).rstrip(".")))

    def check_weights(
        self,
        obj: Any,
        path: Path,
        watch: Watch,
        written: float = math.inf,
        states: Sequence[Any] = (),
    ) -> None:
        """Settle what `watch` has not. Frozen weights are passed over if the file is too small.

        Given the `states` that were written, only what is in them counts.
        """
        weights = watch.in_doubt()
        frozen = [w for w in weights if not w.requires_grad and isinstance(w, torch.nn.Parameter)]
        if frozen and sum(w.numel() * w.itemsize for w in frozen if _is_plain(w)) > written:
            weights = [w for w in weights if w.requires_grad or type(w) is torch.Tensor]
        shards = [w if type(w) in PLAIN_TYPES else local_tensor(w) for w in weights]
        found = set(map(id, finiteness.non_finite(filter(_is_plain, shards), self._options)))
        spoilt = {
            id(weight)
            for weight, shard in zip(weights, shards, strict=True)
            # Where no training has put it, +inf may be a bound, or a variance beyond float16.
            if id(shard) in found and (weight.requires_grad or _has_nan(shard))
        }
        named = (*obj.named_parameters(), *obj.named_buffers()) if spoilt else ()
        if keys := [key for key, w in named if id(w) in spoilt and _is_saved(key, w, states)]:
            more = f" (and {len(keys) - 1:,} more)" if len(keys) > 1 else ""
            self.flaws.append(Flaw(path.name, NON_FINITE, f"{keys[0]} holds NaN or inf{more}"))


def _has_nan(tensor: torch.Tensor) -> bool:
    parts = tensor.detach().reshape(-1).split(_VALUES_AT_ONCE)
    return any(part.cpu().isnan().any() for part in parts)


def _is_saved(key: str, weight: torch.Tensor, states: Sequence[Any]) -> bool:
    """A hook of the state dict may have dropped it, or else renamed or copied it."""
    if not states or type(weight) not in PLAIN_TYPES:
        return True
    items = [item for state in states if isinstance(state, dict) for item in state.items()]
    return any(
        name == key
        or (
            type(value) in PLAIN_TYPES
            and value.layout is torch.strided
            and value.data_ptr() == weight.data_ptr()
        )
        for name, value in items
    )


def _is_parsed_on_load(recoverable: Recoverable) -> bool:
    """A load hook of the user's may read anything."""
    hook = recoverable.load_hook
    is_stock = is_speechbrains(hook) or is_torch_recovery(hook)
    return is_stock or steps.is_adapter_hook(hook, recoverable.obj)


def watch_over(obj: object) -> Watch:
    if not isinstance(obj, torch.nn.Module):
        return Watch()
    found = {
        id(tensor): tensor
        for module in torch_private.all_modules(obj)
        for name, tensor in torch_private.own_tensors(module).items()
        if isinstance(tensor, torch.nn.Parameter) or name in _STATISTICS
    }
    return Watch(found.values())


def _is_plain(tensor: torch.Tensor) -> bool:
    """A subclass may pack anything into floats. Some devices have one for their plain tensors."""
    if type(tensor) in PLAIN_TYPES:
        return True
    return not (
        torch.nn.parameter.is_lazy(tensor)
        or tensor.is_cpu
        or tensor.is_cuda
        or hasattr(tensor, "__tensor_flatten__")
    )
