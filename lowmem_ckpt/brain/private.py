"""All that `Brain` reads or sets of the private state of SpeechBrain and of torch's loaders."""

from typing import Any

import torch

from lowmem_ckpt.dropin import versions

MODULE_INTERNALS = frozenset([*vars(torch.nn.Module()), "_compiled_call_impl"])
# An RNN's second list of its parameters, a scheduler's note for a warning, a pipeline's cache, and
# where an optimizer has a hook of ours for the time of a save.
DERIVED_ATTRIBUTES = frozenset([
    "_flat_weights", "_flat_weight_refs", "_opt_called", "_exec_order",
    "_optimizer_state_dict_post_hooks",
])  # fmt: skip
# The Brain's attributes that SpeechBrain or `RESUME.pt` has, or that are roots of their own.
OF_THE_LOOP = frozenset([
    "step", "optimizer_step", "avg_train_loss", "nonfinite_count", "train_sampler", "checkpointer",
    "modules", "hparams", "profiler", "training_ctx", "evaluation_ctx",
    "_lowmem_run", "_lowmem_last_record", "_lowmem_baseline", *versions.BATCH_COUNTERS,
])  # fmt: skip
_WRAPPERS = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def unwrapped(obj: Any) -> Any:
    """Without the wrappers that a run's options add. Their attributes are of one process."""
    while isinstance(obj, torch.nn.Module) and not isinstance(obj, torch.jit.ScriptModule):
        inner = obj.module if isinstance(obj, _WRAPPERS) else obj._modules.get("_orig_mod")
        if inner is None:
            break
        obj = inner
    return obj


def parts_of(module: torch.nn.Module) -> tuple[Any, Any, set[str], Any, list[Any]]:
    """Its parameters, buffers, names of buffers that are not saved, children, and hooks."""
    tables: list[Any] = [module._forward_pre_hooks, module._forward_hooks]
    tables += [module._backward_pre_hooks, module._backward_hooks]
    for parameter in module._parameters.values():
        if type(parameter) is torch.nn.Parameter:
            tables += [parameter._backward_hooks, parameter._post_accumulate_grad_hooks]
    hooks = [hook for table in tables if table for hook in table.values()]
    unsaved = module._non_persistent_buffers_set
    return module._parameters, module._buffers, unsaved, module._modules, hooks


def version_of(tensor: torch.Tensor) -> int:
    """It grows with most writes in place."""
    return 0 if torch.nn.parameter.is_lazy(tensor) or tensor.is_inference() else tensor._version


def skip_batches(loader: Any, count: int | None) -> None:
    """Have the loader's next iterator start after `count` batches, without reading those."""
    loader._speechbrain_recovery_skip_to = count


def use_up_loaded_pass(loader: Any) -> None:
    """A `StatefulDataLoader` would make one iterator for a pass that is over, and draw for it."""
    if getattr(loader, "next_iter_state", None) is not None:
        iter(loader)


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
    if isinstance(augmenter, versions.AddNoise):
        augmenter._load_noise(torch.ones(batch_size, 1), 1)
    else:
        augmenter._load_rir(torch.ones(1))
