"""Which tensor a piece of saved optimizer state goes into: a live one, or a new one."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lowmem_ckpt.formats.dcp.dtensors import local_tensor
from lowmem_ckpt.state.handles import can_stream_into
from lowmem_ckpt.state.optimizer_check import torch_name
from lowmem_ckpt.streaming.memory import HUGE_PAGE, allocate
from lowmem_ckpt.streaming.stored import StoredTensor, contiguous_stride, is_dense

CPU = torch.device("cpu")
ORDINARY = (torch.Tensor, torch.nn.Parameter)
# The tensor that the state belongs to, and the shape, dtype and device of the state.
Wanted = tuple[Any, tuple[int, ...], torch.dtype, torch.device]

_PAGE = 4096
_ALIGNMENT = 64  # That of torch's own allocator.
_SLAB = 16 * HUGE_PAGE
_UNCAST = {"ASGD": ("eta", "mu"), "NAdam": ("mu_product",)}


def uncast_keys(optimizer: torch.optim.Optimizer) -> tuple[str, ...]:
    """torch's loader casts these to the parameter's dtype, though `step()` made them in another.

    Training would then not go on bit for bit.
    """
    return _UNCAST.get(torch_name(optimizer) or "", ())


def uncast_device(key: object, device: torch.device, is_capturable: object) -> torch.device:
    return CPU if key == "mu_product" and not is_capturable else device


class Reuse:
    """Hands out each live tensor once."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._taken: set[object] = set()

    def take(
        self, live: Any, stored: StoredTensor, dtype: torch.dtype, device: torch.device
    ) -> bool:
        """Whether `live` can be overwritten, where torch would make a tensor of this kind."""
        address = _address(live)
        if not (
            address
            and live.shape == stored.shape
            and live.device == device
            and (live.dtype is dtype or _can_hold(live.dtype, stored.dtype))
        ):
            return False
        if not self._taken:
            # State may alias a parameter, a gradient or other state, which must not change with it.
            groups = self._optimizer.param_groups
            self._taken = {_address(t) for g in groups for p in g["params"] for t in (p, p.grad)}
        if address in self._taken:
            return False
        self._taken.add(address)
        return True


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
    """Make state that is about to be filled, laid out like its parameter for fused kernels.

    On the CPU, tensors of a few pages share huge ones: faulting small pages in would take longer
    than the rest of the load. Each still has a storage of its own.
    """
    made: list[Any] = [None] * len(wanted)
    slab: list[tuple[int, int]] = []
    end = 0

    def carve() -> None:
        memory = allocate((end,), (1,), torch.uint8, CPU).numpy().data
        for number, start in slab:
            owner, shape, dtype, _ = wanted[number]
            flat = torch.frombuffer(memory, dtype=dtype, count=math.prod(shape), offset=start)
            made[number] = flat.as_strided_(shape, _stride(owner, shape))

    for number, (owner, shape, dtype, device) in enumerate(wanted):
        nbytes = math.prod(shape) * dtype.itemsize
        if _PAGE <= nbytes < HUGE_PAGE and device == CPU:
            slab.append((number, end))
            end += nbytes + -nbytes % _ALIGNMENT
            if end >= _SLAB:
                carve()
                slab, end = [], 0
        else:
            made[number] = allocate(shape, _stride(owner, shape), dtype, device)
    if end >= HUGE_PAGE:
        carve()
    else:
        for number, _ in slab:
            owner, shape, dtype, device = wanted[number]
            made[number] = allocate(shape, _stride(owner, shape), dtype, device)
    return made


def _stride(owner: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    if not shape:
        return ()
    return owner.stride() if _address(owner) and owner.shape == shape else contiguous_stride(shape)
