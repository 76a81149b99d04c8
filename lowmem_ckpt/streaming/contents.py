"""The forms in which data waits to be written."""

import torch

from lowmem_ckpt.streaming.memory import raw_bytes, storage_bytes
from lowmem_ckpt.streaming.produced import Produced, Tap
from lowmem_ckpt.streaming.segments import Segment

# A storage is written as it is, and a tensor as its values in row-major order.
Memory = torch.UntypedStorage | torch.Tensor
Content = Memory | Produced | bytes | memoryview


def is_one_run(tensor: torch.Tensor) -> bool:
    """Whether its memory is what a file would hold."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def size_of(content: Content) -> int:
    if isinstance(content, torch.UntypedStorage):
        return content.nbytes()
    return len(content) if isinstance(content, bytes) else content.nbytes


def segment_of(content: Content) -> Segment:
    """The caller keeps `content` alive."""
    size = size_of(content)
    if not size:
        return Segment(b"", 0)
    if isinstance(content, torch.UntypedStorage):
        if content.device.type == "cpu":
            return Segment(storage_bytes(content), size)
        return Segment(torch.empty(0, dtype=torch.uint8, device=content.device).set_(content), size)
    if isinstance(content, torch.Tensor):
        if not is_one_run(content):
            return Segment(content.detach(), size)
        if content.is_cpu:
            return Segment(raw_bytes(content), size)
        return Segment(
            content.detach().as_strided((content.numel(),), (1,)).view(torch.uint8), size
        )
    return Segment(Tap(content) if isinstance(content, Produced) else content, size)
