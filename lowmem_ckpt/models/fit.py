"""Pairs a file's keys with a model's tensors, and finds what does not fit. Nothing changes."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, cast

import torch
from torch.nn.parameter import is_lazy

from lowmem_ckpt import torch_private
from lowmem_ckpt.errors import CheckpointMismatchError, conclude
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.formats.tree import as_stored_tensor
from lowmem_ckpt.interrupts import UNCHANGED
from lowmem_ckpt.models import hub
from lowmem_ckpt.models.files import ModelFiles
from lowmem_ckpt.models.weights import (
    Weight,
    extent,
    find_weights,
    has_plain_storage,
    named_tensors,
)
from lowmem_ckpt.state import frozen, quantized
from lowmem_ckpt.state.keys import advice_on_keys, fit_wrappers, match_keys
from lowmem_ckpt.state.mismatch import mismatch
from lowmem_ckpt.state.module_check import (
    MISSING,
    UNEXPECTED,
    Problem,
    expected_keys,
    find_problems,
    has_own_loader,
    has_unknown_hooks,
    quantization_problems,
    walk,
)
from lowmem_ckpt.state.shared_memory import are_equal
from lowmem_ckpt.streaming.plan import expanded_dims
from lowmem_ckpt.streaming.stored import StoredTensor, is_dense

REBUILD = "Build the model as it was when it was saved."
STAYS_ON_META = "would stay on the meta device"
GIVE_VALUES = (
    "Give them values first. Under accelerate's init_empty_weights(), unlike under "
    'torch.device("meta"), buffers and plain tensors keep theirs.'
)
# BatchNorm starts counting anew where a file has none.
COUNTER = "num_batches_tracked"

_NO_TENSORS = frozenset([type(None), bool, int, float, str, tuple, list, set, dict, OrderedDict])


class Names:
    """The names that a model has, and those that files may have for them."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.tensors = named_tensors(model)
        modules = dict(walk(model))
        self.expected = {at + key: None for at in modules for key in expected_keys(modules[at])}
        hooked = {prefix: module for prefix, module in modules.items() if has_unknown_hooks(module)}
        if has_own_loader(model, torch.nn.Module):
            hooked[""] = model
        self._hooked = set(hooked.values())
        self._hooked_prefixes = tuple(hooked)

    def is_up_to_hooks(self, key: str) -> bool:
        """Whether a user's code sees this key first, and may rename or resize it."""
        return key.startswith(self._hooked_prefixes)

    def fit(self, saved: Any) -> tuple[OrderedDict[str, Any], list[str]]:
        """Rename a state dict's keys. Also list those that transformers would have to convert."""
        fitted = fit_wrappers(saved, self.model, self._hooked)
        metadata = torch_private.get_metadata(fitted)
        live = self.expected | self.tensors
        names, converted = hub.current_names(self.model, fitted, live)
        strays = [k for k, name in names.items() if name not in live and not self.is_up_to_hooks(k)]
        if strays:
            pairs = match_keys(strays, live, respells=True).pairs
            names.update({key: pairs.get(key, key) for key in strays})
        uses = Counter(names.values())
        renamed = OrderedDict((n if uses[n] == 1 else k, fitted[k]) for k, n in names.items())
        if metadata is not None:
            torch_private.set_metadata(renamed, metadata)
            # `state_dict()` made this file, so what has the model's name has its layout too.
            converted = [key for key in converted if key not in live]
        return renamed, converted

    def rate(self, files: ModelFiles) -> tuple[float, float]:
        saved, _ = self.fit(files.index)
        found = len(self.expected.keys() & files.left_out.keys())
        for key in self.expected.keys() & saved.keys():
            stored, tensor = as_stored_tensor(saved[key]), self.tensors.get(key)
            found += not stored or tensor is None or is_lazy(tensor) or stored.shape == tensor.shape
        return found / max(1, len(self.expected)), found / max(1, len(saved) + len(files.left_out))


