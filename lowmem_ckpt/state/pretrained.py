"""Fills a model from a file or a folder, creating its weights where they will live."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from lowmem_ckpt import background, interrupts, torch_private
from lowmem_ckpt.collector import collector_paused
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.state import hub_models
from lowmem_ckpt.state.creation import created
from lowmem_ckpt.state.device_maps import DeviceMap, Layout
from lowmem_ckpt.state.mismatch import as_mismatch, is_torch_complaint, mismatch
from lowmem_ckpt.state.model_files import ModelFiles, open_model_files
from lowmem_ckpt.state.model_fit import COUNTER, GIVE_VALUES, REBUILD, STAYS_ON_META, Fit
from lowmem_ckpt.state.model_names import Names
from lowmem_ckpt.state.modules import stream_into
from lowmem_ckpt.state.weights import Weight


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
) -> UnmatchedKeys:
    """Fill `model` from a file, a checkpoint folder or a Hugging Face folder.

    Weights on `meta` are created once, on their device and in the model's dtype. The others are
    overwritten in place. Beyond the weights, the host needs at most 64 MiB.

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
    background.wait()
    with collector_paused(), contextlib.ExitStack() as stack:
        names = Names(model)
        children = torch_private.children(model)
        files = open_model_files(Path(path).expanduser(), names.rate, children, stack)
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
    open_keys = set(hub_models.unexcused_missing(model, absent)) - fit.settled - set(fit.missing)
    files.index = fit.saved
    files.index.update({key: tensors[key] for key in absent if key not in open_keys})
    try:
        result = stream_into(cast(TensorFile, files), model, strict)
    except RuntimeError as error:
        if not is_torch_complaint(error):
            raise
        raise as_mismatch(files.path, title, error, REBUILD) from None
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
