"""The drop-in `Checkpointer`."""

import contextlib
import dataclasses
import functools
import logging
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from speechbrain.utils import checkpoints
from speechbrain.utils.checkpoints import Checkpoint, ckpt_recency

from lowmem_ckpt import background, cleanup, interrupts
from lowmem_ckpt.dropin import devices, explaining, meeting, ranks, versions
from lowmem_ckpt.dropin.base_weights import BaseWeights
from lowmem_ckpt.dropin.deleting import Deletion
from lowmem_ckpt.dropin.evaluation import Evaluation, may_steer_test
from lowmem_ckpt.dropin.hooks import Recoverable
from lowmem_ckpt.dropin.load import Loader
from lowmem_ckpt.dropin.mirroring import Mirroring, refuse_url
from lowmem_ckpt.dropin.paths import checkpoint_for
from lowmem_ckpt.dropin.purpose import purpose_of
from lowmem_ckpt.dropin.ranking import ImportanceKey, KnownFlaws, best_first, order_of
from lowmem_ckpt.dropin.ranks import are_several, guarded, together
from lowmem_ckpt.dropin.resume import (
    JointResume,
    Predicate,
    Resume,
    agreeing,
    as_checkpoint,
    load_named,
)
from lowmem_ckpt.dropin.save import Save, SaveOptions, is_streamed
from lowmem_ckpt.dropin.settings import Keeper, Settings
from lowmem_ckpt.dropin.versions import if_main_process
from lowmem_ckpt.errors import AnyPath, CheckpointError
from lowmem_ckpt.formats.writing import FORMATS
from lowmem_ckpt.store import clock, health, retention
from lowmem_ckpt.store.checkpoint import StoredCheckpoint
from lowmem_ckpt.store.damage import DamageLog
from lowmem_ckpt.store.mirror.syncing import Mirror
from lowmem_ckpt.store.names import Identity
from lowmem_ckpt.streaming.options import (
    DEFAULT_BUFFER_SIZE,
    StreamOptions,
    as_list,
    read_options,
    require_one_of,
)

logger = logging.getLogger(__name__)

