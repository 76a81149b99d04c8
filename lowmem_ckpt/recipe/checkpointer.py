"""The drop-in `Checkpointer`."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from speechbrain.utils import checkpoints
from speechbrain.utils.checkpoints import Checkpoint, ckpt_recency
from speechbrain.utils.distributed import if_main_process

from lowmem_ckpt.recipe import fallback
from lowmem_ckpt.recipe.choosing import (
    ImportanceKey,
    Predicate,
    as_checkpoint,
    best_first,
    order_of,
    relevant_damage,
)
from lowmem_ckpt.recipe.load import Loader
from lowmem_ckpt.recipe.ranks import are_several, together
from lowmem_ckpt.recipe.recoverables import Recoverable
from lowmem_ckpt.recipe.restore import reporting_changes
from lowmem_ckpt.recipe.save import Save
from lowmem_ckpt.store import listing, publishing
from lowmem_ckpt.store.damage import DamageLog
from lowmem_ckpt.store.selection import choose_to_delete
from lowmem_ckpt.streaming.options import DEFAULT_BUFFER_SIZE, StreamOptions, parse_size

logger = logging.getLogger(__name__)


def _as_list(names: str | Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


class Checkpointer(checkpoints.Checkpointer):
    """SpeechBrain's checkpointer, with saves that survive a crash and loads that work in place.

    A save or a load needs `buffer_size` and a small constant on the host, and nothing else but
    the state that a fresh optimizer lacks. The first five arguments are SpeechBrain's.

    Arguments
    ---------
    buffer_size : int or str
        Host memory for data between a file and a tensor: bytes, or like "32MiB".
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
        self._damage_log = DamageLog()
        self._reported_damage: set[Path] = set()
        # `recover_if_possible` calls methods that subclasses override, so it cannot pass these:
        # what it will load, and then its choice with what its failed loads have changed.
        self._choosing_for: Loader | None = None
        self._recovery: tuple[Checkpoint, list[str]] | None = None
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
        """Save all recoverables. Return the checkpoint, or None on other ranks than the main.

        When this returns, the checkpoint is on disk. When it raises, nothing has changed.
        """
        save = Save(list(map(self._describe, self.recoverables)), self._stream_options)
        checkpoint = save.run(Path(self.checkpoints_dir), name, meta, end_of_epoch)
        if checkpoint:
            kind = "end-of-epoch" if end_of_epoch else "intra-epoch"
            logger.log(verbosity, "Saved an %s checkpoint in %s", kind, checkpoint.path)
        return checkpoint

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
        self.save_checkpoint(meta=meta, end_of_epoch=end_of_epoch, name=name, verbosity=verbosity)
        self.delete_checkpoints(
            num_to_keep=num_to_keep,
            min_keys=min_keys,
            max_keys=max_keys,
            importance_keys=[*importance_keys, *([ckpt_recency] if keep_recent else [])],
            ckpt_predicate=ckpt_predicate,
            verbosity=verbosity,
        )

    def delete_checkpoints(
        self,
        *,
        num_to_keep: int = 1,
        min_keys: Iterable[str] | None = None,
        max_keys: Iterable[str] | None = None,
        importance_keys: Iterable[ImportanceKey] = [ckpt_recency],
        ckpt_predicate: Predicate | None = None,
        verbosity: int = logging.INFO,
    ) -> None:
        """Delete all but the `num_to_keep` best by each key. Damaged ones stay, and don't count."""
        if num_to_keep < 0:
            raise ValueError(f"num_to_keep must be 0 or more, not {num_to_keep}")
        queries: list[dict[str, Any]] = [
            *({"min_key": key} for key in _as_list(min_keys)),
            *({"max_key": key} for key in _as_list(max_keys)),
            *({"importance_key": key} for key in importance_keys),
        ]
        loader = self._loader()
        wanted = {r.name for r in loader.recoverables if not r.is_optional}

        def delete() -> None:
            if not if_main_process():
                return
            rankings = [self.find_checkpoints(ckpt_predicate=ckpt_predicate, **q) for q in queries]
            doomed = choose_to_delete(rankings, num_to_keep, lambda c: wanted <= set(c.paramfiles))
            if doomed:
                loader.record_torn(Path(self.checkpoints_dir))
            for path in publishing.spare_link_targets([checkpoint.path for checkpoint in doomed]):
                publishing.delete(path)
                logger.log(verbosity, "Deleted checkpoint in %s", path)

        # Another rank may still be loading what is about to go.
        together(lambda: None)
        together(delete)

    def list_checkpoints(self) -> list[Checkpoint]:
        """List the checkpoints that are not known to be damaged."""
        whole = []
        for folder in (self._choosing_for or self._loader()).scan(Path(self.checkpoints_dir)):
            if not folder.damage:
                whole.append(as_checkpoint(folder))
            elif folder.path not in self._reported_damage:
                self._reported_damage.add(folder.path)
                for name, cause in folder.damage.items():
                    logger.warning("%s is not listed: %s is damaged: %s.", folder.path, name, cause)
        return whole

    def find_checkpoints(
        self,
        importance_key: ImportanceKey | None = None,
        max_key: str | None = None,
        min_key: str | None = None,
        ckpt_predicate: Predicate | None = None,
        max_num_checkpoints: int | None = None,
    ) -> list[Checkpoint]:
        """List the checkpoints from best to worst, by default the latest first. NaN is worst."""
        order = order_of(importance_key, max_key, min_key)
        return best_first(self.list_checkpoints(), order, ckpt_predicate)[:max_num_checkpoints]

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

        A damaged one is skipped with a warning. If all are damaged, this raises.
        `only` names the recoverables to load. The others are not touched and need no file.
        """
        loader = self._loader(only)
        # Ranks may have different recoverables, and must still choose alike.
        loader.ignores_others = only is not None or not are_several()
        order = order_of(importance_key, max_key, min_key)

        def choose(failed: set[Path]) -> tuple[Checkpoint | None, dict[Path, str]]:
            def is_wanted(checkpoint: Checkpoint) -> bool:
                return checkpoint.path not in failed and (ckpt_predicate or bool)(checkpoint)

            folders = loader.scan(Path(self.checkpoints_dir))
            self._choosing_for = loader
            try:
                # A subclass may have its own idea of the best.
                chosen = self.find_checkpoint(importance_key, max_key, min_key, is_wanted)
            finally:
                self._choosing_for = None
            return chosen, relevant_damage(folders, order, ckpt_predicate)

        def load(chosen: Checkpoint) -> None:
            self._recovery = chosen, loader.changed
            try:
                # A subclass's `load_checkpoint` may not know `only`.
                self.load_checkpoint(chosen, **({} if only is None else {"only": loader.names}))
            finally:
                self._recovery = None

        with reporting_changes(loader.changed):
            checkpoint = fallback.recover(loader, choose, load)
        if checkpoint is None:
            logger.info("There is no checkpoint to load yet.")
        return checkpoint

    def load_checkpoint(
        self, checkpoint: Checkpoint, *, only: str | Iterable[str] | None = None
    ) -> None:
        """Load `checkpoint` into all recoverables, or into those that `only` names."""
        loader = self._loader(only)
        logger.info("Loading a checkpoint from %s", checkpoint.path)
        if self._recovery and self._recovery[0] is checkpoint:
            loader.changed = self._recovery[1]
            loader.load(checkpoint, checkpoint.meta["unixtime"])
        else:
            with reporting_changes(loader.changed):
                loader.load(checkpoint, listing.unixtime_of(Path(checkpoint.path)))

    def _loader(self, only: str | Iterable[str] | None = None) -> Loader:
        wanted = list(self.recoverables) if only is None else _as_list(only)
        if unknown := [name for name in wanted if name not in self.recoverables]:
            raise ValueError(
                f"only= names {unknown}, but the recoverables are {list(self.recoverables)}"
            )
        return Loader(
            [name for name in self.recoverables if name in wanted],
            self._describe,
            self.allow_partial_load,
            self._stream_options,
            self._verify_first,
            self._damage_log,
        )

    def _describe(self, name: str) -> Recoverable:
        # Anew for each call, since users change all of these dicts directly.
        obj, default = self.recoverables[name], checkpoints.get_default_hook
        return Recoverable(
            name,
            obj,
            self.custom_load_hooks.get(name, default(obj, checkpoints.DEFAULT_LOAD_HOOKS)),
            self.custom_save_hooks.get(name, default(obj, checkpoints.DEFAULT_SAVE_HOOKS)),
            is_optional="dataloader" in str(name) or bool(self.optional_recoverables.get(name)),
        )
