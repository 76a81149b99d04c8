"""Explains why no key of a file matches a model."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from lowmem_ckpt.state.wrappers import without_wrappers

# Every `weight` of the file is paired with every `weight` of the model.
_SAMPLE = 200


def advice_on_keys(saved: Mapping[str, Any], live: Collection[str]) -> str:
    wanted = set(map(without_wrappers, live))
    for key, value in saved.items():
        inner = [without_wrappers(str(name)) for name in value] if isinstance(value, dict) else []
        nested = f'The keys that match lie under "{key}". Save that part as a file of its own.'
        if wanted.intersection(inner):
            return nested
        if inner and (advice := _advice_on_prefixes(inner, wanted)):
            return f"{nested} {advice}"
    return (
        _advice_on_prefixes([without_wrappers(key) for key in saved], wanted)
        or "No prefix would make them match. Check that this is the right file."
    )


def _advice_on_prefixes(saved: list[str], live: set[str]) -> str | None:
    theirs, ours = _best_prefixes(saved, live)
    if not (theirs or ours):
        return None
    target = f"the submodule `{ours[:-1]}`" if ours else "the model"
    for name in reversed(theirs.split(".")[:-1]):
        target = f'torch.nn.ModuleDict({{"{name}": {target}}})'
    if theirs and ours:
        change = f'with the prefix "{ours}" in place of "{theirs}"'
    else:
        change = f'with the prefix "{ours}"' if ours else f'without the prefix "{theirs}"'
    return f"The file's keys would match {change}. Load into {target}."


def _best_prefixes(saved: list[str], live: set[str]) -> tuple[str, str]:
    """Return the prefix to take from the file's keys, and the one to give them."""
    by_ending: dict[str, list[str]] = {}
    for key in sorted(live):
        for prefix, ending in _splits(key):
            by_ending.setdefault(ending, []).append(prefix)
    sample = saved[:: len(saved) // _SAMPLE + 1]
    votes = Counter(
        (theirs, ours)
        for key in sample
        for theirs, ending in _splits(key)
        for ours in by_ending.get(ending, ())
    )
    best = max(votes, key=lambda pair: (votes[pair], -len("".join(pair))), default=("", ""))
    # Any two layers have a `weight` and a `bias`, so a few matches mean nothing.
    is_convincing = 2 * votes[best] * len(saved) >= len(sample) * min(len(saved), len(live))
    return best if is_convincing or not all(best) else ("", "")


def _splits(key: str) -> Iterator[tuple[str, str]]:
    parts = key.split(".")
    for cut in range(len(parts)):
        yield "".join(f"{part}." for part in parts[:cut]), ".".join(parts[cut:])
