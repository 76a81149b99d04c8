"""`RESUME.pt`: where each rank was in its training, beyond what SpeechBrain saves."""

import contextlib
import dataclasses
import functools
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from speechbrain.utils import checkpoints

from lowmem_ckpt import storage
from lowmem_ckpt.dropin import ranks
from lowmem_ckpt.dropin.versions import if_main_process
from lowmem_ckpt.errors import CheckpointError, damaged
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.store.checkpoint import RECORD_NAME, StoredCheckpoint, as_far_as_readable
from lowmem_ckpt.streaming.options import StreamOptions

FILE_NAME = RECORD_NAME
VERSION = 1

# The phases of an epoch.
TRAINING, VALIDATING, DONE = "training", "validating", "done"


@dataclass
class Record:
    world_size: int
    # How many calls of `fit` had finished.
    fits: int
    epoch: int
    phase: str
    step: int
    optimizer_step: int
    avg_train_loss: float
    nonfinite_count: int
    # Snapshots: of this moment, before `on_stage_start`, and before the loader's iterator was made.
    now: dict[str, Any]
    epoch_start: dict[str, Any] | None
    pass_start: dict[str, Any] | None
    # The batches that this iterator had given.
    taken: int
    # What `on_stage_end` had set on the Brain for validation. None if that is not plain.
    attributes: dict[str, Any] | None
    # What the training batches had set on it, as far as that is plain and small.
    summaries: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclass
class Loaded:
    """What the last load of a Brain has found."""

    end_of_epoch: bool
    record: Record | None = None
    # If not, the record is rank 0's.
    is_own: bool = False
    checkpoint: StoredCheckpoint | None = None


def write(folder: Path, record: Record) -> None:
    """Every rank that saves calls this."""
    records = ranks.gather(vars(record))
    if if_main_process():
        torch.save({"version": VERSION, "ranks": records}, content := io.BytesIO())
        storage.write(folder / FILE_NAME, content.getbuffer())


def read(folder: Path, end_of_epoch: bool) -> Loaded:
    path = folder / FILE_NAME
    if not storage.exists(path):
        return Loaded(end_of_epoch)
    rank, count = ranks.rank_and_count()
    with TensorFile(path, StreamOptions()) as file:
        try:
            if (version := file.index["version"]) > VERSION:
                raise CheckpointError(
                    f"{path} is in version {version}, and this release of lowmem_ckpt reads up to "
                    f"version {VERSION}. Upgrade it, or delete that file to resume without it."
                )
            records = file.index["ranks"]
            is_own = records[0]["world_size"] == count and rank < len(records)
            record = Record(**file.load(records[rank if is_own else 0]))
        except (LookupError, TypeError) as error:
            raise damaged(path, f"it is not the state of a Brain ({error!r})") from None
    for field in dataclasses.fields(record):
        if field.type in (int, float, str) and type(getattr(record, field.name)) is not field.type:
            raise damaged(path, f"its {field.name} is no {field.type.__name__}")
    return Loaded(end_of_epoch, record, is_own, as_far_as_readable(folder, storage.listing(folder)))


def save_with(brain: Any, record_of: Callable[[Any], Record | None]) -> None:
    """From now on, write the record beside the Brain's own file."""
    hooks = brain.checkpointer.custom_save_hooks
    for name in _names_of(brain):
        custom = getattr(hooks.get(name), "_lowmem_replaces", hooks.get(name))
        hook = custom or checkpoints.get_default_hook(brain, checkpoints.DEFAULT_SAVE_HOOKS)
        hooks[name] = _saving(hook, record_of)
        hooks[name]._lowmem_replaces = custom


def _saving(hook: Any, record_of: Callable[[Any], Record | None]) -> Any:
    @functools.wraps(hook)
    def save(brain: Any, path: Path) -> None:
        if record := record_of(brain):
            write(Path(path).parent, record)
        hook(brain, path)

    return save


@contextlib.contextmanager
def reading(brain: Any, on_load: Callable[[Loaded], None]) -> Iterator[None]:
    """Inside, each load of `brain` reads the record too, and hands it to `on_load`."""
    hooks = brain.checkpointer.custom_load_hooks
    with contextlib.ExitStack() as undo:
        for name in _names_of(brain):
            if custom := hooks.get(name):
                undo.callback(hooks.__setitem__, name, custom)
            else:
                undo.callback(hooks.pop, name, None)
            hook = custom or checkpoints.get_default_hook(brain, checkpoints.DEFAULT_LOAD_HOOKS)
            hooks[name] = _loading(hook, on_load)
        yield


def _loading(hook: Any, on_load: Callable[[Loaded], None]) -> Any:
    # It passes for the hook that it wraps. So SpeechBrain's is still tried on a copy of the Brain,
    # and a damaged record is found before anything changes.
    @functools.wraps(hook)
    def load(brain: Any, path: Path, end_of_epoch: bool, *args: Any, **kwargs: Any) -> None:
        on_load(read(Path(path).parent, end_of_epoch))
        hook(brain, path, end_of_epoch, *args, **kwargs)

    return load


def _names_of(brain: Any) -> list[str]:
    return [name for name, obj in brain.checkpointer.recoverables.items() if obj is brain][:1]
