"""Objects whose state steers training, though no checkpointer saves it."""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from speechbrain.augment.freq_domain import SpectrogramDrop
from speechbrain.augment.time_domain import AddNoise, AddReverb, FastDropChunk
from speechbrain.dataio.sampler import DynamicBatchSampler
from speechbrain.processing.features import GlobalNorm
from speechbrain.utils.epoch_loop import EpochCounterWithStopper
from torch.utils.data import Sampler

from lowmem_ckpt.recipe.training import generators, plain, private

_MASK_ROWS_AT_ONCE = 32


@dataclass(frozen=True)
class Kind:
    name: str
    types: Any
    # None where there is nothing to save.
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]
    # Whether the order of batches can depend on it.
    orders_batches: bool = False


def kind_of(obj: object) -> Kind | None:
    return next((kind for kind in _KINDS if isinstance(obj, kind.types)), None)


def _sampler_epoch(sampler: Any) -> int | None:
    epoch = getattr(sampler, "epoch", None)
    return epoch if type(epoch) is int and hasattr(sampler, "set_epoch") else None


def _set_sampler_epoch(sampler: Any, epoch: int) -> None:
    if _sampler_epoch(sampler) not in (None, epoch):
        sampler.set_epoch(epoch)


def _batch_plan(sampler: Any) -> dict[str, Any]:
    """Unless it is given the epoch, this sampler permutes the order that it had before."""
    batches = private.batch_plan(sampler)
    return {
        "settings": private.batch_settings(sampler),
        "sizes": torch.from_numpy(np.fromiter(map(len, batches), np.int32)),
        "indices": torch.from_numpy(np.fromiter(itertools.chain(*batches), np.int32)),
    }


def _set_batch_plan(sampler: Any, state: dict[str, Any]) -> None:
    # A run that ran out of memory is resumed with smaller batches, and must get those.
    if state["settings"] == private.batch_settings(sampler):
        indices = iter(state["indices"].tolist())
        batches = [list(itertools.islice(indices, size)) for size in state["sizes"].tolist()]
        private.set_batch_plan(sampler, batches)


def _iterator_name(augmenter: Any) -> str:
    return "noise_data" if isinstance(augmenter, AddNoise) else "rir_data"


def _sound_position(augmenter: Any) -> dict[str, int] | None:
    if not hasattr(augmenter, "data_loader"):
        return None
    taken = private.batches_taken(getattr(augmenter, _iterator_name(augmenter)))
    return {"batch_size": augmenter.data_loader.batch_size, "taken": taken}


def _set_sound_position(augmenter: Any, state: dict[str, int]) -> None:
    if augmenter.csv_file is None:
        return
    if not hasattr(augmenter, "data_loader"):
        private.open_sound_loader(augmenter, state["batch_size"])
    private.skip_batches(augmenter.data_loader, state["taken"])
    setattr(augmenter, _iterator_name(augmenter), iter(augmenter.data_loader))


def _masks(augmenter: Any) -> dict[str, Any] | None:
    """Its masks take 64 MB for each second of sound, so keep only where they switch."""
    if augmenter.first:
        return None
    masks, edges = augmenter.dropped_masks, []
    for row in range(0, len(masks), _MASK_ROWS_AT_ONCE):
        part = masks[row : row + _MASK_ROWS_AT_ONCE]
        found = torch.diff(part, prepend=torch.ones_like(part[:, :1])).nonzero().cpu()
        found[:, 0] += row
        edges.append(found)
    return {"shape": list(masks.shape), "edges": torch.cat(edges), "on_cpu": masks.is_cpu}


def _set_masks(augmenter: Any, state: dict[str, Any]) -> None:
    device = None if state["on_cpu"] else torch.accelerator.current_accelerator()
    # Deterministic algorithms rule out CUDA's cumsum of floats. An overflow keeps the parity.
    masks = torch.zeros(state["shape"], dtype=torch.uint8, device=device or "cpu")
    masks[state["edges"].unbind(1)] = 1
    augmenter.dropped_masks = masks.cumsum_(1).add_(1).remainder_(2).to(torch.get_default_dtype())
    augmenter.sig_len, augmenter.first = masks.shape[1], False


def _set_replacement(augmenter: Any, replace: str) -> None:
    # It draws this once, and keeps it.
    if augmenter.replace == "random_selection":
        augmenter.replace = replace


def _set_step_count(normalizer: Any, count: int) -> None:
    normalizer.step_count = count


def _stopper(counter: Any) -> dict[str, Any]:
    names = ("best_limit", "best_score", "should_stop", "limit_to_stop")
    state = {name: getattr(counter, name) for name in names}
    # NumPy's arrays and torch's subclasses have no plain form, but hold a single number here.
    return {
        name: plain.copy_of(value if type(value) is torch.Tensor else np.asarray(value).item())
        for name, value in state.items()
    }


def _set_stopper(counter: Any, state: dict[str, Any]) -> None:
    counter.best_limit, counter.best_score = state["best_limit"], state["best_score"]
    # More patience lets a run go on that had stopped.
    counter.should_stop = state["should_stop"] and counter.limit_to_stop <= state["limit_to_stop"]


def _python_state(generator: Any) -> torch.Tensor | None:
    has_state = not isinstance(generator, random.SystemRandom)
    return generators.python_state(generator) if has_state else None


def _torch_state(generator: Any) -> dict[str, Any]:
    return {"device": generator.device.type, "state": generator.get_state()}


def _set_torch_state(generator: Any, state: dict[str, Any]) -> None:
    if generator.device.type == state["device"]:
        generator.set_state(state["state"])


def _set_scaler(scaler: Any, state: dict[str, Any]) -> None:
    scaler.load_state_dict(state)


_NUMPY = (np.random.Generator, np.random.RandomState)
# The names are stored. The first kind that matches counts.
_KINDS = [
    Kind("torch", torch.Generator, _torch_state, _set_torch_state, True),
    Kind("python", random.Random, _python_state, generators.set_python_state, True),
    Kind("numpy", _NUMPY, generators.numpy_state, generators.set_numpy_state, True),
    Kind("batches", DynamicBatchSampler, _batch_plan, _set_batch_plan, True),
    Kind("epoch", Sampler, _sampler_epoch, _set_sampler_epoch, True),
    Kind("sounds", (AddNoise, AddReverb), _sound_position, _set_sound_position),
    Kind("masks", FastDropChunk, _masks, _set_masks),
    Kind("replace", SpectrogramDrop, lambda augmenter: augmenter.replace, _set_replacement),
    Kind("steps", GlobalNorm, lambda normalizer: normalizer.step_count, _set_step_count),
    Kind("stopper", EpochCounterWithStopper, _stopper, _set_stopper),
    Kind("scaler", torch.GradScaler, lambda scaler: scaler.state_dict() or None, _set_scaler),
]
