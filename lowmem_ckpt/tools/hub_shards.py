"""Hugging Face's layout: `model-00001-of-00002.safetensors`, … and an index that lists them."""

import json
import os
import re
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lowmem_ckpt import storage
from lowmem_ckpt.formats import safetensors_file
from lowmem_ckpt.state.module_check import EXTRA_STATE
from lowmem_ckpt.streaming.segments import Produced

SUFFIX = ".safetensors"


def index_name(name: str) -> str:
    return f"{name}.index.json"


def family(output: Path) -> list[str]:
    """The files that an earlier export may have left. Readers would mix them with the new ones."""
    shard = re.compile(rf"{re.escape(output.stem)}-\d{{5,}}-of-\d{{5,}}{re.escape(output.suffix)}")
    present = sorted(storage.listing(output.parent)) if storage.is_folder(output.parent) else []
    return [index_name(output.name), output.name, *filter(shard.fullmatch, present)]


def ties(state: dict[str, Any]) -> dict[str, str]:
    first: dict[Produced, str] = {}
    tensors = {key: value for key, value in state.items() if isinstance(value, Produced)}
    return {key: first[t] for key, t in tensors.items() if first.setdefault(t, key) != key}


def split(state: dict[str, Any], name: str, limit: int) -> dict[str, Any]:
    """Return each shard's state, by its name. A larger tensor than `limit` gets its own shard."""
    parts: list[OrderedDict[str, Any]] = [OrderedDict()]
    homes: dict[Produced, OrderedDict[str, Any]] = {}
    used = 0
    for key, value in _items(state, limit):
        if isinstance(value, Produced) and value in homes:
            homes[value][key] = value
            continue
        size = _size(value)
        if used and size and used + size > limit:
            parts.append(OrderedDict())
            used = 0
        parts[-1][key] = value
        used += size
        if isinstance(value, Produced):
            homes[value] = parts[-1]
    if len(parts) == 1:
        return {name: state}
    for part in parts:
        vars(part).update(getattr(state, "__dict__", {}))
    stem, suffix = os.path.splitext(name)
    return {f"{stem}-{n:05}-of-{len(parts):05}{suffix}": p for n, p in enumerate(parts, 1)}


def _items(state: dict[Any, Any], limit: int, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Take apart a dict that is too large for one shard, such as an optimizer's `state`."""
    for key, value in state.items():
        name = f"{prefix}{key}"
        if (
            isinstance(value, dict)
            and _size(value) > limit
            and not name.endswith(EXTRA_STATE)
            # No two values may end up with one name.
            and len(set(map(str, value))) == len(value)
            and not any(str(other).startswith(f"{key}.") for other in state)
        ):
            yield from _items(value, limit, f"{name}.")
        else:
            yield name, value


def _size(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, Produced) else 0


def write_index(path: Path, shards: list[str]) -> None:
    weight_map, total = {}, 0
    for shard in shards:
        with storage.open_source(path.parent / shard) as source:
            records = safetensors_file.read_records(source, verify=True)
        weight_map.update(dict.fromkeys(records, shard))
        total += sum(record.size for record in records.values())
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    storage.write(path, json.dumps(index, indent=2).encode() + b"\n")
