"""The drop-in `average_checkpoints`."""

import inspect
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from speechbrain.utils import checkpoints
from speechbrain.utils.checkpoints import Checkpoint

from lowmem_ckpt import background
from lowmem_ckpt.cleanup import collector_paused
from lowmem_ckpt.dropin import devices, torch_load, versions
from lowmem_ckpt.dropin.paths import checkpoint_at, is_path
from lowmem_ckpt.dropin.ranks import guarded
from lowmem_ckpt.errors import AnyPath, CheckpointError
from lowmem_ckpt.state import frozen
from lowmem_ckpt.store.checkpoint import SUFFIX, Entry
from lowmem_ckpt.store.flaws import non_finite
from lowmem_ckpt.store.mirror.view import reading_buckets
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.tools import means

logger = logging.getLogger(__name__)

_TORCH_LOAD = torch.load
_SPEECHBRAIN_AVERAGER = checkpoints.average_state_dicts


@guarded
def average_checkpoints(
    checkpoint_list: Iterable[Checkpoint | AnyPath],
    recoverable_name: str,
    parameter_loader: Callable[..., Any] = _TORCH_LOAD,
    averager: Callable[[Iterator[Any]], Any] = _SPEECHBRAIN_AVERAGER,
    device: Any = devices.NO_DEVICE,
) -> Any:
    """Return the mean of one recoverable's state over some checkpoints, on the CPU.

    With the default loader and averager, this needs its result and at most 64 MiB, for any number
    of checkpoints. Each tensor keeps its dtype. Other values are those of the first checkpoint.
    One whose save has found NaN weights is left out with a warning, unless all are like that.

    Arguments
    ---------
    checkpoint_list : list
        Checkpoints, or the paths of their folders.
    parameter_loader : function
        Takes a path and, if it accepts that, `map_location="cpu"`. Returns a state.
    averager : function
        Takes an iterator over the states, and returns the result.
    device
        From SpeechBrain 0.5. It is ignored, since the average would be a second copy there.

    Example
    -------
    >>> model = torch.nn.Linear(1, 1, bias=False)
    >>> checkpointer = checkpoints.Checkpointer(getfixture("tmp_path"), {"model": model})
    >>> for value in (1.0, 2.0, 6.0):
    ...     model.weight.data[:] = value
    ...     _ = checkpointer.save_checkpoint()
    >>> average_checkpoints(checkpointer.find_checkpoints(), "model")["weight"]
    tensor([[3.]])
    """
    devices.warn_if_ignored(device, "average_checkpoints")
    background.wait()
    if is_path(checkpoint_list):
        raise TypeError(f"checkpoint_list must be a list, and not the one path {checkpoint_list}")
    given = list(checkpoint_list)
    with reading_buckets(given):
        paths = _finite([_file_of(checkpoint, recoverable_name) for checkpoint in given])
        return _average(paths, parameter_loader, averager)


def _average(
    paths: list[Any], parameter_loader: Callable[..., Any], averager: Callable[[Iterator[Any]], Any]
) -> Any:
    is_default_loader = parameter_loader in (_TORCH_LOAD, torch.load)
    is_default_averager = averager is _SPEECHBRAIN_AVERAGER
    if is_default_averager and not paths:
        raise ValueError("No state dicts to average.")

    def average(files: list[Any]) -> tuple[Any, frozen.Fingerprints]:
        if is_default_loader and is_default_averager:
            with collector_paused():
                result = means.load_average(list(map(Entry.at, files)), versions.rename_old_keys)
            return result, frozen.left_out(result)
        states = _States(files, _load if is_default_loader else _onto_cpu(parameter_loader))
        if is_default_averager:
            return means.average_loaded(states, files), states.left_out
        return averager(states), states.left_out

    result, absent = average(paths)
    if not (absent and isinstance(result, dict)):
        return result
    if rests := means.rests_of(list(map(Entry.at, paths))):
        result.update(average([rest.path for rest in rests])[0])
    return frozen.completed(result, absent)


class _States(Iterator[Any]):
    """Loads one state after another, and keeps none."""

    def __init__(self, paths: list[Any], load: Callable[[Any], Any]) -> None:
        self._paths = paths
        self._remaining = enumerate(paths)
        self._load = load
        self._align = means.KeyAligner(versions.rename_old_keys)
        self.left_out: frozen.Fingerprints = {}

    def __next__(self) -> Any:
        number, path = next(self._remaining)
        state = self._align(self._load(path))
        if number == 0:
            self.left_out = frozen.left_out(state)
        means.require_same_base(self.left_out, frozen.left_out(state), self._paths[0], path)
        return state


def _file_of(given: Any, name: str) -> Any:
    checkpoint = checkpoint_at(given) if is_path(given) else given
    if name not in checkpoint.paramfiles:
        raise CheckpointError(
            f"{checkpoint.path} has no {name}{SUFFIX} to average. Its recoverables are "
            f"{sorted(checkpoint.paramfiles)}."
        )
    return checkpoint.paramfiles[name]


def _finite(paths: list[Any]) -> list[Any]:
    found = [non_finite(Entry.at(path).flaws) if isinstance(path, Path) else [] for path in paths]
    finite = [path for path, flaws in zip(paths, found, strict=True) if not flaws]
    outcome = "It is left out of the average." if finite else "The average is spoilt too."
    for path, flaws in zip(paths, found, strict=True):
        for flaw in flaws:
            logger.warning("%s/%s. %s", path.parent, flaw, outcome)
    return finite or paths


def _load(path: Path) -> Any:
    with Entry.at(path).open(StreamOptions()) as file:
        return file.load(file.index)


def _onto_cpu(loader: Callable[..., Any]) -> Callable[[Any], Any]:
    # SpeechBrain documents a loader of one argument, and passes two.
    options = {"map_location": "cpu"}
    try:
        inspect.signature(loader).bind("path", **options)
    except TypeError:
        options = {}
    except ValueError:
        pass  # It has no signature.

    def load(path: Any) -> Any:
        # What the user has put into a `Checkpoint` may mean anything to the user's loader.
        if isinstance(path, Path):
            Entry.at(path).check(StreamOptions())
        with torch_load.without_code(StreamOptions()):
            return loader(path, **options)

    return load
