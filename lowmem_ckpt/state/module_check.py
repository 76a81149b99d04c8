"""Finds what `Module.load_state_dict` would object to, without changing the module.

A user's load hook may rename or resize anything below it, and cannot be tried out. Nothing is
reported there. What the hooks of torch's and SpeechBrain's common layers do is known.
"""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from lowmem_ckpt import torch_private
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.state import quantized
from lowmem_ckpt.state.mismatch import describe_tensor
from lowmem_ckpt.state.shared_memory import fits_expanded, is_expanded
from lowmem_ckpt.streaming.stored import StoredTensor
from lowmem_ckpt.torch_private import FSDP_HOOK_SOURCES, post_hooks

EXTRA_STATE = "_extra_state"
UNEXPECTED = "is in the file but not in the model"
MISSING = "is in the model but not in the file"

_BATCH_NORM = "torch.nn.modules.batchnorm"
_WEIGHT_NORM = "torch.nn.utils.parametrizations"
_OLD_SPECTRAL_NORM = "torch.nn.utils.spectral_norm"
# Where the hooks and overrides come from that accept no shape but the live one.
_KNOWN_SOURCES = {
    _BATCH_NORM,
    _WEIGHT_NORM,
    _OLD_SPECTRAL_NORM,
    "torch.nn.modules.instancenorm",
    "torch.nn.modules.lazy",
    "torch.nn.modules.module",
    "speechbrain.lobes.models.transformer.Transformer",
}
_COPYING_SOURCES = {torch.nn.Module.__module__, _BATCH_NORM, _WEIGHT_NORM}


def has_own_loader(obj: Any, base: Any) -> bool:
    """Whether `obj` overrides `load_state_dict`, and so decides for itself what fits."""
    return getattr(obj.load_state_dict, "__func__", None) is not base.load_state_dict


