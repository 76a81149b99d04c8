"""`CKPT.yaml`: written as plain YAML, and read without running code."""

import datetime
import enum
import os
import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

import yaml

FILE_NAME = "CKPT.yaml"

CUT = "it is cut short (if you have edited it, end its last line with a line break)"

_HEAD = b"# yamllint disable\n"
# Ten digits come before the point of any time since 2001.
_CUT_TIME = re.compile(rb"\nunixtime: \d{1,9}\Z")
_PYTHON_TAG = "tag:yaml.org,2002:python/"
_MAX_VALUES = 1_000_000
# libyaml is ten times faster, but deep nesting overflows its stack. A short file cannot nest far.
_SHORT_FILE = 4096
_PLAIN = (bool, int, float, str, bytes, datetime.datetime, datetime.date, type(None))


class UnreadableMetaError(ValueError):
    pass


def encode(meta: Mapping[str, Any]) -> bytes:
    """Return the file's content. Raises `TypeError` for a value that YAML has no plain form of."""
    plain = _Simplifier().plain(meta, "meta")
    return _HEAD + yaml.safe_dump(plain, encoding="utf-8")


def decode(data: bytes) -> dict[str, Any]:
    """Read what `encode`, SpeechBrain or a text editor wrote."""
    # libyaml refuses the escape that PyYAML writes for a byte of a file name that is no UTF-8.
    is_simple = len(data) <= _SHORT_FILE and b"\\uD" not in data
    try:
        # Given bytes, YAML itself deals with a byte-order mark, UTF-16 and line ends.
        meta = yaml.load(data, _FastLoader if is_simple else _Loader)
        # An alias can make a value contain itself, or stand for billions of others.
        if b"python/" in data or b"\0" in data or b"*" in data:
            meta = _Simplifier().plain(meta, "meta")
    except (yaml.YAMLError, RecursionError, TypeError, ValueError) as error:
        raise UnreadableMetaError(
            f"it is not valid YAML ({' '.join(str(error).split())})"
        ) from None
    if meta is None:
        raise UnreadableMetaError("it is empty")
    if not isinstance(meta, dict) or "end-of-epoch" not in meta:
        raise UnreadableMetaError("it has no end-of-epoch")
    unixtime = meta.get("unixtime")
    if not isinstance(unixtime, Real) or unixtime != unixtime:
        raise UnreadableMetaError("it has no number as its unixtime")
    return meta


def is_cut(data: bytes, could_be_start: bool | None) -> bool:
    """`could_be_start` is what a manifest says of it, if there is one."""
    if could_be_start is None:
        return data.startswith(_HEAD[:-1]) and bool(_CUT_TIME.search(data))
    # Whole lines are what an edit removes.
    return could_be_start and not data.endswith(b"\n")


class _Simplifier:
    def __init__(self) -> None:
        self._values_left = _MAX_VALUES

    def plain(self, value: Any, path: str) -> Any:
        self._values_left -= 1
        if self._values_left < 0:
            raise ValueError(f"meta has more than {_MAX_VALUES:,} values")
        if type(value) in _PLAIN:
            return value
        if isinstance(value, Mapping):
            return {self._key(k, path): self.plain(v, f"{path}[{k!r}]") for k, v in value.items()}
        if isinstance(value, set | frozenset):
            value = sorted(value, key=repr)
        if isinstance(value, list | tuple | range):
            return [self.plain(item, f"{path}[{n}]") for n, item in enumerate(value)]
        if isinstance(value, enum.Enum):
            return self.plain(value.value, path)
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(value, "tolist") and hasattr(value, "reshape"):  # torch and NumPy
            flat = value.reshape(-1)
            # A metric of shape [1] must rank like a number.
            simple = flat.tolist()[0] if len(flat) == 1 else value.tolist()
            if type(simple) is not type(value):
                return self.plain(simple, path)
        for kind in (int, float, str):
            if isinstance(value, kind):
                return kind(value)
        if hasattr(value, "__float__") and not isinstance(value, complex):
            return float(value)
        raise TypeError(
            f"{path} is a {type(value).__name__}, which plain YAML cannot hold. Convert it to "
            "text, a number, a list or a dict."
        )

    def _key(self, key: Any, path: str) -> Any:
        plain = self.plain(key, path)
        return plain if type(plain) in _PLAIN else str(key)


def _construct_python(loader: Any, tag: str, node: yaml.Node) -> Any:
    """Make sense of what `yaml.dump` writes for tuples, tensors and NumPy values."""
    if isinstance(node, yaml.ScalarNode):
        return node.value or tag
    if isinstance(node, yaml.SequenceNode):
        fields = {"args": loader.construct_sequence(node, deep=True)}
    else:
        fields = loader.construct_mapping(node, deep=True)
    if tag == "tuple":
        return tuple(fields["args"])
    # Imported here, since only old files need NumPy.
    from lowmem_ckpt.store.old_meta import rebuild

    return rebuild(tag.partition(":")[2], fields)


class _Loader(yaml.SafeLoader):
    pass


class _FastLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    pass


_Loader.add_multi_constructor(_PYTHON_TAG, _construct_python)
_FastLoader.add_multi_constructor(_PYTHON_TAG, _construct_python)