class Fit:
    """Raises unless the files fit. Afterwards their index has the model's own names."""

    def __init__(self, names: Names, files: ModelFiles, strict: bool) -> None:
        self._names, self._files, self._model = names, files, names.model
        self._ties = hub.declared_ties(self._model)
        self.saved, converted = names.fit(files.index)
        if converted:
            raise self.mismatch(
                [Problem(key, "has to be merged, split or permuted") for key in converted],
                "Load it with from_pretrained, and save its state_dict().",
            )
        # Buffers that the model does not save, but an older version of it did.
        self.unsaved: dict[str, StoredTensor] = {}
        self._drop_stale_keys()
        # The names that keep their values, or get them through a tie.
        self.settled = self._check_frozen()
        absent = {key for key in names.expected if key not in self.saved}
        self.weights = [
            part
            for weight in find_weights(self._model, names.tensors, absent)
            for part in self._share_saved_values(weight)
        ]
        self.missing, self.unexpected = self._check_names_and_shapes(strict)
        self._check_meta()

    def mismatch(self, problems: list[Any], advice: str) -> CheckpointMismatchError:
        name = type(self._model).__name__
        return conclude(mismatch(self._files.path, name, problems, advice), UNCHANGED)

    def has_values(self, weight: Weight) -> bool:
        """Whether the files fill a weight under one of its names."""
        return any(name in self.saved or name in self.unsaved for name in weight.tensors)

    def _drop_stale_keys(self) -> None:
        tensors = self._names.tensors
        strays = [key for key in self.saved if key not in self._names.expected]
        unexcused = set(hub.unexcused_unexpected(self._model, strays))
        for key in strays:
            if key in tensors and not self._names.is_up_to_hooks(key):
                stored = as_stored_tensor(self.saved.pop(key))
                if stored and tensors[key].is_meta and stored.shape == tensors[key].shape:
                    self.unsaved[key] = stored
            elif key not in unexcused:
                del self.saved[key]

    def _check_frozen(self) -> set[str]:
        if not (absent := self._files.left_out):
            return set()
        live = frozen.counterparts(self._model, absent)
        found = frozen.fingerprints(live)
        text = 'was not saved (frozen="skip"), and the model does not have the same values'
        if problems := [Problem(key, text) for key in absent if found.get(key) != absent[key]]:
            raise self.mismatch(problems, "Load the frozen weights first.")
        kept = set(map(id, live.values()))
        return {name for name, tensor in self._names.tensors.items() if id(tensor) in kept}

    def _share_saved_values(self, weight: Weight) -> list[Weight]:
        """Give each name of a tied weight the value that one of them was saved under."""
        if len(weight.tensors) == 1:
            return [weight]
        parts, views = [weight], weight.views()
        for view in views:
            present = [name for name in view if as_stored_tensor(self.saved.get(name))]
            # If they are parted, the absent names must go with the source of the tie.
            present.sort(key=self._ties.__contains__)
            for name in present[1:]:
                # Any other tie stays, as in torch, and the load warns of it.
                if name in self._ties and not self._are_equal(
                    self.saved[present[0]], self.saved[name]
                ):
                    parts.append(self._untie(weight, name))
            if not present:
                continue
            for name in view:
                if name in self._names.expected:
                    self.saved.setdefault(name, self.saved[present[0]])
            tensor = weight.tensors[present[0]]
            # One view, such as the transpose of another, may cover all the memory.
            if len(views) > 1 and is_dense(tensor) and extent(tensor) == weight.extent():
                self.settled.update(weight.tensors.keys() - self.saved.keys())
        return parts

    def _untie(self, weight: Weight, name: str) -> Weight:
        """transformers ties some heads that were trained apart, and parts them when it loads."""
        tied = weight.tensors.pop(name)
        empty = torch.empty_like(tied, device="meta")
        return Weight({name: torch.nn.Parameter(empty, tied.requires_grad)})

    def _are_equal(self, one: Any, other: Any) -> bool:
        first, second = (cast(StoredTensor, as_stored_tensor(value)) for value in (one, other))
        # A wrong shape is reported as such.
        return first.shape != second.shape or are_equal(
            cast(TensorFile, self._files), first, second
        )

    def _check_names_and_shapes(self, strict: bool) -> tuple[list[str], list[str]]:
        if unfit := quantization_problems(list(quantized.layers(self._model, self.saved))):
            raise self.mismatch(unfit, REBUILD)
        if has_own_loader(self._model, torch.nn.Module) or self._is_exact_match():
            return [], []
        problems = find_problems(cast(TensorFile, self._files), self._model, self.saved)
        # Having no data yet is no fault here.
        others = [
            problem
            for problem in problems
            if problem.text not in (MISSING, UNEXPECTED)
            and not problem.text.startswith("is dense in the file and without data")
        ]
        missing = [key for key, text in problems if text == MISSING and key not in self.settled]
        missing = hub.unexcused_missing(self._model, missing)
        unexpected = [key for key, text in problems if text == UNEXPECTED]
        if others:
            raise self.mismatch(others, REBUILD)
        if missing and len(unexpected) == len(self.saved) and not self.settled:
            raise self._no_match(self.saved, missing)
        if strict and (missing or unexpected):
            problems = [Problem(key, MISSING) for key in missing]
            problems += [Problem(key, UNEXPECTED) for key in unexpected]
            tensors = self._names.tensors
            is_empty = any(tensors[key].is_meta for key in missing if key in tensors)
            step = "give values to what the file lacks and pass" if is_empty else "pass"
            raise self.mismatch(problems, f"{REBUILD[:-1]}, or {step} strict=False.")
        for key in unexpected:
            del self.saved[key]
        return missing, unexpected

    def _is_exact_match(self) -> bool:
        """The usual case, which is told in a fraction of the time that a full check takes."""
        tensors = self._names.tensors
        return self.saved.keys() == self._names.expected.keys() and all(
            (stored := as_stored_tensor(value))
            and key in tensors
            and has_plain_storage(tensors[key])
            and stored.shape == tensors[key].shape
            and not expanded_dims(tensors[key])
            for key, value in self.saved.items()
        )

    def _no_match(self, saved: Mapping[str, Any], live: list[str]) -> CheckpointMismatchError:
        examples = [", ".join(list(keys)[:3]) or "none" for keys in (saved, live)]
        problem = "no key matches: the file has keys like {}, and the model {}".format(*examples)
        return self.mismatch([problem], advice_on_keys(saved, live))

    def _check_meta(self) -> None:
        names = self._names
        stuck = []
        for weight in self.weights:
            first = weight.first
            if not first.is_meta:
                continue
            for view in weight.views():
                is_filled = any(
                    name in self.saved
                    or name in self.unsaved
                    or name in self.settled
                    or name.endswith(COUNTER)
                    or (name in names.expected and names.is_up_to_hooks(name))
                    for name in view
                )
                if not is_filled or is_lazy(first):
                    stuck.append(view[0])
        if stuck := stuck + list(_plain_meta_tensors(self._model, names.tensors)):
            raise self.mismatch([Problem(name, STAYS_ON_META) for name in stuck], GIVE_VALUES)


def _plain_meta_tensors(model: torch.nn.Module, tensors: Collection[str]) -> Iterator[str]:
    for prefix, module in walk(model):
        attributes = vars(module)
        # Few modules have any, and each has dozens of attributes.
        if _NO_TENSORS.issuperset(map(type, attributes.values())):
            continue
        for name, value in attributes.items():
            if not (isinstance(value, torch.Tensor) and value.is_meta):
                continue
            # The old `weight_norm`, `spectral_norm` and pruning make theirs in each forward.
            if f"{prefix}{name}_v" not in tensors and f"{prefix}{name}_orig" not in tensors:
                yield prefix + name
