"""Which checkpoint is best, and which to keep. `save_and_keep_only` and `prune` both ask here."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from lowmem_ckpt import storage
from lowmem_ckpt.store.checkpoint import PREFIX
from lowmem_ckpt.store.flaws import Flaw, non_finite

# The key of the meta under which an average names its sources.
AVERAGE_OF = "average-of"


class Rankable(Protocol):
    @property
    def path(self) -> Any: ...
    @property
    def meta(self) -> Mapping[str, Any]: ...


C = TypeVar("C", bound=Rankable)
FlawsOf = Callable[[C], Sequence[Flaw]]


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


def rank(checkpoints: Iterable[C], order: Order, flaws_of: FlawsOf[C] = lambda _: ()) -> list[C]:
    """Sort from best to worst. The newer of two equals wins, and NaN or None comes last.

    Only weights that are not finite come after that, since their metrics mean nothing.
    """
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
    by_value = [checkpoint for _, checkpoint in ranked] + unranked
    return sorted(by_value, key=lambda checkpoint: bool(non_finite(flaws_of(checkpoint))))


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
    # Whether it is meant to keep the latest, which a flaw may have ranked last.
    is_by_time: bool = False


@dataclass
class Decision(Generic[C]):
    # Why each of those stays that a rule has ranked.
    reasons: dict[Path, list[str]]
    doomed: list[C]


def is_average(checkpoint: Rankable) -> bool:
    return AVERAGE_OF in checkpoint.meta


def decide(
    rules: Sequence[Rule[C]], flaws_of: FlawsOf[C] = lambda _: (), listed: Iterable[C] = ()
) -> Decision[C]:
    """A checkpoint goes if a rule ranks it and none keeps it.

    An average is a user's result. It displaces none, and goes only if nothing is to be kept.
    One with a flaw displaces only its like. `listed` may add those that no rule ranks.
    """
    reasons: dict[Path, list[str]] = {}
    for rule in (rule for rule in rules if rule.count):
        reasons.update({c.path: ["an average"] for c in rule.ranking if is_average(c)})
        ranking = [checkpoint for checkpoint in rule.ranking if not is_average(checkpoint)]
        for place, checkpoint in enumerate(ranking[: rule.count], 1):
            reasons.setdefault(checkpoint.path, []).append(f"{rule.name} {place}")
        complete = list(filter(rule.is_complete, ranking))
        for checkpoint in complete[: rule.count]:
            reasons.setdefault(checkpoint.path, ["a better one may be torn"])
        for checkpoint in [c for c in complete if not flaws_of(c)][: rule.count]:
            reasons.setdefault(checkpoint.path, ["a better one would not load"])
        # Its flaw may be in a part that does not matter, and then it holds all the progress.
        for checkpoint in filter(flaws_of, rank(ranking, LATEST)[:1] if rule.is_by_time else ()):
            reasons.setdefault(checkpoint.path, ["the latest"])
    ranked = {checkpoint.path: checkpoint for rule in rules for checkpoint in rule.ranking}
    has_flawed_successor = False
    for checkpoint in rank([c for c in (*ranked.values(), *listed) if not is_average(c)], LATEST):
        if not flaws_of(checkpoint):
            if has_flawed_successor:
                reasons.setdefault(checkpoint.path, ["the latest without a flaw"])
            break
        has_flawed_successor |= checkpoint.path in reasons or checkpoint.path not in ranked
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