def load_strictly(obj: Any, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
    """Pass `strict` where it is understood, as SpeechBrain does, but never load twice."""
    parameters = inspect.signature(obj.load_state_dict).parameters
    # An optimizer that forwards `**kwargs` would pass it to a method that rejects it.
    forwards = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if "strict" in parameters or (forwards and isinstance(obj, torch.nn.Module)):
        return obj.load_state_dict(state_dict, strict=strict)
    return obj.load_state_dict(state_dict)


class Problem(NamedTuple):
    key: str
    text: str

    def __str__(self) -> str:
        return f"{self.key} {self.text}"


def find_problems(
    file: TensorFile, module: torch.nn.Module, saved: Mapping[str, Any], ignore_hooks: bool = False
) -> list[Problem]:
    """With `ignore_hooks`, also report what a user's hook may yet put right."""
    check = _Check(file, torch_private.get_metadata(saved) or {}, ignore_hooks)
    layers = list(quantized.layers(module, saved))
    if problems := quantization_problems(layers):
        return problems
    rest = dict(saved)
    for key in [key for layer in layers for key in layer.keys_in_file]:
        del rest[key]
    return list(check.problems(module, "", rest, names_matter=True))


def quantization_problems(layers: list[quantized.Layer]) -> list[Problem]:
    return [Problem(f"{layer.prefix}weight", text) for layer in layers if (text := layer.problem())]


def has_unknown_hooks(module: torch.nn.Module) -> bool:
    """Whether a user's code sees this module's part of the state dict before torch does."""
    return not (torch_private.has_stock_loading(module) or _sources(module) <= _KNOWN_SOURCES)


def only_copies(module: torch.nn.Module) -> bool:
    """Whether loading a module's own keys, if all are there, copies them and does nothing else."""
    return not _has_extra_state(module) and (
        torch_private.has_stock_loading(module)
        or (_sources(module) <= _COPYING_SOURCES and not has_post_hooks(module))
    )


def expected_keys(module: torch.nn.Module) -> list[str]:
    """List what a module itself loads, without its children."""
    extra = [EXTRA_STATE] if _has_extra_state(module) else []
    return [*torch_private.own_tensors(module), *extra]


def _has_extra_state(module: torch.nn.Module) -> bool:
    return type(module).set_extra_state is not torch.nn.Module.set_extra_state


def all_expected_keys(module: torch.nn.Module, prefix: str = "") -> Iterator[str]:
    yield from (prefix + key for key in expected_keys(module))
    for name, child in torch_private.children(module).items():
        yield from all_expected_keys(child, f"{prefix}{name}.")


def _sources(module: torch.nn.Module) -> set[str | None]:
    hooks = [torch_private.module_loader(module), *torch_private.module_pre_hooks(module)]
    return {getattr(hook, "__module__", None) for hook in hooks} - FSDP_HOOK_SOURCES


def has_post_hooks(module: torch.nn.Module) -> bool:
    """FSDP2's own do nothing after a copy in place, and don't count."""
    return torch_private.has_module_post_hooks(module) and any(
        getattr(hook, "__module__", None) not in FSDP_HOOK_SOURCES for hook in post_hooks(module)
    )


class _Check:
    def __init__(self, file: TensorFile, metadata: Mapping[str, Any], ignore_hooks: bool) -> None:
        self._file = file
        self._versions = metadata
        self._ignore_hooks = ignore_hooks

    def problems(
        self, module: torch.nn.Module, prefix: str, saved: dict[str, Any], names_matter: bool
    ) -> Iterator[Problem]:
        """`saved` holds the keys below `prefix`, without it."""
        sources = _sources(module)
        if not (sources <= _KNOWN_SOURCES or self._ignore_hooks):
            return
        # A post-hook can excuse missing and unexpected keys, but not a shape.
        names_matter = names_matter and not has_post_hooks(module)
        live = torch_private.own_tensors(module)
        optional = self._apply_known_hooks(sources, prefix, saved, live)

        below: dict[str, dict[str, Any]] = {}
        children = torch_private.children(module)
        expected = expected_keys(module)
        for key, value in saved.items():
            head, _, rest = key.partition(".")
            if key in live:
                if problem := self._compare(value, live[key]):
                    yield Problem(prefix + key, problem)
            elif rest and head in children:
                below.setdefault(head, {})[rest] = value
            elif rest and torch_private.is_child_set_to_none(module, head):
                continue  # torch ignores these.
            elif names_matter and key not in expected and key not in optional:
                yield Problem(prefix + key, UNEXPECTED)
        for key in expected:
            if names_matter and key not in saved and key not in optional:
                yield Problem(prefix + key, MISSING)
        for name, child in children.items():
            yield from self.problems(child, f"{prefix}{name}.", below.get(name, {}), names_matter)

    def _apply_known_hooks(
        self, sources: set[str | None], prefix: str, saved: dict[str, Any], live: Mapping[str, Any]
    ) -> set[str]:
        """Rename keys as the hooks will, and return those that may be there or not."""
        optional = set()
        versions = self._versions.get(prefix[:-1], {})
        if _BATCH_NORM in sources and (versions.get("version") or 0) < 2:
            optional.add("num_batches_tracked")
        if _WEIGHT_NORM in sources:
            for name in [key[:-2] for key in saved if key.endswith("_g") and "." not in key]:
                if f"{name}_v" in saved and f"{name}_v" not in live:
                    saved[f"parametrizations.{name}.original0"] = saved.pop(f"{name}_g")
                    saved[f"parametrizations.{name}.original1"] = saved.pop(f"{name}_v")
        if _OLD_SPECTRAL_NORM in sources and "spectral_norm" not in versions:
            for name in [key.removesuffix("_orig") for key in live if key.endswith("_orig")]:
                optional |= {name, f"{name}_v"} if name in saved else set()
        return optional

    def _compare(self, value: Any, live: torch.Tensor) -> str | None:
        saved = value if value is live else describe_tensor(self._file, value)
        if saved is None:
            return "is no tensor in the file"
        if isinstance(saved, torch.Tensor) and is_lazy(saved):
            return None if is_lazy(live) else "was saved before it had a shape"
        if is_lazy(live):
            return None
        # Before torch 0.4 a scalar was saved with one dimension.
        if saved.shape != live.shape and not (saved.shape == (1,) and live.dim() == 0):
            return f"is {list(saved.shape)} in the file and {list(live.shape)} in the model"
        if _kind(saved) != _kind(live):
            return f"is {_kind(saved)} in the file and {_kind(live)} in the model"
        is_stored = type(saved) is StoredTensor and saved.shape == live.shape
        if is_stored and is_expanded(live) and not fits_expanded(self._file, saved, live):
            return (
                "is expanded in the model, and cannot hold the file's values, which do not repeat"
            )
        return None


def _kind(tensor: Any) -> str:
    if not isinstance(tensor, torch.Tensor):
        return "dense"
    if tensor.is_meta:
        return "without data (on the meta device)"
    if tensor.is_quantized:
        return "quantized"
    return "dense" if tensor.layout == torch.strided else str(tensor.layout).removeprefix("torch.")


def walk(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, torch.nn.Module]]:
    """Yield each module with the prefix of its keys. A shared module comes under each name."""
    yield prefix, module
    for name, child in torch_private.children(module).items():
        yield from walk(child, f"{prefix}{name}.")
