"""What has changed from one checkpoint or file to another. It holds no whole tensor."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lowmem_ckpt.errors import UsageError
from lowmem_ckpt.state.keys import match_keys
from lowmem_ckpt.store.checkpoint import Entry, StoredCheckpoint
from lowmem_ckpt.streaming.stored import StoredTensor
from lowmem_ckpt.tools import choosing, contents, distances
from lowmem_ckpt.tools.contents import Contents
from lowmem_ckpt.tools.distances import Distance
from lowmem_ckpt.tools.position import position_of

Row = dict[str, Any]

_HALF_FROZEN = "it is frozen and not stored in one of the two"


@dataclass
class Diff:
    """What `diff --json` prints."""

    a: Row
    b: Row
    meta: list[Row] = field(default_factory=list)
    settings: list[Row] = field(default_factory=list)
    values: list[Row] = field(default_factory=list)
    added: list[Row] = field(default_factory=list)
    removed: list[Row] = field(default_factory=list)
    reshaped: list[Row] = field(default_factory=list)
    recast: list[Row] = field(default_factory=list)
    moved: list[Row] = field(default_factory=list)
    totals: list[Row] = field(default_factory=list)
    not_compared: list[Row] = field(default_factory=list)


class _Side:
    def __init__(self, path: Path) -> None:
        self.path = path
        is_checkpoint = not choosing.is_one_file(path) and choosing.is_one_checkpoint(path)
        self.is_one_state = not is_checkpoint
        if not is_checkpoint and (shards := contents.weights_at(path)):
            self.stored, self.entries = StoredCheckpoint(path, names=()), {"model": shards}
        else:
            self.stored, entries = choosing.entries_at(path)
            self.stored.check_meta(verify=False)
            self.entries = {name: entry.parts for name, entry in entries.items()}

    def describe(self) -> Row:
        return {"path": self.path, **vars(position_of(self.stored))}


def diff(first: Path, second: Path, only: list[str], on_progress: Callable[[int], object]) -> Diff:
    """An optimizer's state is no layer, so it is read only if `only` names it, or it is a file."""
    a, b = _Side(first), _Side(second)
    result = Diff(a.describe(), b.describe())
    if a.stored.meta and b.stored.meta:
        result.meta = list(_changes(a.stored.meta, b.stored.meta, {}))
    with_state = bool(only) or a.is_one_state or b.is_one_state
    for name, ours, theirs in _paired(a, b, only):
        if ours is None or theirs is None:
            row = {"recoverable": name, "key": None, "dtype": None, "shape": None}
            (result.added if theirs else result.removed).append(row)
            continue
        with contextlib.ExitStack() as stack:
            one, other = (contents.read(side, with_state, stack) for side in (ours, theirs))
            _compare(name, one, other, result, on_progress)
    result.moved.sort(key=_rank, reverse=True)
    return result


def _paired(
    a: _Side, b: _Side, only: list[str]
) -> list[tuple[str, list[Entry] | None, list[Entry] | None]]:
    if not (a.is_one_state or b.is_one_state):
        known = {**a.entries, **b.entries}
        choosing.require_known(only, known, f"{a.path} or {b.path}")
        return [
            (n, a.entries.get(n), b.entries.get(n)) for n in dict.fromkeys(only or sorted(known))
        ]
    whole, single = (b, a) if a.is_one_state else (a, b)
    ((stem, parts),) = single.entries.items()
    choosing.require_known(only, whole.entries, whole.path)
    likely = [name for name in (stem, "model") if name in whole.entries][:1]
    if len(names := list(dict.fromkeys(only or likely or whole.entries))) != 1:
        raise UsageError(
            f"With --only, name the one in {whole.path} to compare with {single.path}: "
            f"{', '.join(whole.entries)}."
        )
    other = whole.entries[names[0]]
    return [(names[0], parts, other) if single is a else (names[0], other, parts)]


def _compare(
    name: str, one: Contents, other: Contents, result: Diff, on_progress: Callable[[int], object]
) -> None:
    def row(key: str | None, **fields: Any) -> Row:
        return {"recoverable": name, "key": key, **fields}

    result.settings += _changes(one.settings, other.settings, {"recoverable": name})
    result.values += _changes(one.values, other.values, {"recoverable": name})
    if one.lacks_state or other.lacks_state:
        result.not_compared.append(row(None, cause="its state is read only if --only names it"))
    match = match_keys([*one.tensors, *one.frozen], [*other.tensors, *other.frozen])
    for rows, keys, side, without in (
        (result.removed, match.unused, one, other),
        (result.added, match.missing, other, one),
    ):
        # An `AdaptedModel`'s own hook leaves its frozen weights out, and does not name them.
        rows += [row(k, **_layout(side, k)) for k in keys if k in side.tensors or without.frozen]
    pairs = {}
    for old, key in match.pairs.items():
        if old in one.frozen or key in other.frozen:
            if one.frozen.get(old) != other.frozen.get(key):
                is_known = old in one.frozen and key in other.frozen
                cause = "it differs, but is frozen and not stored" if is_known else _HALF_FROZEN
                result.not_compared.append(row(key, cause=cause))
            continue
        before, after = one.tensors[old].stored, other.tensors[key].stored
        if before.dtype != after.dtype:
            result.recast.append(row(key, a=_dtype(before), b=_dtype(after)))
        if before.shape == after.shape:
            pairs[key] = one.tensors[old], other.tensors[key]
        else:
            result.reshaped.append(row(key, a=list(before.shape), b=list(after.shape)))
    found = dict(zip(pairs, distances.measure(list(pairs.values()), on_progress), strict=True))
    moved = [row(key, **_figures(d)) for key, d in found.items() if d.largest or d.non_finite]
    result.moved += moved
    total = Distance()
    # Tied weights count once.
    for distance in {id(distance): distance for distance in found.values()}.values():
        total.add(distance)
    if found:
        counts = {"tensors": len(found), "moved": len(moved)}
        result.totals.append({"recoverable": name, **counts, **_figures(total)})


def _changes(one: Mapping[Any, Any], other: Mapping[Any, Any], where: Row) -> Iterator[Row]:
    """A row lacks `a` or `b` if that side lacks the key."""
    match = match_keys(map(str, one), map(str, other))
    first, second = ({str(key): value for key, value in side.items()} for side in (one, other))
    for old, key in match.pairs.items():
        # By their text too, so that NaN equals NaN.
        if first[old] != second[key] and repr(first[old]) != repr(second[key]):
            yield {**where, "key": key, "a": first[old], "b": second[key]}
    yield from ({**where, "key": key, "a": first[key]} for key in match.unused)
    yield from ({**where, "key": key, "b": second[key]} for key in match.missing)


def _layout(side: Contents, key: str) -> Row:
    stored = side.tensors[key].stored if key in side.tensors else None
    return {"dtype": stored and _dtype(stored), "shape": stored and list(stored.shape)}


def _dtype(stored: StoredTensor) -> str:
    return str(stored.dtype).removeprefix("torch.")


def _figures(found: Distance) -> Row:
    distance, norm = math.sqrt(found.squared), math.sqrt(found.first_squared)
    return {
        "relative": distance / norm if norm else None if found.largest else 0.0,
        "distance": distance,
        "largest": found.largest,
        "non_finite": found.non_finite,
    }


def _rank(row: Row) -> tuple[bool, float, float]:
    """One that was all zeros, as a new bias is, has moved by all of its size."""
    return (
        bool(row["non_finite"]),
        1 if row["relative"] is None else row["relative"],
        row["distance"],
    )
