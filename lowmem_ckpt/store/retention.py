"""Which checkpoint is best, and which to keep. `save_and_keep_only` and `prune` both ask here."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from lowmem_ckpt import storage
from lowmem_ckpt.store.checkpoint import PREFIX

# The key of the meta under which an average names its sources.
AVERAGE_OF = "average-of"


class Rankable(Protocol):
    @property
    def path(self) -> Any: ...
    @property
    def meta(self) -> Mapping[str, Any]: ...


C = TypeVar("C", bound=Rankable)


@dataclass(frozen=True)
class Order:
    """By a function of the checkpoint, or by a key of its meta, which it then has to have."""

    by: Callable[[Any], Any] | str
    lowest_first: bool = False

    def applies_to(self, checkpoint: Rankable) -> bool:
        return callable(self.by) or self.by in checkpoint.meta

    def value_of(self, checkpoint: Rankable) -> Any:
        return self.by(checkpoint) if callable(self.by) else checkpoint.meta[self.by]

    def has_rank(self, checkpoint: Rankable) -> bool:
        """Whether its value is neither NaN nor None."""
        return _is_comparable(_as_number(self.value_of(checkpoint)))


LATEST = Order("unixtime")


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


@dataclass(frozen=True)
class Rule(Generic[C]):
    """Keep the first `count` of a ranking."""

    name: str
    ranking: Sequence[C]
    count: int
    # An incomplete checkpoint may be kept, but never in the place of a complete one.
    is_complete: Callable[[C], bool] = lambda checkpoint: True


@dataclass
class Decision(Generic[C]):
    # Why each of those stays that a rule has ranked.
    reasons: dict[Path, list[str]]
    doomed: list[C]


def is_average(checkpoint: Rankable) -> bool:
    return AVERAGE_OF in checkpoint.meta


def decide(rules: Sequence[Rule[C]]) -> Decision[C]:
    """A checkpoint goes if a rule ranks it and none keeps it.

    An average is a user's result. It displaces none, and goes only if nothing is to be kept.
    """
    reasons: dict[Path, list[str]] = {}
    for rule in (rule for rule in rules if rule.count):
        reasons.update({c.path: ["an average"] for c in rule.ranking if is_average(c)})
        ranking = [checkpoint for checkpoint in rule.ranking if not is_average(checkpoint)]
        for place, checkpoint in enumerate(ranking[: rule.count], 1):
            reasons.setdefault(checkpoint.path, []).append(f"{rule.name} {place}")
        for checkpoint in list(filter(rule.is_complete, ranking))[: rule.count]:
            reasons.setdefault(checkpoint.path, ["a better one may be torn"])
    ranked = {checkpoint.path: checkpoint for rule in rules for checkpoint in rule.ranking}
    return Decision(reasons, [c for path, c in ranked.items() if path not in reasons])


def spare_link_targets(doomed: Sequence[C]) -> list[C]:
    """Leave out those that a link which stays, such as `CKPT+best`, points to."""
    paths = {checkpoint.path for checkpoint in doomed}
    links = {
        root / name
        for root in {path.parent for path in paths}
        for name, listed in storage.listing(root).items()
        if listed.is_link and name.startswith(PREFIX)
    }
    targets = set(map(storage.resolve, links - paths))
    return [c for c in doomed if c.path in links or storage.resolve(c.path) not in targets]
