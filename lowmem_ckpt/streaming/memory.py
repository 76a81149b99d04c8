"""Raw access to the memory of CPU tensors."""

import contextlib
import ctypes
import math
import mmap
import sys
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch

from lowmem_ckpt.storage.mounts import ask_kernel

# The widest element. No cut at a multiple of it splits an element.
ALIGNMENT = 16
HUGE_PAGE = 2 * 1024 * 1024
_WRITABLE = 0x200  # PyBUF_WRITE
# Linux's numbers. Pythons that were built on old systems, as conda's are, lack the names.
_MADV_HUGEPAGE, _MADV_NOHUGEPAGE, _MADV_WIPEONFORK = 14, 15, 18
_WORTH_THE_GIL = 128 * 1024

_memoryview_at = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
)(("PyMemoryView_FromMemory", ctypes.pythonapi))


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """View the bytes of a dense CPU tensor. The caller keeps the tensor alive.

    `Tensor.numpy()` would do, but it makes the storage unresizable for good.
    """
    nbytes = tensor.nbytes
    if nbytes == 0:
        return memoryview(bytearray())
    require_storage(tensor, nbytes)
    return bytes_at(tensor.data_ptr(), nbytes)


def require_storage(tensor: torch.Tensor, nbytes: int) -> None:
    """Offloading code frees a storage and keeps the tensor. Writing there would crash."""
    if tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize < nbytes:
        raise RuntimeError(f"the storage of a tensor of shape {list(tensor.shape)} was freed")


def bytes_at(address: int, nbytes: int) -> memoryview:
    return _memoryview_at(address, nbytes, _WRITABLE)


def copy_bytes(target: memoryview, source: bytes | memoryview) -> None:
    """Other threads run meanwhile, if it takes long enough for that to pay."""
    if len(target) < _WORTH_THE_GIL:
        target[:] = source
    else:
        np.frombuffer(target, np.uint8)[:] = np.frombuffer(source, np.uint8)


def storage_bytes(storage: torch.UntypedStorage) -> memoryview:
    """View all of a CPU storage. The caller keeps it alive."""
    nbytes = storage.nbytes()
    return bytes_at(storage.data_ptr(), nbytes) if nbytes else memoryview(b"")


def has_huge_pages() -> bool:
    setting = ask_kernel("/sys/kernel/mm/transparent_hugepage/enabled")
    return bool(setting) and b"[never]" not in setting


def allocate(
    shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device | str
) -> torch.Tensor:
    """Make a dense tensor that is about to be filled."""
    numel = math.prod(shape)
    is_large = numel * dtype.itemsize >= HUGE_PAGE
    if is_large and sys.platform == "linux" and torch.device(device).type == "cpu":
        with contextlib.suppress(OSError):
            flat = torch.frombuffer(_huge_pages(numel * dtype.itemsize), dtype=dtype)
            return flat.set_(flat.untyped_storage(), 0, shape, stride)
    return torch.empty_strided(shape, stride, dtype=dtype, device=device)


def allocate_unforked(nbytes: int) -> torch.Tensor:
    """Make bytes that a forked process, such as a data loader's worker, does not keep alive."""
    if nbytes < HUGE_PAGE or sys.platform != "linux":
        return allocate((nbytes,), (1,), torch.uint8, "cpu")
    try:
        memory = _huge_pages(nbytes)
    except OSError:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    # MADV_DONTFORK would leave a hole in the child, which it could fill and then unmap by mistake.
    with contextlib.suppress(OSError):
        cast(mmap.mmap, memory.obj).madvise(_MADV_WIPEONFORK)
    return torch.frombuffer(memory, dtype=torch.uint8)


def _huge_pages(nbytes: int) -> memoryview:
    """Faulting 4 KiB pages in costs more than the read itself.

    Memory from malloc starts inside a huge page, which would leave 2 MiB of small ones in each
    tensor. The margin that aligns this mapping is never touched, so it takes no memory.
    """
    mapping = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(mapping)) % HUGE_PAGE
    whole = start + nbytes - nbytes % HUGE_PAGE
    mapping.madvise(_MADV_HUGEPAGE, 0, whole)
    # Where huge pages are the default, the last one would round the tensor up.
    mapping.madvise(_MADV_NOHUGEPAGE, whole)
    return memoryview(mapping)[start : start + nbytes]
