"""Which checkpoint is best, and which to keep. Pure functions of a list of checkpoints."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Protocol, TypeVar


class Listed(Protocol):
    @property
    def path(self) -> Any: ...
    @property
    def meta(self) -> Mapping[str, Any]: ...


C = TypeVar("C", bound=Listed)


@dataclass(frozen=True)
class Order:
    """By a function of the checkpoint, or by a key of its meta, which it then has to have."""

    by: Callable[[Any], Any] | str
    lowest_first: bool = False

    def applies_to(self, checkpoint: Listed) -> bool:
        return callable(self.by) or self.by in checkpoint.meta

    def value_of(self, checkpoint: Listed) -> Any:
        return self.by(checkpoint) if callable(self.by) else checkpoint.meta[self.by]

    def has_rank(self, checkpoint: Listed) -> bool:
        """Whether its value is neither NaN nor None."""
        return _is_comparable(_as_number(self.value_of(checkpoint)))


def rank(checkpoints: Iterable[C], order: Order) -> list[C]:
    """Sort from best to worst. The newer of two equals wins, and NaN or None comes last."""
    newest_first = sorted(checkpoints, key=lambda c: c.meta["unixtime"], reverse=True)
    candidates = list(filter(order.applies_to, newest_first))
    values = list(map(order.value_of, candidates))
    if not callable(order.by):
        values = _with_typed_numbers(values)
    has_numbers = any(isinstance(value, Real) and _is_comparable(value) for value in values)
    ranked, unranked = [], []
    for value, checkpoint in zip(values, candidates, strict=True):
        is_odd_one_out = has_numbers and isinstance(value, str | list | dict)
        if _is_comparable(value) and not is_odd_one_out:
            ranked.append((value, checkpoint))
        else:
            unranked.append(checkpoint)
    ranked.sort(key=lambda pair: pair[0], reverse=not order.lowest_first)
    return [checkpoint for _, checkpoint in ranked] + unranked


def _with_typed_numbers(values: list[Any]) -> list[Any]:
    """YAML takes a typed `1e-3` or `nan` for text. Among other text, such as ids, it stays so."""
    numbers = list(map(_as_number, values))
    all_parse = all(isinstance(number, Real) for number in numbers if number is not None)
    return numbers if all_parse or any(isinstance(value, Real) for value in values) else values


def _as_number(value: Any) -> Any:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return float(value)
    return value


def _is_comparable(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_comparable, value))
    return value is not None and bool(value == value)


def choose_to_delete(
    rankings: Sequence[Sequence[C]], num_to_keep: int, is_complete: Callable[[C], bool]
) -> list[C]:
    """Return those that are not among the first `num_to_keep` of any ranking.

    An incomplete checkpoint may be kept, but never in the place of a complete one.
    """
    kept = {
        checkpoint.path
        for ranking in rankings
        for checkpoint in (
            *ranking[:num_to_keep],
            *list(filter(is_complete, ranking))[:num_to_keep],
        )
    }
    return list({c.path: c for ranking in rankings for c in ranking if c.path not in kept}.values())
