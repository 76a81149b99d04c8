"""Which saved key goes to which live one: wrappers, old spellings, ties and `skip=`."""

import contextlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.state.module_check import expected_keys

# What DDP and `torch.compile` put before the keys of what they wrap.
_WRAPPERS = ("module", "_orig_mod")
# SpeechBrain's own renames. This layer cannot import them, so a test compares the two.
MISSPELT = {".mutihead_attn": ".multihead_attn", ".convs_intermedite": ".convs_intermediate"}
_OLD_LAYER_NORM = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_WEIGHT_NORM = {"original0": "_g", "original1": "_v"}


# Every `weight` of the file is paired with every `weight` of the model.
_SAMPLE = 200


@dataclass(frozen=True)
class Match:
    # The live key for each saved one that has one.
    pairs: dict[str, str]
    # Saved keys that were named in `skip`, and the others that have no live one.
    skipped: list[str]
    unused: list[str]
    # Live keys that are filled under another name of their tensor, and those that nothing fills.
    tied: list[str]
    missing: list[str]


def match_keys(
    saved: Iterable[str],
    live: Iterable[str],
    *,
    skip: Collection[str] = (),
    tensor_of: Callable[[str], Hashable] | None = None,
    respells: bool = False,
) -> Match:
    """Pair equal keys, then those that differ in wrappers. `respells` tries old spellings instead.

    `tensor_of` gives equal results for live keys that are tied.

    >>> match_keys(["module.a", "b", "head.c"], ["a", "d"], skip=["head"])
    Match(pairs={'module.a': 'a'}, skipped=['head.c'], unused=['b'], tied=[], missing=['d'])
    """
    free = dict.fromkeys(live)
    pairs, skipped, others, unused = {}, [], [], []
    for key in saved:
        if is_skipped(str(key), skip):
            skipped.append(key)
        elif key in free:
            pairs[key] = key
            del free[key]
        else:
            others.append(key)
    bare = {key if respells else without_wrappers(key): key for key in free} if others else {}
    for key in others:
        names = _spellings(key) if respells else [without_wrappers(str(key))]
        if found := [name for name in names if name in bare]:
            pairs[key] = bare.pop(found[0])
            del free[pairs[key]]
        else:
            unused.append(key)
    filled = set(map(tensor_of, pairs.values())) if tensor_of and free else set()
    tied = dict.fromkeys(key for key in free if tensor_of and tensor_of(key) in filled)
    return Match(pairs, skipped, unused, list(tied), [key for key in free if key not in tied])


def without_wrappers(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def is_skipped(key: str, patterns: Collection[str]) -> bool:
    """A pattern names a key or a module, and may have the wildcards of a shell.

    >>> [is_skipped("head.0.weight", [p]) for p in ("head", "head.*", "*.weight", "hea")]
    [True, True, True, False]
    """
    return any(
        name == p or fnmatchcase(name, p) or fnmatchcase(name, p.removesuffix(".") + ".*")
        for p in patterns
        for name in (key, without_wrappers(key))
    )


def corrected(key: str) -> str:
    """Return a key as SpeechBrain renames it in each load."""
    for old, new in MISSPELT.items():
        key = key.replace(old, new)
    return key


def _spellings(key: str) -> Iterator[str]:
    """Yield what SpeechBrain, transformers 4 and torch's two `weight_norm`s may call a key."""
    key = corrected(key)
    for old, new in _OLD_LAYER_NORM.items():
        key = key.replace(old, new)
    yield key
    *path, leaf = key.split(".")
    for original, suffix in _WEIGHT_NORM.items():
        if leaf.endswith(suffix):
            yield ".".join([*path, "parametrizations", leaf.removesuffix(suffix), original])
        if leaf == original and path[-2:-1] == ["parametrizations"]:
            yield ".".join([*path[:-2], path[-1] + suffix])


def fit_wrappers(
    saved: Mapping[str, Any], module: torch.nn.Module, hooked: Collection[torch.nn.Module]
) -> OrderedDict[str, Any]:
    """Copy a state dict, with wrapper names fitted to `module`, down to those that are `hooked`.

    A user's hook may look for those names itself, so it gets the keys as they were saved.
    """
    metadata = torch_private.get_metadata(saved)
    renamed = {}
    if _involves_wrappers(saved, module):
        renamed = _renames(saved, module, hooked)
        if metadata is not None:
            # A wrapper comes before what it wraps, so the inner entry wins.
            paths = {
                path: _follow(path.split(".") if path else [], module, ()) for path in metadata
            }
            metadata = {**metadata, **{paths[path]: metadata[path] for path in metadata}}
    fitted = OrderedDict((renamed.get(key, key), value) for key, value in saved.items())
    if metadata is not None:
        torch_private.set_metadata(fitted, metadata)
    return fitted


@contextlib.contextmanager
def fitting_after_hooks(hooked: Collection[torch.nn.Module]) -> Iterator[None]:
    def fit(module: torch.nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        keys = [key[len(prefix) :] for key in state_dict if key.startswith(prefix)]
        if _involves_wrappers(keys, module):
            with torch_private.outside_modes():
                renamed = _renames(keys, module, set(hooked) - {module})
            moved = {prefix + new: state_dict.pop(prefix + key) for key, new in renamed.items()}
            state_dict.update(moved)

    with contextlib.ExitStack() as stack:
        for module in hooked:
            stack.enter_context(torch_private.add_module_pre_hook(module, fit))
        yield


def _involves_wrappers(keys: Iterable[str], module: torch.nn.Module) -> bool:
    paths = "".join([*keys, *(path + "." for path, _ in module.named_modules())])
    return any(f"{wrapper}." in paths for wrapper in _WRAPPERS)


def _renames(
    keys: Collection[str], module: torch.nn.Module, stops: Collection[torch.nn.Module]
) -> dict[str, str]:
    renamed = {}
    for key in keys:
        *path, leaf = key.split(".")
        if (fitted := _follow(path, module, stops, leaf)) != key:
            renamed[key] = fitted
    if not renamed:
        return {}
    uses = Counter(renamed.get(key, key) for key in keys)
    return {key: new for key, new in renamed.items() if uses[new] == 1}


def _follow(
    path: list[str],
    module: torch.nn.Module,
    stops: Collection[torch.nn.Module],
    leaf: str | None = None,
) -> str:
    """Walk down the live module along a saved path, and return the path that was taken."""
    taken: list[str] = []
    while module not in stops:
        children = torch_private.children(module)
        wrapped = next((name for name in _WRAPPERS if name in children), None)
        if path and path[0] in children:
            step, path = path[0], path[1:]
        elif path and path[0] in _WRAPPERS:
            path = path[1:]
            continue
        elif wrapped and (path or leaf not in expected_keys(module)):
            step = wrapped
        else:
            break
        taken.append(step)
        module = children[step]
    return ".".join([*taken, *path] if leaf is None else [*taken, *path, leaf])


def advice_on_keys(saved: Mapping[str, Any], live: Collection[str]) -> str:
    """Explain why no key of a file matches a model."""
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
