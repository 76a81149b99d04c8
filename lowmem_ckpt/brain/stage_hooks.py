"""A restart repeats `on_stage_start` and validation batches, and may leave out `on_stage_end`."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from lowmem_ckpt.brain.attributes.values import mark_tensor
from lowmem_ckpt.brain.snapshots import NotPlainError, plain_copy, revived
from lowmem_ckpt.formats.dcp.dtensors import local_tensor

_SAMPLE_BYTES = 4096
_KEPT_BY_SPEECHBRAIN = {"step", "avg_train_loss", "optimizer_step"}


def sample_weights(modules: torch.nn.Module) -> list[str]:
    """Return a fingerprint of some values of each parameter, to see that a hook changes them."""
    samples = []
    for parameter in modules.parameters():
        with contextlib.suppress(NotPlainError):
            samples.append(mark_tensor(local_tensor(parameter), _SAMPLE_BYTES).text)
    return samples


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

    def values(self, is_saved: Callable[[str], bool]) -> dict[str, Any]:
        """Raise `NotPlainError`, with the name, for one that cannot be stored nor `is_saved`."""
        self._note_changes()
        values = {}
        for name in sorted(self._names.intersection(self._attributes)):
            try:
                values[name] = plain_copy(self._attributes[name])
            except NotPlainError:
                if not is_saved(name):
                    raise NotPlainError(name) from None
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
