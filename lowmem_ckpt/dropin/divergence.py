"""Finds NaN weights after a resume from plain SpeechBrain's checkpoint, whose save has not looked.

One step spreads NaN to all that is trained. So a few small parameters tell, at no cost.
"""

import contextlib
import logging
from collections.abc import Iterable, Sequence

import torch

from lowmem_ckpt.dropin.explaining import way_back
from lowmem_ckpt.dropin.hooks import Recoverable
from lowmem_ckpt.dropin.versions import if_main_process
from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.store.checkpoint import SUFFIX, Entry, StoredCheckpoint
from lowmem_ckpt.store.retention import LATEST, is_average, rank
from lowmem_ckpt.streaming.options import StreamOptions

logger = logging.getLogger(__name__)

_MAX_VALUES = 1 << 16


def warn_if_diverged(
    loaded: StoredCheckpoint, scanned: Sequence[StoredCheckpoint], objects: Iterable[Recoverable]
) -> None:
    if loaded.described or not if_main_process():
        return
    for recoverable in (r for r in objects if r.name in loaded.files):
        if key := _key_with_nan(recoverable.obj):
            file = recoverable.name + SUFFIX
            sound = rank([s for s in scanned if not (s.damage or s.flaws or is_average(s))], LATEST)
            good = next((s for s in sound if _is_finite(s, file, key)), None)
            advice = way_back(good.path) if good else "No checkpoint beside it is any better."
            message = "%s has non-finite weights: %s holds NaN. Training cannot recover. %s"
            logger.warning(message, loaded.path / file, key, advice)
            return


def _key_with_nan(obj: object) -> str | None:
    small = [
        (key, parameter)
        for key, parameter in (obj.named_parameters() if isinstance(obj, torch.nn.Module) else ())
        if type(parameter) is torch.nn.Parameter
        and parameter.requires_grad
        and not (parameter.is_meta or parameter.is_sparse or parameter.numel() > _MAX_VALUES)
    ]
    sample = (*small[-2:], *small[:2])
    return next((key for key, weight in sample if weight.detach().cpu().isnan().any()), None)


def _is_finite(stored: StoredCheckpoint, name: str, key: str) -> bool:
    with (
        contextlib.suppress(CheckpointError, LookupError, OSError, TypeError),
        Entry(stored, stored.path / name).open(StreamOptions()) as file,
    ):
        return bool(file.load(file.index[key]).isfinite().all())
    return False
