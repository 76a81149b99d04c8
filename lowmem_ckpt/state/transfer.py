"""Loads what fits from a file that need not have all of a module's keys, or only those."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch

from lowmem_ckpt.errors import CheckpointMismatchError
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.state.keys import advice_on_keys, is_skipped, match_keys
from lowmem_ckpt.state.mismatch import mismatch
from lowmem_ckpt.state.module_check import MISSING, UNEXPECTED, all_expected_keys, has_own_loader
from lowmem_ckpt.state.modules import fill_module, problems_of
from lowmem_ckpt.state.sharded import require_support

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


class Transfer:
    """Takes the keys to skip out of the file's index."""

    def __init__(
        self, file: TensorFile, module: torch.nn.Module, name: str, skip: Collection[str]
    ) -> None:
        self._file, self._module, self._name, self._skip = file, module, name, skip
        # A module with its own loader may have saved something else than a dict.
        self._keys = file.index.keys() if isinstance(file.index, dict) else ()
        self._skipped = match_keys(self._keys, (), skip=skip).skipped
        for key in self._skipped:
            del file.index[key]

    def check(self) -> None:
        """Raise if the file cannot fit. Nothing changes."""
        require_support(self._module)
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
        result = fill_module(self._file, self._module, self._name, False, _NAME_IN_SKIP)
        # An override need not pass torch's result on.
        missing, unexpected = result if isinstance(result, tuple) else self._guess(has_read())
        return self._report(missing, unexpected)

    def _report(self, missing: list[str], unexpected: list[str]) -> Report:
        """Raise if nothing is loaded."""
        live = list(all_expected_keys(self._module))
        saved = self._file.index
        absent = {
            *missing,
            *(k for k in match_keys(self._keys, live).missing if k.endswith(_MADE_UP)),
        }
        loaded = [key for key in live if key not in absent]
        untouched = [key for key in missing if not is_skipped(key, self._skip)]
        if not loaded and (saved or untouched) and not match_keys(self._skipped, live).pairs:
            raise self._no_match(live)
        return Report(loaded, self._skipped, untouched, list(unexpected))

    def _guess(self, has_read: bool) -> tuple[list[str], list[str]]:
        """Go by the names, unless the override has evidently renamed the keys."""
        match = match_keys(self._keys, all_expected_keys(self._module))
        return ([], []) if has_read and not match.pairs else (match.missing, match.unused)

    def _no_match(self, live: list[str]) -> CheckpointMismatchError:
        saved = self._file.index
        problem = (
            f"no key matches: the file has {_examples(saved)}, and the model {_examples(live)}"
        )
        return mismatch(self._file.path, self._name, [problem], advice_on_keys(saved, live))


def _examples(keys: Collection[str]) -> str:
    first = ", ".join(map(str, list(keys)[:2])) or "none"
    return first + (f" and {len(keys) - 2} more" if len(keys) > 2 else "")
