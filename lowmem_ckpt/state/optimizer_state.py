"""Pairs saved optimizer state with live or new tensors, and finds what does not fit.

Not all state has its parameter's shape, so this knows the optimizers of `torch.optim`. Of any
other, it knows only what the live state shows.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from lowmem_ckpt import torch_private
from lowmem_ckpt.formats.dcp.dtensors import local_tensor
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.state.handles import can_stream_into
from lowmem_ckpt.state.keys import without_wrappers
from lowmem_ckpt.state.mismatch import describe_tensor
from lowmem_ckpt.state.optimizer_notes import dtypes_of, notes_of, parameters_of, places_of
from lowmem_ckpt.streaming.memory import HUGE_PAGE, allocate
from lowmem_ckpt.streaming.stored import StoredTensor, contiguous_stride, dense_run, is_dense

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

CPU = torch.device("cpu")
ORDINARY = (torch.Tensor, torch.nn.Parameter)
# The strides, shape, dtype and device of a tensor of the state.
Wanted = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device]

_PAGE = 4096
_ALIGNMENT = 64  # That of torch's own allocator.
_SLAB = 16 * HUGE_PAGE
_UNCAST = {"ASGD": ("eta", "mu"), "NAdam": ("mu_product",)}


def torch_name(optimizer: torch.optim.Optimizer) -> str | None:
    """Name the optimizer of `torch.optim` that this one is, or is derived from."""
    for kind in type(optimizer).__mro__:
        if kind.__name__ in _REQUIRED and kind is getattr(torch.optim, kind.__name__, None):
            return kind.__name__
    return None


def has_torchs_step(optimizer: torch.optim.Optimizer) -> bool:
    """A subclass with a `step` of its own may keep any state."""
    home = getattr(type(optimizer).step, "__module__", "")
    return home.startswith("torch.optim") and torch_name(optimizer) is not None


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
        self._name = torch_name(optimizer) if has_torchs_step(optimizer) else None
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


def uncast_keys(optimizer: torch.optim.Optimizer) -> tuple[str, ...]:
    """torch's loader casts these to the parameter's dtype, though `step()` made them in another.

    Training would then not go on bit for bit.
    """
    return _UNCAST.get(torch_name(optimizer) or "", ())


def uncast_device(key: object, device: torch.device, is_capturable: object) -> torch.device:
    return CPU if key == "mu_product" and not is_capturable else device


class Forms:
    """Which dtypes and strides the state gets.

    torch's optimizers make state like its parameter, and their fused kernels need it so. What
    another has made is restored as it was, since the rounding of a product depends on both.
    """

    def __init__(self, file: TensorFile, optimizer: torch.optim.Optimizer) -> None:
        notes, is_torchs = notes_of(file.index), has_torchs_step(optimizer)
        # Unless the parameters have been cast since, the saved dtypes are the optimizer's choice.
        is_choice = bool(notes.dtypes and not is_torchs) and notes.dtypes == dtypes_of(optimizer)
        self.keeps_dtypes = is_choice or torch_private.optimizers_keep_dtypes()
        is_fused = any(group.get("fused") for group in getattr(optimizer, "param_groups", ()))
        has_strides = file.format == "torch" or bool(notes.dtypes)
        self.keeps_strides = has_strides and not (is_torchs or is_fused)
        # The strides that the format has lost.
        self.layouts: dict[StoredTensor, tuple[int, ...]] = {}
        if notes.strides and file.format != "torch":
            for place, stored in places_of(StoredTensor, file.index):
                if len(stride := notes.strides.get(repr(place), ())) == len(stored.shape) > 0:
                    self.layouts[stored] = _without_gaps(stored.shape, stride)

    def stride(self, owner: Any, stored: StoredTensor) -> tuple[int, ...]:
        if not (shape := stored.shape):
            return ()
        if self.keeps_strides:
            return self.layouts.get(stored) or _without_gaps(shape, stored.stride)
        is_alike = _address(owner) and owner.shape == shape
        return owner.stride() if is_alike else contiguous_stride(shape)


def _without_gaps(shape: tuple[int, ...], stride: tuple[int, ...]) -> tuple[int, ...]:
    """The dimensions keep their order in memory."""
    if dense_run(shape, stride) == math.prod(shape):
        return stride
    order = sorted(range(len(shape)), key=lambda dim: -stride[dim])
    steps = contiguous_stride([shape[dim] for dim in order])
    return tuple(steps[order.index(dim)] for dim in range(len(shape)))


class Reuse:
    """Hands out each live tensor once."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer], forms: Forms) -> None:
        self._optimizers = optimizers
        self._forms = forms
        self._taken: set[object] = set()

    def take(
        self,
        live: Any,
        stored: StoredTensor,
        dtype: torch.dtype,
        device: torch.device,
        is_default: bool = True,
    ) -> torch.Tensor | None:
        """Return the tensor to overwrite, if `live` can stand for one of this kind.

        `is_default` says that `dtype` is only torch's guess, and no loader's choice.
        """
        address = _address(live)
        may_differ = is_default and not self._forms.keeps_dtypes
        if not (
            address
            and live.shape == stored.shape
            and live.device == device
            and (live.dtype is dtype or (may_differ and _can_hold(live.dtype, stored.dtype)))
        ):
            return None
        if not self._taken:
            # State may alias a parameter, a gradient or other state, which must not change with it.
            parameters = [p for optimizer in self._optimizers for p in parameters_of(optimizer)]
            self._taken = {_address(t) for p in parameters for t in (p, p.grad)}
        if address in self._taken:
            return None
        self._taken.add(address)
        if self._forms.keeps_strides and type(live) in ORDINARY:
            stride = self._forms.stride(None, stored)
            if live.stride() != stride:
                return live.detach().as_strided(stored.shape, stride)
        return live