_MIRROR_TOO = (
    " One that the mirror has would come back, so delete it from both places, with "
    "`delete_checkpoints` or `lowmem-ckpt prune`."
)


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
    format : "torch" or "safetensors"
        Of the files of modules and optimizers. Loads read both.
    background : bool
        Return from a save once it has a copy of the state on the host, and write meanwhile.
    frozen : "copy", "link" or "skip"
        "link" shares files that have not changed with the previous checkpoint. "skip" stores a
        fingerprint in the place of each frozen parameter.
    mirror : str
        Like "s3://bucket/run". Checkpoints are uploaded there behind the training, and a resume
        downloads the one that it needs.
    storage_options : mapping
        The bucket's endpoint, keys and region, by obstore's names. By default, the bucket's usual
        environment variables apply.
    keep_settings : list of str
        Settings of the optimizers that a load leaves alone, like ["weight_decay", "lr"].
        "encoder_opt.lr" is that of one optimizer alone.
    evaluate_from : path
        The checkpoint that `Brain.evaluate` loads. Such a test saves and deletes nothing.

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

    # Defaults, since `install()` also converts instances that exist already.
    _stream_options = StreamOptions()
    _verify_first = False
    _save_options = SaveOptions()
    _mirroring: Mirroring | None = None
    # The saves inside `save_and_keep_only`, which must not be published before it has chosen.
    _held_saves: list[Save] | None = None
    # The call of `recover_if_possible`, on its way through methods that subclasses override.
    _resume: Resume | None = None
    # What `delete_checkpoints` has found. All of its keys have to rank the same checkpoints.
    _to_rank: list[StoredCheckpoint] | None = None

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
        format: Literal["torch", "safetensors"] = "torch",
        background: bool = False,
        frozen: Literal["copy", "link", "skip"] = "copy",
        mirror: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        keep_settings: str | Iterable[str] = (),
        evaluate_from: AnyPath | Checkpoint | None = None,
    ) -> None:
        refuse_url(checkpoints_dir)
        self._settings, self._evaluation = Settings(keep_settings), Evaluation(evaluate_from)
        self._stream_options, self._verify_first = read_options(buffer_size, verify)
        require_one_of("format", format, *FORMATS)
        require_one_of("background", background, True, False)
        require_one_of("frozen", frozen, "copy", "link", "skip")
        base = BaseWeights() if frozen == "skip" else None
        self._save_options = SaveOptions(format, background, frozen == "link", base, bool(mirror))
        if mirror:
            self._mirroring = Mirroring(mirror, storage_options, self._stream_options.buffer_size)
        if (base or format != "torch") and checkpoints.Checkpointer is not Checkpointer:
            option = 'frozen="skip"' if format == "torch" else f'format="{format}"'
            warnings.warn(
                f"SpeechBrain's own averaging and inference cannot use checkpoints with {option}. "
                "Call `lowmem_ckpt.install()` first, or start with `lowmem-ckpt run`.",
                stacklevel=2,
            )
        super().__init__(
            checkpoints_dir, recoverables, custom_load_hooks, custom_save_hooks, allow_partial_load
        )
        self._check_options()

    def add_recoverable(
        self,
        name: str,
        obj: Any,
        custom_load_hook: Callable[..., object] | None = None,
        custom_save_hook: Callable[..., object] | None = None,
        optional_load: bool = False,
    ) -> None:
        """Register `obj`. With `optional_load`, a checkpoint that lacks its file only warns."""
        super().add_recoverable(name, obj, custom_load_hook, custom_save_hook)
        self.optional_recoverables[name] = optional_load
        self._check_options()
        self._settings.watch(self.recoverables)

    def add_recoverables(self, recoverables: Mapping[str, Any]) -> None:
        """Register several objects, by their names."""
        super().add_recoverables(recoverables)
        self._settings.watch(self.recoverables)

    @functools.cached_property
    def optional_recoverables(self) -> dict[str, bool]:
        """SpeechBrain's constructor sets this from 1.0 on."""
        return {}

    @functools.cached_property
    def _settings(self) -> Settings:
        return Settings()

    @functools.cached_property
    def _evaluation(self) -> Evaluation:
        return Evaluation()

    @functools.cached_property
    def _damage_log(self) -> DamageLog:
        return DamageLog()

    @functools.cached_property
    def _reported_damage(self) -> set[Path]:
        return set()

    @functools.cached_property
    def _flaws(self) -> KnownFlaws:
        return KnownFlaws()

    @guarded
    def save_checkpoint(
        self,
        meta: Mapping[str, Any] = {},
        end_of_epoch: bool = True,
        name: str | None = None,
        verbosity: int = logging.INFO,
    ) -> Checkpoint | None:
        """Save all recoverables. Return the checkpoint, or None on other ranks than the main.

        When this returns, the checkpoint is on disk, unless `background` is set. When it raises,
        nothing has changed.
        """
        if self._evaluation.forbids_changes(self):
            return None
        self._check_options()
        recoverables = list(map(self._describe, self.recoverables))
        save = Save(recoverables, self._save_options, self._stream_options, self._has_good_one)
        root, given = Path(self.checkpoints_dir), {"end-of-epoch": end_of_epoch, **dict(meta)}

        mirror = self._mirror()

        def make_meta() -> dict[str, Any]:
            if "unixtime" in given:
                return given
            elsewhere = mirror.times() if mirror else ()
            return {"unixtime": clock.date_for(root, self._loader().needs(), elsewhere), **given}

        if mirror:
            mirror.before_save()
        try:
            with self._settings.saving(self.recoverables):
                save.run(root, name, make_meta)
            if checkpoint := save.checkpoint:
                kind = "end-of-epoch" if end_of_epoch else "intra-epoch"
                message = "Saved an %s checkpoint in %s"
                save.then(lambda: logger.log(verbosity, message, kind, checkpoint.path))
                self._flaws.report_saved(checkpoint, save.flaws)
                if mirror:
                    identity = Identity.of(checkpoint.path, checkpoint.meta)
                    save.then(functools.partial(mirror.saved, identity, self._loader().needs()))
        finally:
            if self._held_saves is None:
                save.release()
            else:
                self._held_saves.append(save)
        return checkpoint

    @guarded
    def wait(self) -> None:
        """Return once all saves are on disk and in the mirror, or raise what has kept them."""
        background.wait()
        if mirror := self._mirror():
            mirror.wait()

    @guarded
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
        held: list[Save] = []

        def release() -> None:
            for save in held:
                save.release()

        def see_through() -> None:
            for save in held:
                save.see_through()

        interrupts.end_if_interrupted(see_through)
        mirror = self._mirror()
        with (
            mirror.holding_back() if mirror else contextlib.nullcontext(),
            cleanup.setting(self, "_held_saves", held),
            cleanup.always(release),
        ):
            self.save_checkpoint(
                meta=meta, end_of_epoch=end_of_epoch, name=name, verbosity=verbosity
            )
            self.delete_checkpoints(
                num_to_keep=num_to_keep,
                min_keys=min_keys,
                max_keys=max_keys,
                importance_keys=[*importance_keys, *([ckpt_recency] if keep_recent else [])],
                ckpt_predicate=ckpt_predicate,
                verbosity=verbosity,
            )

    @guarded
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
        """Delete all but the `num_to_keep` best by each key. Damaged ones and averages stay."""
        if num_to_keep < 0:
            raise ValueError(f"num_to_keep must be 0 or more, not {num_to_keep}")
        if self._evaluation.forbids_changes(self):
            return
        queries: list[dict[str, Any]] = [
            *({"min_key": key} for key in as_list(min_keys)),
            *({"max_key": key} for key in as_list(max_keys)),
            *({"importance_key": key} for key in importance_keys),
        ]
        loader = self._loader()
        wanted = {r.name for r in loader.recoverables if not r.is_optional}

        def is_complete(checkpoint: Checkpoint) -> bool:
            return wanted <= set(checkpoint.paramfiles)

        def choose() -> None:
            if not if_main_process():
                return
            scanned = loader.scan(Path(self.checkpoints_dir))
            both = mirror.with_last_seen(scanned, loader.needs()) if mirror else scanned
            with cleanup.setting(self, "_to_rank", both):
                rankings = [
                    self.find_checkpoints(ckpt_predicate=ckpt_predicate, **q) for q in queries
                ]
                listed = self.list_checkpoints() if mirror or self._flaws.listed else []
            rules = [
                retention.Rule("", found, num_to_keep, is_complete, ckpt_recency in query.values())
                for query, found in zip(queries, rankings, strict=True)
            ]
            decision = retention.decide(rules, self._flaws.of, listed)
            if doomed := retention.spare_link_targets(decision.doomed):
                health.record_torn(scanned)
            deletion.carry_out(doomed, listed, self._unpublished())

        mirror = self._mirror()
        deletion = Deletion(mirror, verbosity)
        may_be_alone = versions.DELETES_ALONE and self._held_saves is None
        with versions.alone() if may_be_alone else contextlib.nullcontext():
            meeting.meet("delete_checkpoints")
            # Another rank may still be loading what is about to go.
            together(self._wait_unless_held)
            together(choose)
            deletion.tell_other_ranks(Path(self.checkpoints_dir))

    @guarded
    @cleanup.collector_paused()
    def list_checkpoints(self) -> list[Checkpoint]:
        """List the checkpoints that are not known to be damaged."""
        if tested := self._to_evaluate():
            return [tested]
        self._wait_unless_held()
        whole, flaws = [], {}
        scan = self._resume.scan if self._resume and not self._resume.chosen else self._scan
        for folder in scan(Path(self.checkpoints_dir)) if self._to_rank is None else self._to_rank:
            if not folder.damage:
                whole.append(as_checkpoint(folder))
                flaws[folder.path] = folder.flaws
            elif folder.path not in self._reported_damage:
                self._reported_damage.add(folder.path)
                for name, cause in folder.damage.items():
                    logger.warning(
                        "%s is not listed: %s is damaged: %s.", folder.origin, name, cause
                    )
        if (save := self._unpublished()) and save.checkpoint:
            whole = [c for c in whole if c.path != save.checkpoint.path] + [save.checkpoint]
            whole = [checkpoint for checkpoint in whole if checkpoint.path not in save.supersedes]
            flaws[save.checkpoint.path] = save.flaws
        self._flaws.listed = {path: found for path, found in flaws.items() if found}
        return whole

    def find_checkpoints(
        self,
        importance_key: ImportanceKey | None = None,
        max_key: str | None = None,
        min_key: str | None = None,
        ckpt_predicate: Predicate | None = None,
        max_num_checkpoints: int | None = None,
    ) -> list[Checkpoint]:
        """List the checkpoints from best to worst, by default the latest first.

        A metric that is NaN is worse than any other, and weights that are NaN are worse still.
        """
        order = order_of(importance_key, max_key, min_key)
        # So a recipe that averages its best checkpoints gets this one too, whatever its meta.
        if tested := self._to_evaluate():
            return [tested]
        ranked = best_first(self.list_checkpoints(), order, ckpt_predicate, self._flaws)
        return ranked[:max_num_checkpoints]

    @guarded
    def recover_if_possible(
        self,
        importance_key: ImportanceKey | None = None,
        max_key: str | None = None,
        min_key: str | None = None,
        ckpt_predicate: Predicate | None = None,
        device: Any = devices.NO_DEVICE,
        *,
        only: str | Iterable[str] | None = None,
    ) -> Checkpoint | None:
        """Load the best checkpoint, by default the latest, and return it. Return None if none.

        A damaged one is skipped with a warning. If all are damaged, this raises.
        `only` names the recoverables to load. The others are not touched and need no file.
        """
        loader = self._begin_load(only)
        order = order_of(importance_key, max_key, min_key)
        is_wanted = ckpt_predicate or bool

        def find(is_left: Predicate) -> Checkpoint | None:
            # A subclass may have its own idea of the best.
            return self.find_checkpoint(
                importance_key, max_key, min_key, lambda c: is_left(c) and is_wanted(c)
            )

        def load(chosen: Checkpoint) -> None:
            # A subclass's `load_checkpoint` may not know `only`.
            options = {} if only is None else {"only": loader.names}
            devices.passing_on(self.load_checkpoint, 1)(chosen, **options)

        def scan(root: Path) -> list[StoredCheckpoint]:
            # Ranks may have different recoverables, and must still choose alike.
            local = loader.scan(root, ignores_others=only is not None or not are_several())
            return mirror.with_current(local, is_certain=True) if mirror else local

        if tested := self._to_evaluate():
            with devices.given(device, "recover_if_possible"):
                load(tested)
            return tested
        mirror, keeper = self._mirror(), Keeper(self._settings, loader)
        with devices.given(device, "recover_if_possible"), agreeing(loader), keeper.guarding():
            is_joint = ranks.are_all_loading(recoverable.obj for recoverable in loader.recoverables)
            resume = (JointResume if is_joint else Resume)(
                loader,
                Path(self.checkpoints_dir),
                scan=scan,
                is_candidate=lambda c: order.applies_to(c) and is_wanted(c),
                find=find,
                load=load,
                account=explaining.Account(order, ckpt_predicate is not None, loader.purpose),
            )
            with cleanup.setting(self, "_resume", resume):
                checkpoint = resume.run()
        if checkpoint:
            keeper.finish(checkpoint)
        if mirror and if_main_process():
            if checkpoint is None:
                mirror.start_from_scratch()
            else:
                mirror.catch_up_if_behind(self._loader().needs())
        return checkpoint

    @guarded
    def load_checkpoint(
        self,
        checkpoint: Checkpoint | AnyPath,
        device: Any = devices.NO_DEVICE,
        *,
        only: str | Iterable[str] | None = None,
    ) -> None:
        """Load `checkpoint`, or the one at this path, into all recoverables or those in `only`."""
        loader = self._begin_load(only)
        checkpoint = checkpoint_for(checkpoint, Path(self.checkpoints_dir), self._scan)
        with devices.given(device, "load_checkpoint"):
            if self._resume:
                self._resume.load(loader, checkpoint)
                return
            if choice := self._evaluation.choice(self):
                loader.names = [r.name for r in loader.recoverables if may_steer_test(r.obj)]
            keeper = Keeper(self._settings, loader)
            with keeper.guarding():
                load_named(loader, checkpoint, choice.reason_for(checkpoint) if choice else "")
            keeper.finish(checkpoint)

    def _to_evaluate(self) -> Checkpoint | None:
        choice = self._evaluation.choice(self)
        return choice.find(Path(self.checkpoints_dir), self._scan) if choice else None

    def _mirror(self) -> Mirror | None:
        return self._mirroring.of(self) if self._mirroring else None

    def _scan(self, root: Path) -> list[StoredCheckpoint]:
        local, mirror = self._loader().scan(root), self._mirror()
        return mirror.with_current(local, is_certain=False) if mirror else local

    def _has_good_one(self, name: str) -> bool:
        loader, mirror = self._loader(), self._mirror()
        found: list[StoredCheckpoint] = []
        # A save does not depend on a listing, so one that fails must not end it.
        with contextlib.suppress(CheckpointError, OSError):
            found = loader.scan(Path(self.checkpoints_dir))
            found = mirror.with_last_seen(found, loader.needs()) if mirror else found
        return any(c.path.name == name and not (c.damage or c.flaws) for c in found)

    def _unpublished(self) -> Save | None:
        return next((save for save in self._held_saves or () if save.is_held), None)

    def _wait_unless_held(self) -> None:
        if not self._unpublished():
            background.wait()

    def _check_options(self) -> None:
        # Again and again, since a module may be sharded after it was added.
        streamed = filter(is_streamed, map(self._describe, self.recoverables))
        self._save_options.check_for({r.name: r.obj for r in streamed})

    def _begin_load(self, only: str | Iterable[str] | None) -> Loader:
        self._check_options()
        background.wait()
        if (base := self._save_options.base) and (if_main_process() or versions.local_rank() == 0):
            for recoverable in filter(is_streamed, map(self._describe, self.recoverables)):
                base.note(recoverable.obj)
        return dataclasses.replace(self._loader(only), purpose=purpose_of(self))

    def _loader(self, only: str | Iterable[str] | None = None) -> Loader:
        wanted = list(self.recoverables) if only is None else as_list(only)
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
            _MIRROR_TOO if self._mirroring else "",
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
