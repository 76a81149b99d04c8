"""The one test for a file's format. It goes by content, and needs no torch."""

import enum
import os
import pickle

from lowmem_ckpt import storage
from lowmem_ckpt.errors import AnyPath, CheckpointError
from lowmem_ckpt.formats import safetensors_header, zip_reader
from lowmem_ckpt.storage.interface import START_SIZE, Source

# The files of a sharded recoverable.
DCP_METADATA = ".metadata"
SHARD_INDEX = "shards.index"
# The record that holds all of torch's zip but the tensor data.
TORCH_INDEX = "data.pkl"

# `torch.serialization.MAGIC_NUMBER`, as a pickle has it.
_OLD_MAGIC = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)[2:-1]


class Kind(enum.Enum):
    TORCH = enum.auto()
    # What `torch.save` wrote before torch 1.6. It has no checksums.
    OLD_TORCH = enum.auto()
    SAFETENSORS = enum.auto()
    # Such as NumPy's or TorchScript's.
    OTHER_ZIP = enum.auto()
    OTHER = enum.auto()

    @property
    def holds_tensors(self) -> bool:
        return self not in (Kind.OTHER_ZIP, Kind.OTHER)


def kind_of(source: Source, expects_tensors: bool = False) -> Kind:
    """A hook may write anything, so without `expects_tensors` a likeness is not enough.

    A zip of torch's is known as one after damage to its start or to its end.
    """
    start = source.read(0, START_SIZE)
    if safetensors_header.START.match(start):
        # Other formats put a length before JSON, too.
        is_sure = b'"__metadata__"' in start or b'"data_offsets"' in start
        return Kind.SAFETENSORS if is_sure or expects_tensors else Kind.OTHER
    # Newer pickle protocols put a frame header before the number.
    if _OLD_MAGIC in start[:32]:
        return Kind.OLD_TORCH
    is_zip = start.startswith(zip_reader.MAGIC)
    if (is_zip and expects_tensors) or _has_torch_index(source, is_zip):
        return Kind.TORCH
    return Kind.OTHER_ZIP if is_zip else Kind.OTHER


def _has_torch_index(source: Source, is_zip: bool) -> bool:
    if zip_reader.first_name(source).endswith(f"/{TORCH_INDEX}".encode()):
        return True
    try:
        offsets = {e[0].rpartition("/")[2]: e[-1] for e in zip_reader.Directory(source, True)}
    except CheckpointError:
        return False
    # In a file that was zipped again, the index need not come first.
    was_zipped_again = is_zip and TORCH_INDEX in offsets and "constants.pkl" not in offsets
    return was_zipped_again or offsets.get(TORCH_INDEX) == 0


def shard_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


def is_sharded_folder(path: AnyPath) -> bool:
    """Whether DCP wrote this, with our storage or its own. It need not be whole."""
    return storage.is_folder(path) and any(
        storage.exists(os.path.join(path, name), follow_links=False)
        for name in (SHARD_INDEX, DCP_METADATA, shard_file(0))
    )
