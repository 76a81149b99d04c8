"""Saves several recoverables as one checkpoint: stage, sync, publish."""

import dataclasses
import functools
import logging
import os
import queue
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from speechbrain.utils import checkpoints
from speechbrain.utils.distributed import main_process_only

from lowmem_ckpt import background, cleanup, interrupts, storage
from lowmem_ckpt.cleanup import collector_paused
from lowmem_ckpt.dropin import distributed, meeting, ranks, steps, versions
from lowmem_ckpt.dropin.base_weights import BaseWeights
from lowmem_ckpt.dropin.hooks import Recoverable
from lowmem_ckpt.dropin.inspection import Inspection, watch_over
from lowmem_ckpt.dropin.load import is_torch_recovery
from lowmem_ckpt.dropin.progress import progress_bar
from lowmem_ckpt.dropin.ranks import guarded, together
from lowmem_ckpt.dropin.versions import if_main_process
from lowmem_ckpt.formats.dcp.dtensors import local_tensor
from lowmem_ckpt.formats.dcp.index import FlatState
from lowmem_ckpt.formats.writing import Prepared, prepare
from lowmem_ckpt.state import frozen, parameter_names
from lowmem_ckpt.state.sharded import is_sharded
from lowmem_ckpt.storage.urls import path_of
from lowmem_ckpt.store import checkpoint, claims, flaws, linking, manifest, publishing
from lowmem_ckpt.store import meta as meta_file
from lowmem_ckpt.store.checkpoint import REST_SUFFIX
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.threads import uninterrupted

logger = logging.getLogger(__name__)


def states_to_write(
    name: str,
    obj: Any,
    hook: Any,
    path: Path,
    base: BaseWeights | None,
    others: Mapping[str, Any] = {},
) -> Iterator[tuple[Path, Any]]:
    """`base` is given where frozen parameters are to be left out."""
    state_dict = parameter_names.with_names(obj, obj.state_dict(), others)
    if not state_dict:
        logger.warning("%s gets an empty state dict, from %s.", path.name, type(obj).__name__)
    absent = {}
    if base and isinstance(obj, torch.nn.Module):
        absent = base.dispensable(name, obj, state_dict)
    if not steps.is_adapter_hook(hook, obj):
        if absent:
            frozen.remember(obj)
        yield path, frozen.leave_out(state_dict, absent) if absent else state_dict
        return
    trainable = {key: state_dict[key] for key in steps.trainable_keys(obj)}
    yield path, frozen.leave_out(trainable, absent) if absent else trainable
    if base:
        for key in (*trainable, *absent):
            del state_dict[key]
        if state_dict:
            yield path.with_suffix(REST_SUFFIX), state_dict


@guarded
@main_process_only
def torch_save(obj: Any, path: str | os.PathLike[str]) -> None:
    """Write `obj.state_dict()` to `path` on the main process, like SpeechBrain's hook of this name.

    The file is synced. This needs at most 32 MiB of host memory.
    """
    for target, state_dict in states_to_write("", obj, torch_save, path_of(path), base=None):
        distributed.refuse_shards(state_dict, target)
        interrupts.report_if_interrupted(functools.partial("{} may be incomplete.".format, target))
        with collector_paused():
            prepare(state_dict, "torch", target).write(target, StreamOptions())


def is_streamed(recoverable: Recoverable) -> bool:
    hook = recoverable.save_hook
    is_stock = any(hook is stock for stock in (torch_save, *versions.STOCK_SAVE_HOOKS))
    return is_stock or steps.is_adapter_hook(hook, recoverable.obj)


def _is_streamed_back(recoverable: Recoverable) -> bool:
    hook, obj = recoverable.load_hook, recoverable.obj
    has_weights = isinstance(obj, torch.nn.Module | torch.optim.Optimizer)
    return has_weights and (is_torch_recovery(hook) or steps.is_adapter_hook(hook, obj))


@dataclasses.dataclass(frozen=True)
class SaveOptions:
    format: str = "torch"
    background: bool = False
    links: bool = False
    # Given where frozen parameters are left out.
    base: BaseWeights | None = None
    # Among those that change, frozen weights would be uploaded again with each part of the file.
    has_frozen_in_front: bool = False

    def check_for(self, objects: Mapping[str, object]) -> None:
        """Raise if one of these cannot be saved with them."""
        chosen = {
            "background=True": self.background,
            'frozen="link"': self.links,
            'frozen="skip"': self.base,
        }
        distributed.refuse_options(filter(chosen.get, chosen), objects)


