"""Knows a checkpoint that a copy has brought only a part of. It may yet become whole."""

import re

from lowmem_ckpt.store import manifest
from lowmem_ckpt.store.checkpoint import REST_SUFFIX, SUFFIX, StoredCheckpoint

# What programs call a file until they have copied it. `model.ckpt.bak` is a user's own doing.
_UNFINISHED = re.compile(
    r"\.(.+)\.[A-Za-z0-9]{6}"  # rsync
    r"|(.+?)(?:\.[0-9a-z]{8})?\.partial"  # rclone
    r"|(.+)\.[0-9A-Fa-f]{8}"  # aws s3
    r"|(.+)_\.gstmp"  # gsutil and gcloud
    r"|\.azDownload-[0-9a-f-]{36}-(.+)"  # azcopy
    r"|(.+)\.(?:part|filepart|crdownload)"  # browsers and WinSCP
)


def awaited(checkpoint: StoredCheckpoint) -> dict[str, str]:
    """Return the files that have not arrived, each with the reason to think so."""
    names = checkpoint.names
    saved = {name.partition("/")[0] for name in checkpoint.described}
    if checkpoint.manifest and all(name in names for name in saved):
        return {}
    found = {}
    for name in names:
        if match := _UNFINISHED.fullmatch(name):
            target = match[match.lastindex or 0]
            is_ours = target.endswith((SUFFIX, REST_SUFFIX)) or target == manifest.FILE_NAME
            is_saved = target in saved if checkpoint.manifest else is_ours
            if is_saved and target not in names:
                found[target] = f"it has not arrived, and an unfinished copy has left {name}"
    entries = sorted(name for name in saved if name.endswith(SUFFIX))
    if not (found or any(name in names for name in entries)):
        cause = "it has not arrived, nor has any other, so a copy was cut off or is under way"
        return dict.fromkeys(entries, cause)
    return found
