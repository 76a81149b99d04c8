"""Copies a published checkpoint to the mirror, but for the parts that are there already."""

import contextlib
import functools
import hashlib
import math
import mmap
import threading
from collections.abc import Iterable
from typing import NamedTuple

from zlib_ng import zlib_ng

from lowmem_ckpt import storage
from lowmem_ckpt.storage.interface import Source
from lowmem_ckpt.storage.ranges import PART, parts_within
from lowmem_ckpt.store import copying, position
from lowmem_ckpt.store.checkpoint import StoredCheckpoint
from lowmem_ckpt.store.mirror import beside
from lowmem_ckpt.store.mirror.records import INLINE, File, Record
from lowmem_ckpt.store.mirror.remote import Remote, Survey, upload_of
from lowmem_ckpt.store.names import Identity
from lowmem_ckpt.threads import in_parallel

# Parts are looked for in so many of the latest uploads.
_BASES = 2
# To put a smaller part again costs no more than to make sure that it is still there.
_MIN_SHARED = 64 * 1024


class _Part(NamedTuple):
    name: str
    size: int
    crc32: int


def upload(remote: Remote, seen: Survey, stored: StoredCheckpoint, buffer_size: int) -> Survey:
    """Return a survey that lists it. Once its files are open, it may be deleted from the disk."""
    identity, current = Identity.of(stored.path, stored.meta), seen.current()
    earlier = [r.order for r in current.values() if r.identity.slot == identity.slot]
    order = max([identity.unixtime, *(math.nextafter(order, math.inf) for order in earlier)])
    with contextlib.ExitStack() as stack:
        names, folders = copying.contents(stored.path)
        sources = {n: stack.enter_context(storage.open_source(stored.path / n)) for n in names}
        where = position.read(stored)
        stored.require_same_save()
        stack.enter_context(copying.noting_damage(stored))
        latest = dict([item for item in current.items() if not item[1].damage][-_BASES:])
        token, bases = stack.enter_context(remote.claiming(seen, latest))
        parts = _Parts(remote, token, bases, [r for r in current.values() if r.damage])
        inline = {n: bytes(s.read(0, s.size)) for n, s in sources.items() if n in INLINE}
        for name, data in inline.items():
            copying.check(stored, name, sources[name], len(data), zlib_ng.crc32(data))
        offsets = {n: range(0, s.size, PART) for n, s in sources.items() if n not in inline}
        sent = in_parallel(
            lambda piece: parts.send(sources[piece[0]], piece[1]),
            [(name, offset) for name in offsets for offset in offsets[name]],
            max(1, parts_within(buffer_size)),
        )
        files = {name: _joined(sent[name, offset] for offset in offsets[name]) for name in offsets}
        for name, file in files.items():
            copying.check(stored, name, sources[name], file.size, file.crc32)
        others = beside.checksums(stored.path.parent)
        record = Record(*identity, order, files, inline, folders, others, position=where)
        return remote.commit(seen, token, record)


class _Parts:
    def __init__(
        self, remote: Remote, token: str, bases: list[Record], damaged: list[Record]
    ) -> None:
        self._remote, self._token = remote, token
        # Other records may name the very part that is at fault.
        suspect = {
            part
            for record in damaged
            for name, file in record.files.items()
            if {name, name.partition("/")[0]} & record.damage.keys()
            for part in file.parts
        }
        usable = (part for base in bases for part in base.parts() if part not in suspect)
        self._by_hash = {part.partition("/")[2]: part for part in usable}
        self._own = threading.local()
        self._listed = functools.cache(remote.parts_of)

    def send(self, source: Source, offset: int) -> _Part:
        if not hasattr(self._own, "buffer"):
            # Unlike the heap, this goes back to the system when its thread ends.
            self._own.buffer = memoryview(mmap.mmap(-1, PART))
        data = self._own.buffer[: min(PART, source.size - offset)]
        data = data[: source.read_into([data], offset, len(data))]
        # The cache counts against a job's memory, and makes the file slower to delete.
        source.forget(offset, PART)
        digest = hashlib.sha256(data).hexdigest()[:32]
        name = self._by_hash.get(digest) if len(data) >= _MIN_SHARED else None
        if not (name and self._is_there(name, len(data))):
            name = f"{self._token}/{digest}"
            self._remote.bucket.put(self._remote.key_of(name), data)
            self._by_hash[digest] = name
        return _Part(name, len(data), zlib_ng.crc32(data))

    def _is_there(self, part: str, size: int) -> bool:
        """A bucket's lifecycle rule may have removed it."""
        if upload_of(part) == self._token:
            return True
        found = self._listed(upload_of(part)).get(part.partition("/")[2])
        return found is not None and found.size == size


def _joined(parts: Iterable[_Part]) -> File:
    size, crc32, names = 0, 0, []
    for part in parts:
        size, crc32 = size + part.size, zlib_ng.crc32_combine(crc32, part.crc32, part.size)
        names.append(part.name)
    return File(size, crc32, names)
