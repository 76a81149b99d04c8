"""A restart repeats `on_stage_start` and validation batches, and may leave out `on_stage_end`."""

import contextlib
import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from speechbrain.nnet import schedulers
from speechbrain.processing.features import GlobalNorm, InputNormalization

from lowmem_ckpt.brain.snapshots import NotPlainError, plain_copy, revived

_KEPT_BY_SPEECHBRAIN = {"step", "avg_train_loss", "optimizer_step"}

# The first learns unless it is among the Brain's modules, and the second always.
_STATISTICS = {
    InputNormalization: ("count", "glob_mean", "glob_std"),
    GlobalNorm: ("weight", "running_mean", "running_std"),
}


def hold_schedules(recoverables: Iterable[Any]) -> Callable[[], None]:
    """Return a function that puts learning rates and schedulers back as they are now."""
    holders: list[dict[str, Any]] = []
    for obj in recoverables:
        if isinstance(obj, torch.optim.Optimizer):
            holders += obj.param_groups
        elif _is_scheduler(obj):
            holders.append(vars(obj))
    held = [
        {k: _copied(v) for k, v in holder.items() if k not in ("params", "param_names")}
        for holder in holders
    ]

    def put_back() -> None:
        for holder, values in zip(holders, held, strict=True):
            holder.update(values)

    return put_back


def _is_scheduler(obj: object) -> bool:
    is_speechbrains = any(cls.__module__ == schedulers.__name__ for cls in type(obj).__mro__)
    return is_speechbrains or isinstance(obj, torch.optim.lr_scheduler.LRScheduler)


def _copied(value: Any) -> Any:
    return copy.copy(value) if type(value) in (list, dict) else value


def sample_weights(modules: torch.nn.Module) -> list[torch.Tensor]:
    """Return a few values of each parameter: enough to see that a hook has swapped them."""
    samples = []
    for parameter in modules.parameters():
        is_dense = type(parameter) is torch.nn.Parameter and parameter.layout is torch.strided
        if is_dense and parameter.numel() and not parameter.is_meta:
            samples.append(torch.atleast_1d(parameter.detach()[(-1,) * (parameter.ndim - 1)])[:8])
    return [sample.clone() for sample in samples]


def have_changed(modules: torch.nn.Module, before: list[torch.Tensor]) -> bool:
    now = sample_weights(modules)
    return len(now) != len(before) or not all(map(torch.equal, now, before))


class Handover:
    """The attributes that are set on the Brain while this watches, such as `train_stats`.

    Recipes read them after validation, so a run that resumes with validation needs them.
    """

    def __init__(self, brain: Any) -> None:
        self._brain, self._attributes = brain, vars(brain)
        self._names: set[str] = set()
        self._before: dict[str, tuple[Any, list[Any]]] | None = None

    def watch(self) -> None:
        self._before = {name: (v, _items(v)) for name, v in self._attributes.items()}

    def stop_watching(self) -> None:
        self._note_changes()
        self._before = None

    def values(self) -> dict[str, Any]:
        """Raise `NotPlainError`, with the attribute's name, for what cannot be stored."""
        self._note_changes()
        values = {}
        for name in sorted(self._names.intersection(self._attributes)):
            try:
                values[name] = plain_copy(self._attributes[name])
            except NotPlainError as error:
                raise NotPlainError(f"self.{name}, which holds a {error}") from None
        return values

    def restore(self, values: dict[str, Any]) -> None:
        self._names.update(values)
        self._attributes.update(revived(values, torch.device(self._brain.device)))

    def summaries(self) -> dict[str, Any]:
        """Like `values`, but leave out what cannot be stored, and batches."""
        values = {}
        for name in sorted(self._names.intersection(self._attributes)):
            with contextlib.suppress(NotPlainError):
                values[name] = plain_copy(self._attributes[name], scalars_only=True)
        return values

    def lend(self, values: dict[str, Any]) -> Callable[[], None]:
        """Restore them, and return a function that takes them back.

        A flag such as `has_switched_optimizer` would keep this process from doing the same.
        """
        before = dict(self._attributes)
        self.restore(values)
        lent = {k: v for k, v in self._attributes.items() if k in values and type(v) is not dict}

        def take_back() -> None:
            for name, value in lent.items():
                if self._attributes.get(name, self) is value:
                    del self._attributes[name]
                    if name in before:
                        self._attributes[name] = before[name]

        return take_back

    def _note_changes(self) -> None:
        if self._before is None:
            return
        for name in self._attributes.keys() - _KEPT_BY_SPEECHBRAIN:
            value = self._attributes[name]
            old, old_items = self._before.get(name, (self, []))
            if old is not value or list(map(id, old_items)) != list(map(id, _items(value))):
                self._names.add(name)


def _items(value: Any) -> list[Any]:
    return list(value.values()) if type(value) is dict else value[:] if type(value) is list else []


def hold_statistics(recoverables: Iterable[object]) -> Callable[[], None]:
    """Return a function that puts the statistics of normalizers back as they are now.

    They can learn from validation batches, which a restart gives them again.
    """
    held = [
        (module, name, _copied_statistic(getattr(module, name)))
        for obj in recoverables
        if isinstance(obj, torch.nn.Module)
        for module in obj.modules()
        for kind, names in _STATISTICS.items()
        if isinstance(module, kind)
        for name in names
    ]

    def put_back() -> None:
        for module, name, value in held:
            setattr(module, name, value)

    return put_back


def _copied_statistic(value: object) -> object:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value
