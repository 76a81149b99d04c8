"""What the `show` command finds in the indexes of files."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

from lowmem_ckpt.errors import CheckpointError, finding_of
from lowmem_ckpt.formats import tree
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.formats.tree import Place, leaves, name_of
from lowmem_ckpt.state import frozen
from lowmem_ckpt.store.survey import REST_SUFFIX, Found, size_of
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.stored import StoredTensor
from lowmem_ckpt.tools.open_files import holds_tensors


def describe(found: Found, names: list[str]) -> list[dict[str, Any]]:
    """Return an object for each file. Damage that turns up is added to `found`."""
    parts = []
    for name in dict.fromkeys(names):
        path = found.files[name]
        parts.append({"name": name, "is_rest": False, **_describe(path, found)})
        if found.meta and (rest := path.with_suffix(REST_SUFFIX)).exists():
            parts.append({"name": name, "is_rest": True, **_describe(rest, found)})
    return parts


def _describe(path: Path, found: Found) -> dict[str, Any]:
    kind, index, refusal = "folder" if path.is_dir() else "other", None, None
    try:
        if holds_tensors(path) or path.suffix == ".safetensors":
            kind = "unknown"
            with contextlib.closing(TensorFile(path, StreamOptions())) as file:
                kind, index = "sharded" if file.format == "dcp" else file.format, file.index
    except (CheckpointError, OSError) as error:
        if finding := finding_of(error):
            found.damage[Path(finding.path).relative_to(found.path).as_posix()] = finding.cause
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
        "size": size_of(path),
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
