"""The `mirror=` of a `Checkpointer`: its checks, and when it applies."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import speechbrain

from lowmem_ckpt import storage
from lowmem_ckpt.storage.bucket import Bucket
from lowmem_ckpt.storage.urls import is_url, url_of
from lowmem_ckpt.store.mirror.remote import Remote
from lowmem_ckpt.store.mirror.syncing import Mirror

# `Path` has made one slash of two.
_ONCE_A_URL = re.compile(r"(s3|gs|az):[/\\]")


def refuse_url(folder: Any) -> None:
    text = os.fspath(folder)
    if not (is_url(text) or _ONCE_A_URL.match(text)):
        return
    url = url_of(re.sub(r":[/\\]+", "://", text, count=1))
    advice = ""
    if storage.is_folder(local := Path(text).absolute()):
        advice = f" An earlier release has saved in {local}. Move that folder, or name it so."
    raise ValueError(
        "checkpoints_dir has to be a local folder, since recipes and hooks need real files. Give "
        f'it one, and keep a copy in the bucket with mirror="{url}". In YAML, add the line '
        f"`mirror: {url}`.{advice}"
    )


class Mirroring:
    def __init__(self, url: Any, options: Mapping[str, Any] | None, buffer_size: int) -> None:
        if not is_url(url):
            raise ValueError(
                'mirror must start with s3://, gs:// or az://, as in "s3://bucket/run". For '
                "another store with S3's interface, put its endpoint into `storage_options`."
            )
        self._url, self._buffer_size = url_of(url), buffer_size
        Bucket(self._url, options)  # Faults show now, and not at the first save.
        self._options = dict(options or {})
        self._mirrors: dict[tuple[int, Path], Mirror] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_mirrors": {}}

    def of(self, checkpointer: Any) -> Mirror | None:
        # Under `--debug`, a Brain points the checkpointer to a temporary folder, or is told not to.
        brains = [r for r in checkpointer.recoverables.values() if isinstance(r, speechbrain.Brain)]
        if hasattr(checkpointer, "tempdir") or any(brain.debug for brain in brains):
            return None
        key = os.getpid(), Path(checkpointer.checkpoints_dir).absolute()
        if key not in self._mirrors:
            remote = Remote(self._url, Bucket(self._url, self._options))
            self._mirrors[key] = Mirror(key[1], remote, self._buffer_size)
        return self._mirrors[key]
