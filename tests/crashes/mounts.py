"""Storage that lacks what the real mounts lack. A hook's own writes go straight to the disk."""

import errno
import os

from lowmem_ckpt.storage.interface import Sink
from lowmem_ckpt.storage.local import LocalStorage


def refusing(code):
    def refuse(self, path, *_, **__):
        raise OSError(code, os.strerror(code), str(path))

    return refuse


class InOrder(Sink):
    def __init__(self, real, code):
        self._real, self._code, self._end = real, code, 0
        self.sync, self.close = real.sync, real.close

    def write(self, views, offset):
        if offset != self._end:
            raise OSError(self._code, os.strerror(self._code))
        self._real.write(views, offset)
        self._end += sum(map(len, views))


class Gcsfuse(LocalStorage):
    hard_link = set_mode = refusing(errno.ENOTSUP)

    def is_like_a_disk(self, path):
        return False

    def rename(self, path, target, replaces_file=False):
        if os.path.isdir(path):
            refusing(errno.ENOTSUP)(self, path)
        super().rename(path, target, replaces_file)


class S3fs(Gcsfuse):
    def rename(self, path, target, replaces_file=False):
        assert not os.path.isdir(path), "a kill would leave a part of it under each name"
        super().rename(path, target, replaces_file)


class Rclone(S3fs):
    hard_link, symlink = refusing(errno.EPERM), refusing(errno.EIO)

    def create(self, path):
        return InOrder(super().create(path), errno.ESPIPE)


class Mountpoint(Gcsfuse):
    rename = refusing(errno.ENOSYS)
    hard_link = symlink = set_mode = set_mtime = open_lock = refusing(errno.EPERM)

    def create(self, path):
        if os.path.exists(path):
            refusing(errno.EPERM)(self, path)
        return InOrder(super().create(path), errno.EINVAL)

    def sync(self, path, is_folder=False):
        if is_folder:
            refusing(errno.EINVAL)(self, path)


class Unknown(Mountpoint):
    """It passes for a disk, as any mount does outside Linux, and only its errors tell."""

    def is_like_a_disk(self, path):
        return True
