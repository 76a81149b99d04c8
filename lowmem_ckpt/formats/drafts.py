"""What the writers of both formats have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from lowmem_ckpt.storage.interface import Sink, Source
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.segments import Content, Segment

# Whether this content belongs at the start of the file.
IsInFront = Callable[[Content], bool]


@dataclass(frozen=True)
class Written:
    """A file's size and checksum, and those of the part that lists the other checksums."""

    size: int
    crc32: int
    directory_offset: int | None = None
    directory_crc32: int | None = None
    header_size: int | None = None
    header_crc32: int | None = None


class Layout(Protocol):
    """A file that is ready to be written, once."""

    def resembles(self, source: Source) -> bool:
        """Whether a file may be equal, as far as that shows without tensor data."""

    def write(self, sink: Sink, options: StreamOptions) -> Written: ...


@dataclass
class Draft:
    """A state, with everything fixed but the bytes of its tensors."""

    contents: list[Content]
    # Takes a segment for each of the contents.
    lay_out: Callable[[list[Segment]], Layout]
    # The index, in torch's format.
    pickle: bytes = b""
    # Whether it holds nothing but dense tensors and values that every load accepts.
    is_plain: bool = True
