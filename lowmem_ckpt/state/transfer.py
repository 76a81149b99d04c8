"""Loads what fits from a file that need not have all of a module's keys, or only those."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch

from lowmem_ckpt.errors import CheckpointMismatchError
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.state.keys import advice_on_keys, without_wrappers
from lowmem_ckpt.state.mismatch import as_mismatch, is_torch_complaint, mismatch
from lowmem_ckpt.state.module_check import MISSING, UNEXPECTED, all_expected_keys, has_own_loader
from lowmem_ckpt.state.modules import problems_of, stream_into

_NAME_IN_SKIP = "To load the rest, name these in `skip=`."
# BatchNorm makes this one up where a file has none.
_MADE_UP = "num_batches_tracked"


@dataclass(frozen=True)
class Report:
    loaded: list[str]
    # Named in `skip`.
    skipped: list[str]
    # In the model, and not in the file.
    untouched: list[str]
    # In the file, and not in the model.
    unused: list[str]


def matches(key: str, pattern: str) -> bool:
    """A pattern names a key or a module, and may have the wildcards of a shell.

    >>> [matches("head.0.weight", pattern) for pattern in ("head", "head.*", "*.weight", "hea")]
    [True, True, True, False]
    """
    below = pattern.removesuffix(".") + ".*"
    return any(
        name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, below)
        for name in (key, without_wrappers(key))
    )


class Transfer:
    """Takes the keys to skip out of the file's index."""

    def __init__(
        self, file: TensorFile, module: torch.nn.Module, name: str, skip: Collection[str]
    ) -> None:
        self._file, self._module, self._name, self._skip = file, module, name, skip
        keys = file.index if isinstance(file.index, dict) else ()
        self._skipped = [key for key in keys if self._is_skipped(str(key))]
        for key in self._skipped:
            del file.index[key]

    def check(self) -> None:
        """Raise if the file cannot fit. Nothing changes."""
        index = self._file.index
        if not (isinstance(index, dict) or has_own_loader(self._module, torch.nn.Module)):
            advice = "Check that this is the right file."
            raise mismatch(self._file.path, self._name, ["it holds no state dict"], advice)
        if has_own_loader(self._module, torch.nn.Module):
            return
        problems = problems_of(self._file, self._module, self._name)
        if unfit := [problem for problem in problems if problem.text not in (MISSING, UNEXPECTED)]:
            raise mismatch(self._file.path, self._name, unfit, _NAME_IN_SKIP)
        if sum(problem.text == UNEXPECTED for problem in problems) == len(self._file.index):
            self._report([problem.key for problem in problems if problem.text == MISSING], [])

    def load(self, has_read: Callable[[], bool]) -> Report:
        """`has_read` tells whether any data has come from the file since this call."""
        try:
            result = stream_into(self._file, self._module, strict=False)
        except RuntimeError as error:
            if not is_torch_complaint(error):
                raise
            raise as_mismatch(self._file.path, self._name, error, _NAME_IN_SKIP) from None
        # An override need not pass torch's result on.
        missing, unexpected = result if isinstance(result, tuple) else self._guess(has_read())
        return self._report(missing, unexpected)

    def _report(self, missing: list[str], unexpected: list[str]) -> Report:
        """Raise if nothing is loaded."""
        live = list(all_expected_keys(self._module))
        saved = set(map(without_wrappers, map(str, self._file.index)))
        absent = set(missing)
        absent.update(k for k in live if k.endswith(_MADE_UP) and without_wrappers(k) not in saved)
        loaded = [key for key in live if key not in absent]
        untouched = [key for key in missing if not self._is_skipped(key)]
        if not loaded and (saved or untouched) and not self._skips_a_match(live):
            raise self._no_match(live)
        return Report(loaded, self._skipped, untouched, list(unexpected))

    def _guess(self, has_read: bool) -> tuple[list[str], list[str]]:
        """Go by the names, unless the override has evidently renamed the keys."""
        live = {without_wrappers(key): key for key in all_expected_keys(self._module)}
        saved = {without_wrappers(str(key)): key for key in self._file.index}
        if has_read and not live.keys() & saved.keys():
            return [], []
        return [live[k] for k in live if k not in saved], [saved[k] for k in saved if k not in live]

    def _is_skipped(self, key: str) -> bool:
        return any(matches(key, pattern) for pattern in self._skip)

    def _skips_a_match(self, live: list[str]) -> bool:
        return not set(map(without_wrappers, live)).isdisjoint(map(without_wrappers, self._skipped))

    def _no_match(self, live: list[str]) -> CheckpointMismatchError:
        saved = self._file.index
        problem = (
            f"no key matches: the file has {_examples(saved)}, and the model {_examples(live)}"
        )
        return mismatch(self._file.path, self._name, [problem], advice_on_keys(saved, live))


def _examples(keys: Collection[str]) -> str:
    first = ", ".join(map(str, list(keys)[:2])) or "none"
    return first + (f" and {len(keys) - 2} more" if len(keys) > 2 else "")
