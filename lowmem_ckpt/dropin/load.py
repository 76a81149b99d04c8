"""Loads one checkpoint folder, and keeps the record of its damage."""

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from speechbrain.utils.checkpoints import Checkpoint

from lowmem_ckpt.dropin import ranks, steps
from lowmem_ckpt.dropin.hook_steps import is_speechbrains
from lowmem_ckpt.dropin.hooks import Recoverable
from lowmem_ckpt.dropin.restore import is_torch_recovery, restore
from lowmem_ckpt.dropin.steps import Request, log_edit, was_edited
from lowmem_ckpt.errors import CheckpointError, Finding, damaged, finding_of, replaced
from lowmem_ckpt.formats.kinds import is_sharded_folder
from lowmem_ckpt.formats.tensor_file import verify_if_zip
from lowmem_ckpt.store import manifest, meta
from lowmem_ckpt.store.checkpoint import SUFFIX, TORN, Folder, Needs, scan, unixtime_of
from lowmem_ckpt.store.damage import DamageLog
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.source import Source


@dataclass
class Loader:
    names: Sequence[str]
    describe: Callable[[str], Recoverable]
    allow_partial_load: bool
    options: StreamOptions
    verify_first: bool
    damage_log: DamageLog
    # Whether damage to the files of other recoverables is no reason to skip a checkpoint.
    ignores_others: bool = False
    # The recoverables that failed loads have touched.
    changed: list[str] = field(default_factory=list)

    @property
    def recoverables(self) -> list[Recoverable]:
        return list(map(self.describe, self.names))

    @property
    def needs(self) -> Needs:
        required = [r.name for r in self.recoverables if not r.is_optional]
        return Needs(
            required=[] if self.allow_partial_load else required,
            never_empty=[
                r.name
                for r in self.recoverables
                if is_torch_recovery(r.load_hook) or is_speechbrains(r.load_hook)
            ],
        )

    def scan(self, root: Path) -> list[Folder]:
        folders = scan(root, self.needs, self.damage_log)
        for folder in folders if self.ignores_others else ():
            folder.forget_damage_except(self.names)
        return folders

    def record_torn(self, root: Path) -> None:
        """A torn checkpoint is known by the older ones, which may be about to go."""
        for folder in self.scan(root):
            for name, cause in folder.damage.items():
                if cause is TORN:
                    self.damage_log.add(folder.path, name, cause)

    def load(self, checkpoint: Checkpoint, unixtime: float | None) -> None:
        """Load the files of the save that was made at `unixtime`, and of no other."""
        folder = Path(checkpoint.path)

        def require_same_save() -> None:
            # Under a reused name, the files that were opened could come from two saves.
            if unixtime_of(folder) != unixtime:
                raise replaced(folder)
            if is_meta_edited:
                log_edit(folder / meta.FILE_NAME)

        entries = {folder / name: entry for name, entry in (manifest.read(folder) or {}).items()}
        try:
            is_meta_edited = self._check_meta(folder / meta.FILE_NAME, entries)
            present = [r for r in self.recoverables if self._has_file(checkpoint, r)]
            requests = [_request(checkpoint, recoverable, entries) for recoverable in present]
            requests += _rests(requests, entries)
            self._check_hook_folders(requests, entries)
            restore(
                requests,
                self.options,
                self.changed,
                self.verify_first,
                require_same_save,
                self._refresh,
            )
        except CheckpointError as error:
            finding = finding_of(error)
            is_same_save = unixtime is not None and unixtime_of(folder) == unixtime
            if finding and finding.is_certain and is_same_save:
                self.record(folder, finding)
            raise
        if self.options.verify:
            self.damage_log.clear(folder, [Path(request.path).name for request in requests])

    def record(self, folder: Path, finding: Finding) -> None:
        if (path := Path(finding.path)).is_relative_to(folder):
            self.damage_log.add(folder, path.relative_to(folder).as_posix(), finding.cause)

    def _check_hook_folders(
        self, requests: list[Request], entries: Mapping[Path, manifest.FileInfo]
    ) -> None:
        """Check the files inside a `<name>.ckpt` that is a folder."""
        # They are often shards, and each rank would read those of all.
        if not self.options.verify or ranks.are_several():
            return
        folders = {Path(r.path) for r in requests if not is_sharded_folder(r.path)}
        for path, entry in entries.items():
            if folders.intersection(path.parents) and path.is_file() and was_edited(path, entry):
                with contextlib.closing(Source(path)) as source:
                    verify_if_zip(source, self.options)
                log_edit(path)

    def _refresh(self, request: Request) -> Request:
        now = self.describe(request.name)
        if now.obj is request.obj and now.load_hook is request.hook:
            return request
        return replace(request, obj=now.obj, hook=now.load_hook)

    def _check_meta(self, path: Path, entries: Mapping[Path, manifest.FileInfo]) -> bool:
        """Raise for damage, and return whether the file was edited."""
        if not path.exists():
            return False  # A `Checkpoint` can be put together by hand.
        try:
            meta.decode(path.read_bytes())
        except meta.UnreadableMetaError as error:
            raise damaged(path, error) from None
        return self.options.verify and was_edited(path, entries.get(path))

    def _has_file(self, checkpoint: Checkpoint, recoverable: Recoverable) -> bool:
        folder, file_name = Path(checkpoint.path), f"{recoverable.name}{SUFFIX}"
        path = checkpoint.paramfiles.get(recoverable.name)
        # A path that the user has put there may mean anything to the user's hook.
        if path is not None and (path != folder / file_name or path.exists()):
            return True
        if path is not None and not folder.exists():
            raise replaced(folder)
        if self.allow_partial_load:
            return False
        missing = f'{folder} has no {file_name} for "{recoverable.name}"'
        if recoverable.is_optional:
            warnings.warn(f"{missing}, which is left as it is.", stacklevel=2)
            return False
        for found in self.scan(folder.parent) if folder.exists() else ():
            if found.path == folder and file_name in found.damage:
                raise damaged(folder / file_name, found.damage[file_name])
        raise CheckpointError(
            f"{missing}. To load without it, name the others in `only=`, add it with "
            "`optional_load=True`, or set `allow_partial_load=True`."
        )


def _rests(requests: list[Request], entries: Mapping[Path, manifest.FileInfo]) -> list[Request]:
    """What `frozen="skip"` has saved of an `AdaptedModel` beside its trainable parameters."""
    rests = []
    for request in (r for r in requests if steps.is_own_hook(r.hook, r.obj)):
        path = steps.rest_of(request.path)
        if path.exists():
            entry = entries.get(path)
            rests.append(replace(request, path=path, entry=entry, make_step=steps.RestStep))
        elif path in entries:
            if not path.parent.exists():
                raise replaced(path.parent)
            raise CheckpointError(
                f'{path} is missing, with the buffers of "{request.name}". Put it back, or load '
                "the adapters alone with a Pretrainer."
            )
    return rests


def _request(
    checkpoint: Checkpoint, recoverable: Recoverable, entries: Mapping[Path, manifest.FileInfo]
) -> Request:
    name, obj, hook = recoverable.name, recoverable.obj, recoverable.load_hook
    if hook is None:
        raise CheckpointError(
            f'Don\'t know how to load "{name}", a {type(obj)}. Give it a custom load hook, or use '
            "`register_checkpoint_hooks` on its class."
        )
    path = checkpoint.paramfiles[name]
    return Request(name, obj, path, hook, checkpoint.meta["end-of-epoch"], entries.get(Path(path)))
