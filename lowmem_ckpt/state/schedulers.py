"""Knows schedulers by sight, and the learning rates that they hold."""

import copy
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

_HOMES = ("torch.optim.lr_scheduler", "speechbrain.nnet.schedulers")
_NAME = re.compile("schedul|anneal|warmup", re.IGNORECASE)
# These return a rate, which recipes set with `update_learning_rate`. That leaves a `prev_lr`.
_ADVISORY = {"NewBobScheduler", "LinearScheduler", "StepScheduler", "ReduceLROnPlateau"}
_BASE_RATE = re.compile(r"_?((base|max|peak|init|initial|final)_lrs?|lr0|lr_initial)")
_CURRENT_RATE = re.compile(r"_?((last|current)_)?(lr|rate|learning_rate)|hyperparam_value")


def _is_a(obj: object, kind: type) -> bool:
    """`isinstance` would ask the object, which a dead `weakref.proxy` answers with an error."""
    return issubclass(type(obj), kind)


def is_scheduler(obj: object) -> bool:
    """A module is none, since a noise schedule or a scheduled loss is a part of the model."""
    if _is_a(obj, torch.nn.Module):
        return False
    return any(kind.__module__ in _HOMES for kind in type(obj).__mro__)


def may_be_scheduler(obj: object) -> bool:
    is_named_so = _NAME.search(type(obj).__name__) and not _is_a(obj, torch.nn.Module)
    return is_scheduler(obj) or bool(is_named_so)


def may_leave_no_trace(obj: object) -> bool:
    """Whether it may have moved a rate without adding a key to the optimizer's groups."""
    if _is_a(obj, torch.optim.lr_scheduler.ReduceLROnPlateau):
        return True
    if _is_a(obj, torch.optim.lr_scheduler.LRScheduler):
        return False
    return may_be_scheduler(obj) and type(obj).__name__ not in _ADVISORY


class HeldRates:
    """The rates of some schedulers before a load, which would bring back those of the saved run."""

    def __init__(self, objects: Iterable[object]) -> None:
        self._held = [
            (scheduler, name, copy.copy(value))
            for scheduler in _with_inner(filter(may_be_scheduler, objects))
            for name, value in getattr(scheduler, "__dict__", {}).items()
            if _BASE_RATE.fullmatch(name) or _CURRENT_RATE.fullmatch(name)
        ]

    def keep_bases(self) -> None:
        for scheduler, name, value in self._held:
            if _BASE_RATE.fullmatch(name):
                setattr(scheduler, name, copy.copy(value))

    def follow(self, replaced: Mapping[float, float]) -> list[tuple[str, Any]]:
        """Take over the optimizers' new rates, given by the loaded ones. Return what was set.

        SpeechBrain's schedulers do not know their optimizer, so only an equal rate links the two.
        """
        done = []
        for scheduler, name, before in self._held if replaced else ():
            loaded = getattr(scheduler, name, None)
            new: Any = None
            if not _CURRENT_RATE.fullmatch(name):
                continue
            if isinstance(loaded, list):
                new = [replaced.get(rate, rate) for rate in loaded]
            elif isinstance(before, float | int) and before in replaced.values():
                new = before
            elif isinstance(loaded, float | int):
                new = replaced.get(loaded)
            if new is not None:
                setattr(scheduler, name, new)
                done.append((name, new))
        return done


def computing_from(rate: Any, objects: Iterable[object]) -> object | None:
    """Return a scheduler that will set rates from its own copy of this one, whatever is loaded."""
    for scheduler in filter(may_be_scheduler, objects):
        for name, value in getattr(scheduler, "__dict__", {}).items():
            # `LinearScheduler` keeps a table, in single precision.
            base = value[0] if name == "value_at_epoch" and value else value
            is_base = name in ("value_at_epoch", "initial_value") or _BASE_RATE.fullmatch(name)
            are_numbers = isinstance(base, float | int) and isinstance(rate, float | int)
            if is_base and are_numbers and math.isclose(base, rate, rel_tol=1e-6):
                return scheduler
    return None


def _with_inner(schedulers: Iterable[Any]) -> Iterator[Any]:
    """`SequentialLR` and its like hold others."""
    found = list(schedulers)
    for outer in found:
        yield outer
        for value in getattr(outer, "__dict__", {}).values():
            for item in value if isinstance(value, list | tuple) else [value]:
                if is_scheduler(item) and not any(item is known for known in found):
                    found.append(item)
