"""Both places record the run's id, so that a copied YAML cannot mix two experiments."""

import contextlib
import logging
import secrets
from pathlib import Path

from lowmem_ckpt import storage, text_files
from lowmem_ckpt.errors import OtherRunError
from lowmem_ckpt.storage.urls import Url
from lowmem_ckpt.store import health
from lowmem_ckpt.store.checkpoint import PREFIX
from lowmem_ckpt.store.mirror.remote import Remote, Survey
from lowmem_ckpt.store.names import Identity

logger = logging.getLogger(__name__)

FILE_NAME = "RUN_ID"


def new() -> str:
    return secrets.token_hex(8)


def note_if_empty(root: Path, url: Url, own: str | None) -> None:
    """Call this before a save. The URL stands for the id that the folder has yet to adopt."""
    with contextlib.suppress(OSError):
        if not storage.exists(root / FILE_NAME) and _is_empty(root):
            _write(root, own or str(url))


def join(root: Path, remote: Remote, own: str | None, may_begin: bool) -> Survey:
    """Survey the mirror, and raise if it is another run's. `may_begin` gives it an id.

    `own` is the id of a run that has started from scratch, and so must adopt no other.
    """
    survey, ours = remote.survey(), _read(root)
    is_free = ours == str(remote.url) or (not ours and _is_empty(root))
    if is_free and own:
        ours, is_free = own, False
    proposed = None
    if survey.run_id is None:
        if not may_begin:
            return survey
        proposed = ours if ours and "://" not in ours else new()
        if not is_free:
            _write(root, ours := proposed)
        survey = remote.propose_run_id(survey, proposed)
    if survey.run_id is None or survey.run_id == ours:
        return survey
    # Another rank may have adopted it and downloaded a checkpoint since `ours` was read.
    if not (is_free or (not ours and _has_one_of(root, survey)) or _read(root) == survey.run_id):
        raise _other_run(root, remote.url, ours, survey.run_id)
    if survey.run_id != proposed:
        logger.warning(
            "%s adopts the run %s from its mirror %s (checkpoints there: %d). If this is meant to "
            "be a new experiment, stop it and give it a mirror of its own.",
            *(root, survey.run_id, remote.url, len(survey.current())),
        )
    with contextlib.suppress(OSError):
        _write(root, survey.run_id)
    return survey


def _is_empty(root: Path) -> bool:
    return not (storage.exists(root) and any(n.startswith(PREFIX) for n in storage.listing(root)))


def _has_one_of(root: Path, survey: Survey) -> bool:
    mirrored = {record.identity for record in survey.committed.values()}
    return any(c.meta and Identity.of(c.path, c.meta) in mirrored for c in health.scan(root))


def _read(root: Path) -> str | None:
    with contextlib.suppress(FileNotFoundError):
        return text_files.decode(storage.read(root / FILE_NAME)).strip() or None
    return None


def _write(root: Path, text: str) -> None:
    storage.make_folders(root)
    # Several ranks may write at once.
    storage.replace(root / FILE_NAME, f"{text}\n".encode(), draft_id=secrets.token_hex(4))


def _other_run(root: Path, url: Url, ours: str | None, theirs: str) -> OtherRunError:
    which = f"the run {ours}" if ours and "://" not in ours else "another run"
    return OtherRunError(
        f"{root} belongs to {which}, and its mirror {url} to the run {theirs}. Give each "
        f"experiment a mirror of its own. If these are one after all, write {theirs} into "
        f"{root / FILE_NAME}."
    )
