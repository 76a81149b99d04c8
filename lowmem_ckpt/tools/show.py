"""Describes a checkpoint or a file from its indexes alone."""

from collections import Counter
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

from lowmem_ckpt import storage
from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.formats import tree
from lowmem_ckpt.formats.tree import Place, leaves, name_of
from lowmem_ckpt.state import frozen
from lowmem_ckpt.store import flaws
from lowmem_ckpt.store.checkpoint import Entry, StoredCheckpoint
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.stored import StoredTensor
from lowmem_ckpt.tools import choosing
from lowmem_ckpt.tools.position import position_of


def show(path: Path, only: list[str]) -> dict[str, Any]:
    """Return what `show --json` prints."""
    stored, entries = choosing.entries_at(path)
    choosing.require_known(only, entries, path)
    parts = [
        {"name": name, "is_rest": part is not entries[name], **_describe(part, stored)}
        for name in dict.fromkeys(only or entries)
        for part in (entries[name].parts if stored.meta else [entries[name]])
    ]
    found = [f for name in only or entries for part in entries[name].parts for f in part.flaws]
    return {
        "path": stored.path,
        "meta": stored.meta,
        **vars(position_of(stored)),
        "recoverables": parts,
        "damage": stored.damage,
        "flaws": flaws.encode(dict.fromkeys(found)),
    }


def _describe(entry: Entry, stored: StoredCheckpoint) -> dict[str, Any]:
    """Damage that turns up is added to `stored`."""
    path, entry.may_lack_rest = entry.path, True
    kind, index, refusal = "folder" if storage.is_folder(path) else "other", None, None
    try:
        if entry.holds_tensors():
            kind = "unknown"
            with entry.open(StreamOptions()) as file:
                kind, index = "sharded" if file.format == "dcp" else file.format, file.index
        if entry.missing_rest:
            refusal = f"{entry.missing_rest} is missing."
    except (CheckpointError, OSError) as error:
        if isinstance(error, CheckpointError) and (damage := error.damage):
            stored.damage[damage.path.relative_to(stored.path).as_posix()] = damage.cause
        else:
            refusal = str(error)
    tensors = list(_tensors(index))
    distinct = [tensor for tensor in tensors if tensor["tied_to"] is None]
    dtypes: Counter[str] = Counter()
    for tensor in distinct:
        dtypes[tensor["dtype"]] += tensor["size"]
    return {
        "path": path,
        "format": kind,
        "size": storage.size_of(path),
        "tensor_count": len(distinct),
        "elements": sum(tensor["elements"] for tensor in distinct),
        "dtypes": dict(dtypes.most_common()),
        "left_out": list(frozen.left_out(index)),
        "refusal": refusal,
        "tensors": tensors,
    }


def _tensors(index: Any) -> Iterator[dict[str, Any]]:
    first_keys: dict[Hashable, str] = {}
    for place, stored in _stored_in(index, ()):
        key = name_of(place)
        yield {
            "key": key,
            "dtype": str(stored.dtype).removeprefix("torch."),
            "shape": list(stored.shape),
            "elements": stored.numel,
            "size": stored.numel * stored.dtype.itemsize,
            "tied_to": first_keys.get(stored.identity) if stored.numel else None,
        }
        first_keys.setdefault(stored.identity, key)


def _stored_in(node: Any, start: Place) -> Iterator[tuple[Place, StoredTensor]]:
    for place, leaf in leaves(node, start):
        if stored := tree.as_stored_tensor(leaf):
            yield place, stored
        elif isinstance(leaf, tree.StoredStorage):
            yield place, leaf.as_tensor()
        elif isinstance(leaf, tree.Call):
            # A sparse or quantized tensor, say, is shown as the parts that are stored.
            parts = [stored for _, stored in _stored_in([leaf.args, leaf.state], ())]
            yield from (((*place, f"<part {n}>"), part) for n, part in enumerate(parts))
