"""How a file that does not fit is reported."""

import json
from collections.abc import Sequence
from typing import Any

from lowmem_ckpt.errors import AnyPath, CheckpointMismatchError, printable
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.formats.tree import Call, as_stored_tensor

_SHOWN = 5
# How torch's own reports start, for a module and for an optimizer.
_TORCH_COMPLAINTS = ("Error(s) in loading state_dict", "loaded state dict")
REBUILD = (
    "Build it as it was when it was saved. To start a changed model from these weights, train in a "
    "new folder, load them with a `Pretrainer`, and name the changed layers in its `skip=`."
)
OTHER_OPTIMIZER = (
    "To go on with another optimizer, train in a new folder, and load the weights with a "
    "`Pretrainer`."
)


def mismatch(
    path: AnyPath, name: str, problems: Sequence[object], advice: str = REBUILD
) -> CheckpointMismatchError:
    lines = [f"  {printable(str(problem))}" for problem in problems[:_SHOWN]]
    if len(problems) > _SHOWN:
        lines.append(f"  (and {len(problems) - _SHOWN} more)")
    if advice is REBUILD and (layers := _layers_of(problems)):
        advice = advice.replace("`skip=`", f"`skip={json.dumps(layers, ensure_ascii=False)}`")
    heading = f'{path} does not fit "{name}":'
    return CheckpointMismatchError("\n".join([heading, *lines, printable(advice)]))


def _layers_of(problems: Sequence[object]) -> list[str]:
    """Those of a module's keys, if they are few enough to be a new head."""
    keys = [getattr(problem, "key", None) for problem in problems]
    if not all(isinstance(key, str) for key in keys):
        return []
    layers = list(dict.fromkeys(str(key).rpartition(".")[0] or str(key) for key in keys))
    return layers if len(layers) <= _SHOWN else []


def is_torch_complaint(error: Exception) -> bool:
    """Whether `load_state_dict` raised this over names or shapes."""
    return str(error).startswith(_TORCH_COMPLAINTS)


def as_mismatch(
    path: AnyPath, name: str, complaint: Exception, advice: str = REBUILD
) -> CheckpointMismatchError:
    heading, *details = str(complaint).splitlines()
    return mismatch(path, name, [line.strip() for line in details or [heading]], advice)


def describe_tensor(file: TensorFile, value: Any) -> Any:
    """Return something with the value's `shape`, or None if it is no tensor."""
    if stored := as_stored_tensor(value):
        return stored
    made = file.load(value) if type(value) is Call else None
    return made if hasattr(made, "shape") else None
