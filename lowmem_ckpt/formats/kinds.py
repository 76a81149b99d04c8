"""The files of a sharded recoverable."""

import os

from lowmem_ckpt.errors import Path

DCP_METADATA = ".metadata"
SHARD_INDEX = "shards.index"


def shard_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


def is_sharded_folder(path: Path) -> bool:
    """Whether DCP wrote this, with our storage or its own. It need not be whole."""
    names = (SHARD_INDEX, DCP_METADATA, shard_file(0))
    return os.path.isdir(path) and any(os.path.lexists(os.path.join(path, n)) for n in names)
