"""Shows a bucket as folders, in which a mirror's checkpoints look as they do on a disk."""

import contextlib
import dataclasses
import errno
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, cast

from zlib_ng import zlib_ng

from lowmem_ckpt import storage
from lowmem_ckpt.errors import AnyPath, BucketError, DamagedDataError, damaged, replaced
from lowmem_ckpt.storage.bucket import Bucket, Object
from lowmem_ckpt.storage.interface import BytesSource, Listed, Sink, Source, Status, Storage
from lowmem_ckpt.storage.ranges import PART, RemoteSource, parts_within
from lowmem_ckpt.storage.urls import Url, is_url, url_of
from lowmem_ckpt.store import meta, shelves
from lowmem_ckpt.store.checkpoint import PREFIX
from lowmem_ckpt.store.mirror.records import INLINE, File, Record
from lowmem_ckpt.store.mirror.remote import FOLDER, Remote, Survey
from lowmem_ckpt.streaming.options import StreamOptions

_A_FOLDER = Status("folder", 0)


@contextlib.contextmanager
def reading_buckets(
    paths: Iterable[Any],
    options: Mapping[str, Any] | None = None,
    buffer_size: int = StreamOptions.buffer_size,
) -> Iterator[None]:
    """Inside, the URLs among `paths` can be used like folders. A bucket is listed once."""
    urls = {url.bucket: url for url in map(url_of, filter(is_url, paths))}
    with contextlib.ExitStack() as stack:
        for name, url in urls.items():
            view = View(Bucket(url, options), buffer_size)
            stack.enter_context(storage.mounted(name, view))
        yield


def mirror_at(root: Path) -> tuple[Remote, Survey] | None:
    return _view_at(root).mirror_at(url_of(root))


def record_at(checkpoint: Path) -> Record | None:
    inside = _view_at(checkpoint).inside(url_of(checkpoint))
    return inside.record if inside and not inside.name else None


def parts_below(path: Path) -> list[tuple[str, int, int]] | None:
    """Return the name, size and number of uses of each. None outside a mirrored checkpoint."""
    view = _view_at(path)
    if not ((inside := view.inside(url_of(path))) and (mirror := view.mirror_at(inside.root))):
        return None
    record, uses, found = inside.record, mirror[1].uses, []
    for name in (n for n in (*record.inline, *record.files) if Path(n).is_relative_to(inside.name)):
        if file := record.files.get(name):
            sizes = (min(PART, file.size - start) for start in range(0, file.size, PART))
            found += [(p, size, uses[p]) for p, size in zip(file.parts, sizes, strict=True)]
        else:
            found.append((f"{inside.token}/{name}", len(record.inline[name]), 1))
    return found


def _view_at(url: Path) -> "View":
    """Inside `reading_buckets`, no other storage holds a URL."""
    return cast(View, storage.at(url))


class _Inside(NamedTuple):
    """A path in a mirrored checkpoint."""

    root: Url
    token: str
    record: Record
    # Empty for the checkpoint itself.
    name: str