def _can_hold(live: torch.dtype, saved: torch.dtype) -> bool:
    """The optimizer chose the live dtype, so it stands, unless it would lose what was saved."""
    are_floats = live.is_floating_point and saved.is_floating_point
    return live == saved or (are_floats and live.itemsize > saved.itemsize)


def _address(value: Any) -> object:
    """None for what is no dense tensor that can be filled."""
    if type(value) in ORDINARY and value.layout is torch.strided and value.is_contiguous():
        return value.data_ptr() or (id(value),)  # Some devices have no addresses.
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return None
    local = local_tensor(value)
    return (
        (local.data_ptr() or (id(value),)) if can_stream_into(local) and is_dense(local) else None
    )


def new_tensors(wanted: Sequence[Wanted]) -> list[torch.Tensor]:
    """Make state that is about to be filled.

    On the CPU, tensors of a few pages share huge ones: faulting small pages in would take longer
    than the rest of the load. Each still has a storage of its own.
    """
    made: list[Any] = [None] * len(wanted)
    slab: list[tuple[int, int]] = []
    end = 0

    def carve() -> None:
        memory = allocate((end,), (1,), torch.uint8, CPU).numpy().data
        for number, start in slab:
            stride, shape, dtype, _ = wanted[number]
            flat = torch.frombuffer(memory, dtype=dtype, count=math.prod(shape), offset=start)
            made[number] = flat.as_strided_(shape, stride)

    for number, (stride, shape, dtype, device) in enumerate(wanted):
        nbytes = math.prod(shape) * dtype.itemsize
        if _PAGE <= nbytes < HUGE_PAGE and device == CPU:
            slab.append((number, end))
            end += nbytes + -nbytes % _ALIGNMENT
            if end >= _SLAB:
                carve()
                slab, end = [], 0
        else:
            made[number] = allocate(shape, stride, dtype, device)
    if end >= HUGE_PAGE:
        carve()
    else:
        for number, _ in slab:
            stride, shape, dtype, device = wanted[number]
            made[number] = allocate(shape, stride, dtype, device)
    return made
