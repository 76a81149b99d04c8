"""All that `Brain` reads or sets of the private state of SpeechBrain and of torch's loaders."""

from typing import Any

import torch
from speechbrain.augment.time_domain import AddNoise


def skip_batches(loader: Any, count: int | None) -> None:
    """Have the loader's next iterator start after `count` batches, without reading those."""
    loader._speechbrain_recovery_skip_to = count


def batches_taken(iterator: Any) -> int:
    return iterator._num_yielded


def has_persistent_workers(loader: Any) -> bool:
    """Whether they are running already."""
    return getattr(loader, "_iterator", None) is not None


def batch_plan(sampler: Any) -> list[list[int]]:
    """The batches that a `DynamicBatchSampler` will yield next."""
    return sampler._batches


def batch_settings(sampler: Any) -> str:
    """What a `DynamicBatchSampler` makes its plan from."""
    names = ("_max_batch_length", "_bucket_lens", "_batch_ordering", "_shuffle_ex", "_seed")
    return str([len(sampler._ex_lengths), *(getattr(sampler, name) for name in names)])


def set_batch_plan(sampler: Any, batches: list[list[int]]) -> None:
    sampler._batches = batches


def open_sound_loader(augmenter: Any, batch_size: int) -> None:
    """`AddNoise` and `AddReverb` make their loader when they are first used."""
    if isinstance(augmenter, AddNoise):
        augmenter._load_noise(torch.ones(batch_size, 1), 1)
    else:
        augmenter._load_rir(torch.ones(1))
