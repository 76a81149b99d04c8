"""Finds optimizer state that does not fit its parameters. torch itself checks no shape.

Not all state has its parameter's shape, so this knows the optimizers of `torch.optim`. Of any
other, it knows only what the live state shows.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.state.mismatch import describe_tensor
from lowmem_ckpt.state.wrappers import without_wrappers
from lowmem_ckpt.streaming.stored import StoredTensor

# What `step()` needs in a parameter's state, unless that is empty.
_REQUIRED = {
    "ASGD": ("step", "eta", "mu", "ax"),
    "Adadelta": ("step", "square_avg", "acc_delta"),
    "Adafactor": ("step",),
    "Adagrad": ("step", "sum"),
    "Adam": ("step", "exp_avg", "exp_avg_sq"),
    "AdamW": ("step", "exp_avg", "exp_avg_sq"),
    "Adamax": ("step", "exp_avg", "exp_inf"),
    "LBFGS": ("func_evals", "n_iter"),
    "Muon": ("momentum_buffer",),
    "NAdam": ("step", "mu_product", "exp_avg", "exp_avg_sq"),
    "RAdam": ("step", "exp_avg", "exp_avg_sq"),
    "RMSprop": ("step", "square_avg"),
    "Rprop": ("step", "prev", "step_size"),
    "SGD": ("momentum_buffer",),
    "SparseAdam": ("step", "exp_avg", "exp_avg_sq"),
}
# What an option of the parameter group adds to that.
_REQUIRED_BY_OPTION = {
    "Adam": {"amsgrad": "max_exp_avg_sq"},
    "AdamW": {"amsgrad": "max_exp_avg_sq"},
    "RMSprop": {"momentum": "momentum_buffer", "centered": "grad_avg"},
}
_SCALARS = {"ASGD": ("eta", "mu"), "LBFGS": ("t", "H_diag", "ro", "al"), "NAdam": ("mu_product",)}
_LIKE_PARAMETER = {
    *("acc_delta", "ax", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq"),
    *("momentum_buffer", "prev", "square_avg", "step_size", "sum", "variance"),
}
# LBFGS keeps vectors over all parameters, in the state of the first.
_LIKE_ALL_PARAMETERS = {"d", "prev_flat_grad", "old_dirs", "old_stps"}


def torch_name(optimizer: torch.optim.Optimizer) -> str | None:
    """Name the optimizer of `torch.optim` that this one is, or is derived from."""
    for kind in type(optimizer).__mro__:
        if kind.__name__ in _REQUIRED and kind is getattr(torch.optim, kind.__name__, None):
            return kind.__name__
    return None


def is_state_dict(index: Any) -> bool:
    return (
        isinstance(index, dict)
        and isinstance(index.get("state"), dict)
        and isinstance(groups := index.get("param_groups"), list | tuple)
        and all(isinstance(group, dict) for group in groups)
        and all(isinstance(group.get("params"), list | tuple) for group in groups)
    )


def find_problems(file: TensorFile, optimizer: torch.optim.Optimizer) -> list[str]:
    if not is_state_dict(file.index):
        return ["the file holds no state dict of an optimizer"]
    saved_groups, saved_state = file.index["param_groups"], file.index["state"]
    saved_sizes = [len(group["params"]) for group in saved_groups]
    live_sizes = [len(group["params"]) for group in optimizer.param_groups]
    if saved_sizes != live_sizes:
        return [
            f"param_groups have {saved_sizes} parameters in the file and {live_sizes} in the "
            "optimizer"
        ]
    problems: list[str] = []
    check = StateCheck(file, optimizer, optimizer.state)
    for saved, live in zip(saved_groups, optimizer.param_groups, strict=True):
        problems += _name_problems(saved.get("param_names"), live.get("param_names"))
        fitting: set[object] = set()
        for number, parameter in zip(saved["params"], live["params"], strict=True):
            if type(number) not in (int, str):
                return ["param_groups do not number their parameters"]
            state = saved_state.get(number, {})
            outline = _outline(parameter, state) if check.knows_optimizer else None
            if outline is None or outline not in fitting:
                found = list(check.problems(number, parameter, state, saved))
                problems += found
                if not found:
                    fitting.add(outline)
    return problems


def _outline(parameter: torch.Tensor, state: Any) -> object:
    """All that the check of flat state depends on, so that many like layers cost little."""
    if type(state) is not dict or type(parameter) is not torch.nn.Parameter:
        return None
    shapes = [value.shape for value in state.values() if type(value) is StoredTensor]
    return (parameter.shape, *state, *shapes) if len(shapes) == len(state) else None


def _name_problems(saved: Any, live: Any) -> Iterator[str]:
    if isinstance(saved, list) and live:
        for saved_name, live_name in zip(saved, live, strict=False):
            if without_wrappers(str(saved_name)) != without_wrappers(live_name):
                yield f"param_names has {saved_name} in the file and {live_name} in the optimizer"


class StateCheck:
    def __init__(
        self, file: TensorFile, optimizer: torch.optim.Optimizer, live_state: Mapping[Any, Any]
    ) -> None:
        self._file = file
        self._optimizer = optimizer
        self._live_state = live_state
        # A subclass with a `step` of its own may keep any state.
        has_torchs_step = getattr(type(optimizer).step, "__module__", "").startswith("torch.optim")
        self._name = torch_name(optimizer) if has_torchs_step else None
        self.knows_optimizer = self._name is not None

    def problems(
        self, number: object, parameter: torch.Tensor, state: Any, group: Mapping[str, Any]
    ) -> Iterator[str]:
        if not isinstance(state, dict):
            if self._name:
                yield f"state.{number} is no dict in the file"
            return
        if self._name and not _is_blank(state):
            by_option = _REQUIRED_BY_OPTION.get(self._name, {})
            extra = [key for option, key in by_option.items() if group.get(option)]
            if self._name == "Adafactor" and not is_lazy(parameter):
                extra += ["row_var", "col_var"] if parameter.dim() > 1 else ["variance"]
            for key in (*_REQUIRED[self._name], *extra):
                if key not in state:
                    yield f"state.{number}.{key} is needed by {self._name} but not in the file"
        if is_lazy(parameter):
            return
        for key, value in state.items():
            expected = self._expected_shape(parameter, key)
            if expected is None:
                continue
            for item in value if isinstance(value, list) else [value]:
                saved = (
                    item if isinstance(item, torch.Tensor) else describe_tensor(self._file, item)
                )
                if saved is not None and saved.shape not in (expected, expected or (1,)):
                    yield (
                        f"state.{number}.{key} is {list(saved.shape)} in the file and "
                        f"{list(expected)} in the optimizer"
                    )

    def _expected_shape(self, parameter: torch.Tensor, key: object) -> tuple[int, ...] | None:
        shape = tuple(parameter.shape)
        if self._name is None:
            state = self._live_state.get(parameter)
            live = state.get(key) if isinstance(state, dict) else None
            return shape if isinstance(live, torch.Tensor) and live.shape == shape else None
        if self._name == "LBFGS" and key in _LIKE_ALL_PARAMETERS:
            parameters = self._optimizer.param_groups[0]["params"]
            if any(is_lazy(p) for p in parameters):
                return None
            return (sum(p.numel() * (2 if p.is_complex() else 1) for p in parameters),)
        if key in _LIKE_PARAMETER:
            return shape
        if self._name == "Adafactor" and key == "row_var":
            return (*shape[:-1], 1)
        if self._name == "Adafactor" and key == "col_var":
            return (*shape[:-2], 1, *shape[-1:])
        return () if key == "step" or key in _SCALARS.get(self._name, ()) else None


def without_blanks(state: dict[Any, Any], optimizer: torch.optim.Optimizer) -> dict[Any, Any]:
    """Two-stage recipes load a file of SGD into Adam, and switch before the first step."""
    if torch_name(optimizer) in (None, "SGD"):
        return state
    return {
        number: entry
        for number, entry in state.items()
        if not (isinstance(entry, dict) and len(entry) == 1 and _is_blank(entry))
    }


def _is_blank(state: Mapping[str, Any]) -> bool:
    """Older SGD, without momentum, saved `{"momentum_buffer": None}` for no state."""
    return all(key == "momentum_buffer" and value is None for key, value in state.items())
