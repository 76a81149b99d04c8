"""The drop-in `Checkpointer`."""

import logging
import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from speechbrain.utils import checkpoints
from speechbrain.utils.checkpoints import Checkpoint

from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.recipe.progress import progress_bar
from lowmem_ckpt.recipe.restore import Request, restore
from lowmem_ckpt.recipe.save_size import bytes_written_since, expected_bytes
from lowmem_ckpt.streaming.options import DEFAULT_BUFFER_SIZE, StreamOptions, parse_size

logger = logging.getLogger(__name__)

ImportanceKey = Callable[[Checkpoint], Any]
Predicate = Callable[[Checkpoint], bool]


class Checkpointer(checkpoints.Checkpointer):
    """SpeechBrain's checkpointer, with loads that stream into the live objects.

    A load needs `buffer_size` and a small constant on the host, and allocates nothing else but
    the state that a fresh optimizer lacks. The first five arguments are SpeechBrain's.

    Arguments
    ---------
    buffer_size : int or str
        Host memory for data on its way to a device or to another dtype: bytes, or like "32MiB".
    verify : True, False or "first"
        True checks bytes as they are read. "first" reads twice, so that a bad checksum is found
        before anything changes. False skips checksums.

    Example
    -------
    >>> import torch
    >>> model = torch.nn.Linear(2, 2)
    >>> checkpointer = Checkpointer(getfixture("tmp_path"), {"model": model})
    >>> saved, weight = checkpointer.save_checkpoint(), model.weight.tolist()
    >>> model.reset_parameters()
    >>> checkpointer.recover_if_possible() == saved, model.weight.tolist() == weight
    (True, True)
    """

    def __init__(
        self,
        checkpoints_dir: str | os.PathLike[str],
        recoverables: Mapping[str, Any] | None = None,
        custom_load_hooks: Mapping[str, Callable[..., object]] | None = None,
        custom_save_hooks: Mapping[str, Callable[..., object]] | None = None,
        allow_partial_load: bool = False,
        *,
        buffer_size: int | str = DEFAULT_BUFFER_SIZE,
        verify: bool | Literal["first"] = True,
    ) -> None:
        if not isinstance(verify, bool) and verify != "first":
            raise ValueError(f'verify must be True, False or "first", not {verify!r}')
        self._stream_options = StreamOptions(parse_size(buffer_size), bool(verify))
        self._verify_first = verify == "first"
        super().__init__(
            checkpoints_dir, recoverables, custom_load_hooks, custom_save_hooks, allow_partial_load
        )

    def save_checkpoint(
        self,
        meta: Mapping[str, Any] = {},
        end_of_epoch: bool = True,
        name: str | None = None,
        verbosity: int = logging.INFO,
    ) -> Checkpoint | None:
        """Save all recoverables. Return the checkpoint, or None on other ranks than the main."""
        start = time.time()
        with progress_bar(
            "Saving checkpoint",
            total=lambda: expected_bytes(self.recoverables.values()),
            done=lambda: bytes_written_since(self.checkpoints_dir, start),
        ):
            return super().save_checkpoint(meta, end_of_epoch, name, verbosity)

    def save_and_keep_only(
        self,
        meta: Mapping[str, Any] = {},
        end_of_epoch: bool = True,
        name: str | None = None,
        num_to_keep: int = 1,
        keep_recent: bool = True,
        importance_keys: Iterable[ImportanceKey] = [],
        max_keys: Iterable[str] = [],
        min_keys: Iterable[str] = [],
        ckpt_predicate: Predicate | None = None,
        verbosity: int = logging.INFO,
    ) -> None:
        """Save a checkpoint, then delete all but the `num_to_keep` best by each key."""
        super().save_and_keep_only(
            meta,
            end_of_epoch,
            name,
            num_to_keep,
            keep_recent,
            # SpeechBrain appends to this list, which would make `keep_recent` stick.
            list(importance_keys),
            max_keys,
            min_keys,
            ckpt_predicate,
            verbosity,
        )

    def recover_if_possible(
        self,
        importance_key: ImportanceKey | None = None,
        max_key: str | None = None,
        min_key: str | None = None,
        ckpt_predicate: Predicate | None = None,
        *,
        only: str | Iterable[str] | None = None,
    ) -> Checkpoint | None:
        """Load the best checkpoint, by default the latest, and return it. Return None if none.

        `only` names the recoverables to load. The others are not touched and need no file.
        """
        if only is None:
            # A subclass's `load_checkpoint` may not know `only`.
            return super().recover_if_possible(importance_key, max_key, min_key, ckpt_predicate)
        names = self._selected(only)
        chosen = self.find_checkpoint(importance_key, max_key, min_key, ckpt_predicate)
        if chosen is None:
            logger.info("There is no checkpoint to load yet.")
        else:
            self.load_checkpoint(chosen, only=names)
        return chosen

    def load_checkpoint(
        self, checkpoint: Checkpoint, *, only: str | Iterable[str] | None = None
    ) -> None:
        """Load `checkpoint` into all recoverables, or into those that `only` names."""
        requests = [
            Request(name, self.recoverables[name], checkpoint.paramfiles[name], self._hook(name))
            for name in self._selected(only)
            if self._has_file(checkpoint, name)
        ]
        logger.info("Loading a checkpoint from %s", checkpoint.path)
        restore(requests, checkpoint.meta["end-of-epoch"], self._stream_options, self._verify_first)

    def _selected(self, only: str | Iterable[str] | None) -> list[str]:
        if only is None:
            return list(self.recoverables)
        wanted = [only] if isinstance(only, str) else list(only)
        if unknown := [name for name in wanted if name not in self.recoverables]:
            raise ValueError(
                f"only= names {unknown}, but the recoverables are {list(self.recoverables)}"
            )
        return [name for name in self.recoverables if name in wanted]

    def _has_file(self, checkpoint: Checkpoint, name: str) -> bool:
        if name in checkpoint.paramfiles:
            return True
        if self.allow_partial_load:
            return False
        missing = f'{checkpoint.path} has no {name}{checkpoints.PARAMFILE_EXT} for "{name}"'
        if "dataloader" in name or self.optional_recoverables.get(name):
            warnings.warn(f"{missing}, which is left as it is.", stacklevel=2)
            return False
        raise CheckpointError(
            f"{missing}. To load without it, name the others in `only=`, add it with "
            "`optional_load=True`, or set `allow_partial_load=True`.\nNothing was changed."
        )

    def _hook(self, name: str) -> Callable[..., object]:
        obj = self.recoverables[name]
        if name in self.custom_load_hooks:
            return self.custom_load_hooks[name]
        hook = checkpoints.get_default_hook(obj, checkpoints.DEFAULT_LOAD_HOOKS)
        if hook is None:
            raise CheckpointError(
                f'Don\'t know how to load "{name}", a {type(obj)}. Give it a custom load hook, '
                "or use `register_checkpoint_hooks` on its class.\nNothing was changed."
            )
        return hook
