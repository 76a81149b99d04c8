"""All that differs between SpeechBrain 0.5.16, 1.0.x and 1.1.

The installed code is asked, and not its number, since many users run a checkout between releases.
"""

import contextlib
import functools
import importlib
import inspect
import os
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.distributed as dist
from speechbrain import core
from speechbrain.utils import checkpoints, distributed, parameter_transfer

from lowmem_ckpt import cleanup

# 0.5 hands `device` from a recipe's call down to every load hook.
PASSES_DEVICE = "device" in inspect.signature(checkpoints.Checkpointer.load_checkpoint).parameters
# A folder before 1.0.2, which takes no None.
DEFAULT_COLLECT_IN = (
    inspect.signature(parameter_transfer.Pretrainer).parameters["collect_in"].default
)
STOCK_SAVE_HOOKS = [
    hook for name, hook in vars(checkpoints).items() if name.startswith("torch_save")
]


def rename_old_keys(state_dict: Any) -> Any:
    """In place. Before 1.0.1 SpeechBrain's layers still have the misspelt names themselves."""
    rename = getattr(checkpoints, "hook_on_loading_state_dict_checkpoint", None)
    return rename(state_dict) if rename else state_dict


def renamed(path: str) -> str:
    """Return what the installed version calls a part of a layer."""
    for old, new in getattr(checkpoints, "KEYS_MAPPING", {}).items():
        path = path.replace(old, new)
    return path


def _class(name: str, *modules: str) -> Any:
    """Return it from the first of SpeechBrain's modules that has it, or one with no instances."""
    for module in modules:
        with contextlib.suppress(ModuleNotFoundError, AttributeError):
            return getattr(importlib.import_module(f"speechbrain.{module}"), name)
    return type(name, (), {})


AdaptedModel = _class("AdaptedModel", "nnet.adapters")
AddNoise = _class("AddNoise", "augment.time_domain", "processing.speech_augmentation")
AddReverb = _class("AddReverb", "augment.time_domain", "processing.speech_augmentation")
FastDropChunk = _class("FastDropChunk", "augment.time_domain")
SpectrogramDrop = _class("SpectrogramDrop", "augment.freq_domain")


# The training loop.

# These count the batches of an epoch, besides `step`. 0.5 counts those whose loss was finite.
BATCH_COUNTERS = ("valid_step",) if "valid_step" in core.Brain._fit_train.__code__.co_names else ()

# 0.5 keeps them in a local variable.
_RUN_OPTIONS_OF_0_5 = """
    auto_mix_prec bfloat16_mix_prec ckpt_interval_minutes ckpt_interval_steps compile compile_mode
    compile_module_keys compile_using_dynamic_shape_tracing compile_using_fullgraph
    data_parallel_backend debug debug_batches debug_epochs debug_persistently device
    distributed_backend find_unused_parameters grad_accumulation_factor jit jit_module_keys
    max_grad_norm nonfinite_patience noprogressbar optimizer_step_limit remove_vector_weight_decay
    test_only tqdm_barcolor tqdm_colored_bar
"""


@functools.cache
def run_options() -> frozenset[str]:
    """The attributes that a Brain takes from the command line."""
    if hasattr(core, "RunOptions"):
        return frozenset(core.RunOptions().as_dict())
    return frozenset(getattr(core, "run_opt_defaults", _RUN_OPTIONS_OF_0_5.split()))


def is_inside_accumulation(brain: Any) -> bool:
    """A recipe's own `fit_batch` leaves the other counters at 0, and goes by `step`."""
    count = next(filter(None, (getattr(brain, name) for name in BATCH_COUNTERS)), brain.step)
    return bool(count % brain.grad_accumulation_factor)


# Ranks.

_MAIN_PROCESS_ONLY = distributed.main_process_only(print).__code__
_RUN_ON_MAIN = distributed.run_on_main.__code__
_COUNTS_ITS_CALLS = hasattr(distributed, "MAIN_PROC_ONLY")
# While one of these is above 0, SpeechBrain skips its collectives. 0.5 has none, so we keep one.
_counters = distributed if _COUNTS_ITS_CALLS else types.SimpleNamespace(MAIN_PROC_ONLY=0)
_COUNTERS = [name for name in ("MAIN_PROC_ONLY", "NODE_ONCE_ONLY") if hasattr(_counters, name)]
# Deleting takes no collective in 0.5, so a recipe may do it on one rank.
DELETES_ALONE = not hasattr(checkpoints, "ddp_barrier")


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_in_environment() -> int | None:
    """It is known even before the process group exists."""
    return _number_in("RANK", "LOCAL_RANK", "SLURM_PROCID", "JSM_NAMESPACE_RANK")


def local_rank() -> int | None:
    return _number_in("LOCAL_RANK")


def _number_in(*variables: str) -> int | None:
    return next((int(value) for value in map(os.environ.get, variables) if value), None)


def if_main_process() -> bool:
    """Up to 1.0.0, SpeechBrain's function of this name is true on the first rank of each node."""
    return distributed.if_main_process() and not (has_group() and dist.get_rank())


def is_main_only_in_name(hook: object) -> bool:
    """Whether `hook` is meant for the main process alone, and would still run on this one."""
    is_wrapped = getattr(hook, "__code__", None) is _MAIN_PROCESS_ONLY
    return is_wrapped and distributed.if_main_process() and not if_main_process()


def is_alone() -> bool:
    """Whether there is no group, or the other ranks do not run this code."""
    if not has_group() or any(getattr(_counters, name) for name in _COUNTERS):
        return True
    callers = () if _COUNTS_ITS_CALLS else traceback.walk_stack(None)
    return any(frame.f_code in (_MAIN_PROCESS_ONLY, _RUN_ON_MAIN) for frame, _ in callers)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Inside, neither our collectives nor SpeechBrain's wait for the other ranks."""
    with cleanup.setting(_counters, "MAIN_PROC_ONLY", _counters.MAIN_PROC_ONLY + 1):
        yield


def keep_counters() -> Callable[[], None]:
    """Return what puts them back. Before 1.0.2, any error in a hook leaves them raised."""
    counts = {name: getattr(_counters, name) for name in _COUNTERS}
    return lambda: vars(_counters).update(counts)


def make_up_collectives(codes: Sequence[types.CodeType]) -> bool:
    """SpeechBrain's main-only wrappers end in collectives, which an exception skips.

    `codes` are those of its traceback. Return whether it has passed through such a wrapper.
    """
    if _MAIN_PROCESS_ONLY not in codes:
        return False
    position = codes.index(_MAIN_PROCESS_ONLY)
    if "ddp_broadcast" in _MAIN_PROCESS_ONLY.co_names:  # From 1.1 on.
        if distributed.ddp_broadcast.__code__ in codes[position + 1 : position + 2]:
            return True
        distributed.ddp_broadcast(None)
    # 0.5 calls the function itself, and reaches its barrier in any case.
    if _COUNTS_ITS_CALLS and codes[position - 1] is _RUN_ON_MAIN:
        distributed.ddp_barrier()
    return True
