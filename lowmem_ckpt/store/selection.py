"""Which checkpoint is best, and which to keep. Pure functions of a list of checkpoints."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Protocol, TypeVar


class HasMeta(Protocol):
    @property
    def meta(self) -> Mapping[str, Any]: ...


C = TypeVar("C", bound=HasMeta)


@dataclass(frozen=True)
class Order:
    """By a function of the checkpoint, or by a key of its meta, which it then has to have."""

    by: Callable[[Any], Any] | str
    lowest_first: bool = False

    def applies_to(self, checkpoint: HasMeta) -> bool:
        return callable(self.by) or self.by in checkpoint.meta

    def value_of(self, checkpoint: HasMeta) -> Any:
        if callable(self.by):
            return self.by(checkpoint)
        value = checkpoint.meta[self.by]
        if isinstance(value, str):
            # YAML takes a typed `1e-3` or `nan` for text.
            with contextlib.suppress(ValueError):
                return float(value)
        return value


def rank(checkpoints: Iterable[C], order: Order) -> list[C]:
    """Sort from best to worst. The newer of two equals wins, and NaN or None comes last."""
    newest_first = sorted(checkpoints, key=lambda c: c.meta["unixtime"], reverse=True)
    scored = [(order.value_of(c), c) for c in newest_first if order.applies_to(c)]
    has_numbers = any(isinstance(value, Real) and _is_comparable(value) for value, _ in scored)
    ranked, unranked = [], []
    for value, checkpoint in scored:
        is_odd_one_out = has_numbers and isinstance(value, str | list | dict)
        if _is_comparable(value) and not is_odd_one_out:
            ranked.append((value, checkpoint))
        else:
            unranked.append(checkpoint)
    ranked.sort(key=lambda pair: pair[0], reverse=not order.lowest_first)
    return [checkpoint for _, checkpoint in ranked] + unranked


def _is_comparable(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_comparable, value))
    return value is not None and bool(value == value)


def choose_to_delete(
    checkpoints: Sequence[C],
    orders: Iterable[Order],
    num_to_keep: int,
    is_complete: Callable[[C], bool],
) -> list[C]:
    """Keep the `num_to_keep` best of each order, and all that no order applies to.

    An incomplete checkpoint may be kept, but never in the place of a complete one.
    """
    considered: set[int] = set()
    kept: set[int] = set()
    for order in orders:
        ranked = rank(checkpoints, order)
        considered.update(map(id, ranked))
        kept.update(map(id, ranked[:num_to_keep]))
        kept.update(map(id, list(filter(is_complete, ranked))[:num_to_keep]))
    return [c for c in checkpoints if id(c) in considered and id(c) not in kept]
