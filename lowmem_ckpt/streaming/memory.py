"""Raw access to the memory of CPU tensors."""

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch

_HUGE_PAGE = 2 * 1024 * 1024
_WRITABLE = 0x200  # PyBUF_WRITE

_memoryview_at = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
)(("PyMemoryView_FromMemory", ctypes.pythonapi))

_madvise = None
if sys.platform == "linux" and hasattr(mmap, "MADV_HUGEPAGE"):
    _madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """View the bytes of a dense CPU tensor. The caller keeps the tensor alive.

    `Tensor.numpy()` would do, but it makes the storage unresizable for good.
    """
    nbytes = tensor.nbytes
    if nbytes == 0:
        return memoryview(bytearray())
    # Offloading code frees a storage and keeps the tensor. Writing there would crash.
    available = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize
    if available < nbytes:
        raise RuntimeError(f"the storage of a tensor of shape {list(tensor.shape)} was freed")
    return _memoryview_at(tensor.data_ptr(), nbytes, _WRITABLE)


def allocate(
    shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device | str
) -> torch.Tensor:
    """Make a tensor that is about to be filled."""
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device=device)
    if _madvise and tensor.is_cpu and (nbytes := tensor.untyped_storage().nbytes()) >= _HUGE_PAGE:
        # Faulting 4 KiB pages in costs more than the read itself. A refusal does no harm.
        lead = tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() - lead, nbytes + lead, mmap.MADV_HUGEPAGE)
    return tensor