class Save:
    """One save, as one rank sees it.

    The main process has a `_staged` folder, as has the first rank of a node with its own disk.
    """

    def __init__(
        self,
        recoverables: Sequence[Recoverable],
        options: SaveOptions,
        stream: StreamOptions,
        is_worth_keeping: Callable[[str], bool],
    ) -> None:
        """`is_worth_keeping` tells whether a checkpoint without a flaw has a given name."""
        self._is_worth_keeping = is_worth_keeping
        self._inspection = Inspection(stream)
        self.flaws: list[flaws.Flaw] = []
        self._recoverables = recoverables
        self._options = options
        self._stream = stream
        # Ranks that take no part in this save would not know to wait for it.
        is_alone = ranks.are_several() and versions.is_alone()
        self._in_background = options.background and background.is_possible() and not is_alone
        self._staged: publishing.Staged | None = None
        self._has_own_disks = False
        self._copies: list[tuple[Path, Prepared]] = []
        # Tensors that two recoverables have in common are copied once.
        self._shared: dict[Any, Any] = {}
        self._from_hooks: list[Path] = []
        self._shard_folders: list[Path] = []
        self._synced: dict[Path, manifest.FileInfo] = {}
        self._notes: dict[Path, dict[str, Any]] = {}
        self.is_held = True
        # An interrupt inside `Event.set` could leave its lock held.
        self._releases: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._job: background.Job | None = None
        self._is_abandoned = False
        self._published: list[Path] = []
        self._afterwards: list[Callable[[], None]] = []
        self.checkpoint: checkpoints.Checkpoint | None = None
        # What will be deleted once this is published.
        self.supersedes: set[Path] = set()

    def run(self, root: Path, name: str | None, make_meta: Callable[[], Mapping[str, Any]]) -> None:
        """All ranks call this. If it raises on one, it raises on all, and nothing has changed.

        In the background it returns early, and publishes nothing before `release`.
        """
        self._links = self._options.links and name is None
        published = self._published
        interrupts.report_if_interrupted(
            lambda: f"{published[0]} was saved." if published else None
        )
        interrupts.end_if_interrupted(self._abandon)
        with cleanup.always(self._end_unless_in_background):
            meeting.meet("save_checkpoint")
            # Before anything is staged, or the note of a failure would be cleared unread.
            together(background.wait)
            begun = together(lambda: self._begin(root, name, make_meta))
            sharded = [r.name for r in self._recoverables if is_streamed(r) and is_sharded(r.obj)]
            if sharded:
                distributed.require_all_ranks(sharded[0])
            if not begun:  # This rank is alone in the call, and is not the main process.
                return
            self._token, _, of_main = begun.partition(" ")
            folder = self._find_folder(root, Path(of_main))
            objects = [recoverable.obj for recoverable in self._recoverables]
            with progress_bar("Saving checkpoint", lambda: _estimate_bytes(objects)) as count:
                stream = dataclasses.replace(self._stream, on_progress=count)
                for recoverable in self._recoverables:
                    if recoverable.name in sharded:
                        self._write_shards(recoverable, folder, stream)
                    else:
                        together(functools.partial(self._write, recoverable, folder, stream))
                if any(ranks.from_each(lambda: self._take_hooks_files(folder))):
                    self._gather_flaws()
                if self._has_own_disks:
                    self._publish_on_each_disk()
                elif not self._in_background:
                    together(self._publish_and_close)
            if self._in_background:
                self._go_on_in_background(folder)

    def _end_unless_in_background(self) -> None:
        if not self._job:
            self._close()
            self.release()

    def _abandon(self) -> None:
        """An interrupted call leaves no thread behind, so its save ends here."""
        self._is_abandoned = True
        if self._job:
            self._job.dismiss()
        self._close()

    def see_through(self) -> None:
        """Wait for its thread. An error is left for the next call to raise."""
        self.release()
        if self._job:
            self._job.crew.wait()

    def _stop_if_abandoned(self, *_: object) -> None:
        if self._is_abandoned:
            raise background.Abandoned("its call was interrupted")

    def then(self, action: Callable[[], None]) -> None:
        """Run `action` once the checkpoint is published."""
        if self.is_held:
            self._afterwards.append(action)
        else:
            action()

    def release(self) -> None:
        self.is_held = False
        self._releases.put(None)

    def _begin(
        self, root: Path, name: str | None, make_meta: Callable[[], Mapping[str, Any]]
    ) -> str | None:
        if not if_main_process():
            return None
        content = meta_file.encode(make_meta())
        try:
            self._meta = meta_file.decode(content)
        except meta_file.UnreadableMetaError as error:
            raise ValueError(f"This meta cannot be saved: {error}.") from None
        # The program may change its directory while a thread still writes.
        self._root = root
        return self._stage(root.absolute() if self._in_background else root, name, content)

    @uninterrupted
    def _stage(self, root: Path, name: str | None, content: bytes) -> str:
        self._staged = publishing.Staged(root, name)
        self._staged.write_meta(content)
        # A mount of a bucket cannot link, and to compare would be to download.
        self._links &= not self._staged.is_in_place
        return f"{self._staged.token} {self._staged.folder}"

    def _find_folder(self, root: Path, of_main: Path) -> Path:
        """Return where this rank writes. A node that cannot see `of_main` stages its own."""

        @uninterrupted
        def stage() -> str | None:
            if self._staged:
                return None
            self._staged = distributed.stage_if_apart(root, of_main.name, self._token)
            return "apart" if self._staged else None

        if not ranks.can_talk():
            return of_main
        self._has_own_disks = any(ranks.from_each(stage))
        if self._has_own_disks and self._options.background:
            raise ValueError(distributed.NO_BACKGROUND)
        if storage.is_folder(hidden := claims.hidden_folder(root, self._token)):
            return hidden
        if not claims.is_visible(root, self._token):
            return of_main
        # An empty folder may exist only in the memory of the main process's mount.
        shared = root / of_main.name
        storage.make_folders(shared)
        return shared

    def _objects(self) -> dict[str, Any]:
        return {recoverable.name: recoverable.obj for recoverable in self._recoverables}

    def _write_shards(self, recoverable: Recoverable, folder: Path, stream: StreamOptions) -> None:
        distributed.require_shared_disk(recoverable.name, self._has_own_disks)
        path = folder / f"{recoverable.name}{checkpoint.SUFFIX}"
        name, obj, hook = recoverable.name, recoverable.obj, recoverable.save_hook
        states = states_to_write(name, obj, hook, path, None, self._objects())

        def inspected_state() -> FlatState:
            state = FlatState(next(states)[1])
            self._inspection.check_weights(obj, path, watch_over(obj))
            if self._staged:
                self._inspection.check_shard_index(recoverable, path, state)
            return state

        self._synced.update(written := distributed.write_shards(inspected_state, path, stream))
        self._notes.update({file: {"partial": True} for file in written})
        self._shard_folders.append(path)

    def _write(self, recoverable: Recoverable, folder: Path, stream: StreamOptions) -> None:
        name, obj, hook = recoverable.name, recoverable.obj, recoverable.save_hook
        path = folder / f"{name}{checkpoint.SUFFIX}"
        if hook is None:
            raise RuntimeError(
                f'Don\'t know how to save "{name}", a {type(obj)}. Give it a custom save hook, '
                "or use `register_checkpoint_hooks` on its class."
            )
        if not is_streamed(recoverable):
            # On a shared disk, the first ranks of all nodes would write one file at once.
            if not versions.is_main_only_in_name(hook):
                hook(obj, path)
            self._from_hooks.append(path)
            if self._staged or is_sharded(obj):
                self._inspection.check_weights(obj, path, watch_over(obj), written=0)
        elif self._staged:
            self._stream_out(recoverable, path, stream)

    def _stream_out(self, recoverable: Recoverable, path: Path, stream: StreamOptions) -> None:
        # A load hook of the user's expects what `torch.save` writes.
        options = self._options if _is_streamed_back(recoverable) else SaveOptions()
        name, obj, hook = recoverable.name, recoverable.obj, recoverable.save_hook
        # As in SpeechBrain, a collective inside `state_dict()` must not wait for the others.
        with versions.alone():
            states = list(states_to_write(name, obj, hook, path, options.base, self._objects()))
        sorts = options.has_frozen_in_front and isinstance(obj, torch.nn.Module)
        is_in_front = frozen.is_memory_of(obj) if sorts else None
        watch, written = watch_over(obj), 0
        for target, state_dict in states:
            distributed.refuse_shards(state_dict, target)
            with collector_paused():
                prepared = prepare(state_dict, options.format, target.name, is_in_front=is_in_front)
                self._inspection.check_index(recoverable, target, state_dict, prepared.draft)
                prepared.watch = watch
                self._take(target, prepared, stream)
                written += prepared.nbytes
            if frozen.left_out(state_dict):
                self._notes.setdefault(target, {})["partial"] = True
        self._inspection.check_weights(obj, path, watch, written, [state for _, state in states])

    def _take(self, path: Path, prepared: Prepared, stream: StreamOptions) -> None:
        if self._in_background:
            prepared.snapshot(stream, self._shared)
            self._copies.append((path, prepared))
        else:
            self._store(path, prepared, stream)

    def _store(self, path: Path, prepared: Prepared, stream: StreamOptions) -> None:
        written = None
        if self._links:
            written = linking.link_if_equal(path, lambda earlier: prepared.equals(earlier, stream))
        written = written or prepared.write(path, stream)
        self._synced[path] = manifest.FileInfo(**vars(written))

    def _take_hooks_files(self, folder: Path) -> str | None:
        """Return any text if this rank has found a flaw, in these files or earlier."""
        if self._staged:
            for recoverable in (r for r in self._recoverables if not is_streamed(r)):
                path = folder / f"{recoverable.name}{checkpoint.SUFFIX}"
                self._inspection.check_hook_file(recoverable, path)
                if not self._has_own_disks:
                    distributed.check_hook_file(recoverable, path)
        elif distributed.leads_another_node() and storage.is_folder(folder):
            # The main process cannot sync what they left in another node's cache.
            storage.sync_tree(folder, self._shard_folders)
        return "flawed" if self._inspection.flaws else None

    def _gather_flaws(self) -> None:
        found = [flaw for of_rank in ranks.exchange(self._inspection.flaws) for flaw in of_rank]
        self.flaws = list({(flaw.file, flaw.kind): flaw for flaw in reversed(found)}.values())[::-1]
        together(self._give_way)

    def _give_way(self) -> None:
        """A flawed save must not replace a good checkpoint under a reused name."""
        staged = self._staged
        if staged and if_main_process() and staged.name is not None:
            taken = staged.choose_target().name
            if self._is_worth_keeping(taken):
                staged.name = f"{staged.name}{flaws.NAME_SUFFIX}"
                logger.warning("%s is kept, since the save that would replace it is flawed.", taken)

    def _publish_on_each_disk(self) -> None:
        def publish_on_main() -> str | None:
            if if_main_process():
                self._publish()
            return self.checkpoint and self.checkpoint.path.name

        def publish_alike() -> None:
            if self._staged and not if_main_process():
                self._staged.name = name.removeprefix(f"{checkpoint.PREFIX}+")
                self._publish()

        def finish() -> None:
            if self._staged:
                self._staged.delete_replaced()
            self._close()

        distributed.copy_missing(self._staged.folder if self._staged else None)
        name = together(publish_on_main)
        together(publish_alike)
        # Only now, or a kill under a reused name could leave no checkpoint that all nodes have.
        together(finish)

    def _publish_and_close(self) -> None:
        """No rank returns while the save's lock file is still there."""
        self._publish()
        self._close()

    @uninterrupted
    def _publish(self) -> None:
        if not self._staged:
            return
        if self._links:
            for path in [*self._synced, *filter(linking.link_written, self._from_hooks)]:
                self._notes.setdefault(path, {})["link_inode"] = storage.at(path).status(path).inode
        names = list(storage.listing(self._staged.folder))
        self._staged.write_manifest(self._synced, self._notes, self.flaws)
        path = self._staged.publish(keep_replaced=self._has_own_disks)
        self._published.append(path)
        if if_main_process():
            self._describe(path, names)

    def _describe(self, path: Path, names: list[str]) -> None:
        path = self._root / path.name
        self.checkpoint = checkpoints.Checkpoint(path, self._meta, checkpoint.files_of(path, names))

    def _go_on_in_background(self, folder: Path) -> None:
        self._shared.clear()
        if self._staged:
            names = [*storage.listing(folder), *(path.name for path, _ in self._copies)]
            self._describe(self._staged.choose_target(), names)
            work = functools.partial(self._finish, ranks.are_several())
        else:
            # A rank that lists too early would load another checkpoint than the main process.
            work = functools.partial(
                publishing.follow, folder, self._token, self._stop_if_abandoned
            )
        self._job = background.Job(work, self.release)
        self._job.start()

    def _finish(self, has_followers: bool) -> None:
        assert self._staged
        stream = dataclasses.replace(self._stream, on_progress=self._stop_if_abandoned)
        try:
            while self._copies:
                self._store(*self._copies.pop(0), stream)
            self._releases.get()
            self._stop_if_abandoned()
            self._publish()
            for action in self._afterwards:
                action()
        except BaseException as error:
            if has_followers:
                self._staged.give_up(f"{type(error).__name__}: {error}")
            raise
        finally:
            self._close()

    def _close(self) -> None:
        self._copies.clear()
        self._shared.clear()
        self._recoverables = ()
        self._is_worth_keeping = lambda name: False  # It would keep the recoverables alive.
        if self._staged:
            self._staged.close()
        self._staged = None


def _estimate_bytes(recoverables: Iterable[object]) -> int:
    """Count the live tensors, since `state_dict()` may run hooks or collectives."""
    values: list[object] = []
    for obj in recoverables:
        if isinstance(obj, torch.nn.Module):
            values += [*obj.parameters(), *obj.buffers()]
        elif isinstance(obj, torch.optim.Optimizer):
            states = getattr(obj, "state", {}).values()
            values += [v for state in states if isinstance(state, dict) for v in state.values()]
    return sum(
        local_tensor(value).numel() * value.element_size()
        for value in values
        if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)
    )
