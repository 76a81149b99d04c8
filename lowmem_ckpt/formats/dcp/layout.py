"""The files of a sharded recoverable."""

import os

from lowmem_ckpt.errors import Path

METADATA = ".metadata"
INDEX = "shards.index"


def shard_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


def is_sharded_folder(path: Path) -> bool:
    """Whether DCP wrote this, with our storage or its own. It need not be whole."""
    names = (INDEX, METADATA, shard_file(0))
    return os.path.isdir(path) and any(os.path.lexists(os.path.join(path, n)) for n in names)