class View(Storage):
    """Only a checkpoint's own descriptions can be written, and only by way of a draft."""

    def __init__(self, bucket: Bucket, buffer_size: int) -> None:
        self._bucket = bucket
        # The rest is for the reader's own buffer.
        self._room = threading.Semaphore(parts_within(buffer_size * 3 // 4))
        self._listings: dict[str, tuple[dict[str, Object], Sequence[str]]] = {}
        self._mirrors: dict[Url, tuple[Remote, Survey, dict[str, tuple[str, Record]]]] = {}
        self._drafts: dict[Url, bytearray] = {}

    def show(self, remote: Remote, survey: Survey) -> None:
        self._mirrors[remote.url] = remote, survey, survey.by_name()
        for shelf in survey.rollbacks.by_id:
            url = remote.url / shelves.FOLDER / shelf
            self._mirrors[url] = remote, survey, survey.by_name(shelf)

    def mirror_at(self, root: Url) -> tuple[Remote, Survey] | None:
        self._checkpoints(root)
        return self._mirrors[root][:2] if root in self._mirrors else None

    def refresh(self, folder: AnyPath) -> None:
        self._listings.clear()
        for url, (remote, _, _) in list(self._mirrors.items()):
            if url == remote.url and url.is_relative_to(url_of(folder)):
                self.show(remote, remote.survey())

    def reclaim(self, folder: AnyPath) -> None:
        if url_of(folder) in self._mirrors:
            self._mirrors[url_of(folder)][0].collect()

    def list(self, folder: AnyPath) -> dict[str, Listed]:
        if self.status(folder).kind != "folder":
            _fail(errno.ENOTDIR, folder)
        url = url_of(folder)
        if inside := self.inside(url):
            return _listing(inside.record, inside.name)
        objects, folders = self._children(url)
        folders = [*(name for name in folders if name != FOLDER), *self._checkpoints(url)]
        folders += self._shelves(url) or [shelves.FOLDER] * bool(
            self._shelves(url / shelves.FOLDER)
        )
        return {**dict.fromkeys(objects, Listed(False)), **dict.fromkeys(folders, Listed(True))}

    def status(self, path: AnyPath, follow_links: bool = True) -> Status:
        url = url_of(path)
        if inside := self.inside(url):
            record, name = inside.record, inside.name
            if not name or name in record.folders:
                return _A_FOLDER
            if name not in record.inline and name not in record.files:
                _fail(errno.ENOENT, path)
            size = len(record.inline[name]) if name in record.inline else record.files[name].size
            return Status("file", size, inode=hash((record.identity, name)))
        if self._shelves(url) or (url.name and url.name in self._shelves(url.parent)):
            return _A_FOLDER
        # A user's keys may allow no listing above the folder.
        is_known = url.parent.key in self._listings
        if not url.key or url in self._mirrors or (not is_known and any(self._children(url))):
            return _A_FOLDER
        objects, folders = self._children(url.parent)
        if url.name in folders:
            return _A_FOLDER
        if not (found := objects.get(url.name)):
            _fail(errno.ENOENT, path)
        return Status("file", found.size, int(found.unixtime * 1e9), inode=hash((url, found.etag)))

    def open(self, path: AnyPath) -> Source:
        url, status = url_of(path), self.status(path)
        if status.kind == "folder":
            _fail(errno.EISDIR, path)
        source: Source
        if not (inside := self.inside(url)):
            etag = self._children(url.parent)[0][url.name].etag
            return RemoteSource(url, status, functools.partial(self._fetch, url, etag), self._room)
        if (data := inside.record.inline.get(inside.name)) is not None:
            source = BytesSource(data, url, status)
            source.crc32 = zlib_ng.crc32(data)
        else:
            file = inside.record.files[inside.name]
            fetch = functools.partial(self._fetch_part, url, inside, file)
            source = RemoteSource(url, status, fetch, self._room)
            source.crc32 = file.crc32
        return source

    def _fetch(self, url: Url, etag: str | None, start: int, end: int) -> Iterator[memoryview]:
        try:
            yield from self._bucket.chunks(url.key, start, end, etag)
        except FileNotFoundError:
            raise replaced(url) from None

    def _fetch_part(
        self, url: Url, inside: _Inside, file: File, start: int, end: int
    ) -> Iterator[memoryview]:
        remote, (number, first) = self._mirrors[inside.root][0], divmod(start, PART)
        part = file.parts[number]
        try:
            yield from self._bucket.chunks(remote.key_of(part), first, first + end - start, None)
        except FileNotFoundError:
            self.show(remote, survey := remote.survey())
            if inside.token not in survey.committed:
                raise replaced(url) from None
            cause = DamagedDataError("a part of it is missing from the bucket")
            raise damaged(url, cause) from None

    def create(self, path: AnyPath) -> Sink:
        self._drafts[url_of(path)] = draft = bytearray()
        return _Draft(draft.extend)

    def rename(self, path: AnyPath, target: AnyPath, replaces_file: bool = False) -> None:
        url, data = url_of(target), self._drafts.pop(url_of(path), None)
        if data is None or url.name not in INLINE:
            raise BucketError(f"{url} cannot be written: only a mirror puts files into a bucket.")
        if inside := self.inside(url):
            self._amend(inside, inline={**inside.record.inline, inside.name: bytes(data)})
        else:
            self._bucket.put(url.key, bytes(data))
            self._listings.clear()

    def delete(self, path: AnyPath, is_folder: bool = False) -> None:
        url = url_of(path)
        is_folder = self.status(url).kind == "folder"
        if not (inside := self.inside(url)):
            names = self._bucket.objects(url.key) if is_folder else [""]
            for is_meta in (True, False):
                keys = [(url / n).key for n in names if (n == meta.FILE_NAME) == is_meta]
                self._bucket.delete(keys)
            self._listings.clear()
        elif not inside.name:
            remote, survey, _ = self._mirrors[inside.root]
            self.show(remote, remote.delete(survey, [inside.token]))
        else:
            record = inside.record

            def stays(name: str) -> bool:
                return not Path(name).is_relative_to(inside.name)

            self._amend(
                inside,
                files={name: file for name, file in record.files.items() if stays(name)},
                inline={name: data for name, data in record.inline.items() if stays(name)},
                folders=list(filter(stays, record.folders)),
                position=None,
            )

    def _amend(self, inside: _Inside, **changes: Any) -> None:
        remote, survey, _ = self._mirrors[inside.root]
        if inside.record.may_use is None:
            changed = dataclasses.replace(inside.record, **changes)
            self.show(remote, remote.amend(survey, inside.token, changed))

    def _children(self, url: Url) -> tuple[dict[str, Object], Sequence[str]]:
        if url.key not in self._listings:
            self._listings[url.key] = self._bucket.children(url.key)
        return self._listings[url.key]

    def _checkpoints(self, root: Url) -> dict[str, tuple[str, Record]]:
        self._shelves(root.parent)  # If `root` is one, this brings its mirror into view.
        if root not in self._mirrors and FOLDER in self._children(root)[1]:
            remote = Remote(root, self._bucket)
            self.show(remote, remote.survey())
        return self._mirrors[root][2] if root in self._mirrors else {}

    def _shelves(self, folder: Url) -> Sequence[str]:
        """Those with checkpoints on them, if this is the folder that a mirror has them in."""
        if folder.name != shelves.FOLDER or len(folder.parts) < 3:
            return []
        self._checkpoints(folder.parent)
        return [
            url.name for url, shown in self._mirrors.items() if url.parent == folder and shown[2]
        ]

    def inside(self, url: Url) -> _Inside | None:
        parts = url.parts
        for depth in (n for n in range(2, len(parts)) if parts[n].startswith(f"{PREFIX}+")):
            root = Url(*parts[:depth])
            if found := self._checkpoints(root).get(parts[depth]):
                return _Inside(root, *found, "/".join(parts[depth + 1 :]))
        return None


class _Draft(Sink):
    def __init__(self, append: Callable[[memoryview], None]) -> None:
        self._append = append

    def write(self, views: Sequence[memoryview], offset: int) -> None:
        for view in views:
            self._append(view)


def _listing(record: Record, folder: str) -> dict[str, Listed]:
    kinds = dict.fromkeys([*record.files, *record.inline], False) | dict.fromkeys(
        record.folders, True
    )
    split = ((name.rpartition("/"), is_folder) for name, is_folder in kinds.items())
    return {name: Listed(is_folder) for (above, _, name), is_folder in split if above == folder}


def _fail(code: int, path: AnyPath) -> NoReturn:
    raise OSError(code, os.strerror(code), os.fspath(path))
