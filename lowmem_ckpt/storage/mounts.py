"""Tells a disk, or a file server that acts like one, from a mount of a bucket."""

import os
import sys

# Any other program behind FUSE may rename a folder file by file, and no call shows that it does.
_FUSE_LIKE_A_DISK = (
    "bindfs", "ceph-fuse", "fuse-overlayfs", "glusterfs", "gocryptfs", "juicefs", "mergerfs",
    "sshfs",
)  # fmt: skip
_MOUNTS = "/proc/self/mountinfo"


def is_like_a_disk(device: int) -> bool:
    # Only a file system without a block device has the major number 0.
    if sys.platform != "linux" or os.major(device):
        return True
    kind, _, program = _type_of(device).partition(".")
    return kind != "fuse" or program in _FUSE_LIKE_A_DISK


def _type_of(device: int) -> str:
    for line in ask_kernel(_MOUNTS).decode(errors="replace").split("\n"):
        mount, _, source = line.partition(" - ")
        if mount.split(" ")[2:3] == [f"0:{os.minor(device)}"]:
            return source.partition(" ")[0]
    return ""


def ask_kernel(path: str) -> bytes:
    """Read a file of `/proc` or `/sys`. Return nothing where there is none."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""
