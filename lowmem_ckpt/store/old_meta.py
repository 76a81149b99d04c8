"""The tensors and NumPy values that SpeechBrain left in `CKPT.yaml` as Python objects.

Nothing that the file names is imported or called. Each known form is decoded from its parts.
"""

import io
import math
import pickletools
import re
import struct
from typing import Any

import numpy as np

_MAX_ELEMENTS = 1_000_000
_NUMERIC_OR_TEXT = re.compile(r"[biufU]\d{1,4}")
_STORAGE_DTYPES = {
    "Double": "<f8", "Float": "<f4", "Half": "<f2", "BFloat16": "<u2", "Long": "<i8",
    "Int": "<i4", "Short": "<i2", "Char": "i1", "Byte": "u1", "Bool": "?",
}  # fmt: skip


def rebuild(name: str, fields: dict[str, Any]) -> Any:
    """Return the value of the object, or `<name>` where it is of no kind that we know."""
    try:
        return _rebuild(name.replace("numpy._core", "numpy.core"), fields)
    except Exception:
        # One odd value is no reason to lose the checkpoint. As text, it ranks last.
        return f"<{name}>"


def _rebuild(name: str, fields: dict[str, Any]) -> Any:
    args, state = fields.get("args", ()), fields.get("state")
    match name:
        case "numpy.dtype" if _NUMERIC_OR_TEXT.fullmatch(args[0]) and state:
            # As text, so that it is harmless where it turns up on its own.
            return state[1] + args[0]
        case "numpy.core.multiarray.scalar":
            return np.frombuffer(args[1], _dtype(args[0])).item()
        case "numpy.core.multiarray._reconstruct" if state:
            _, shape, dtype, is_fortran, data = state
            return np.frombuffer(data, _dtype(dtype)).reshape(
                shape, order="F" if is_fortran else "C"
            )
        case "torch.storage._load_from_bytes":
            return _storage(args[0])
        case "torch._utils._rebuild_tensor_v2" | "torch._utils._rebuild_tensor":
            values, offset, shape, stride = args[:4]
            if math.prod(max(1, size) for size in shape) <= _MAX_ELEMENTS:
                return _view(values, offset, shape, stride)
        case "torch._utils._rebuild_parameter" | "torch.Size":
            return args[0]
        case "collections.OrderedDict" | "collections.Counter":
            return dict(*args, **fields.get("dictitems", {}))
        case "collections.defaultdict":
            return fields.get("dictitems", {})
        case _ if name.startswith("pathlib."):
            return "/".join(args).replace("//", "/")
    raise ValueError(name)


def _dtype(code: str) -> np.dtype[Any]:
    if code[0] not in "<>|=" or not _NUMERIC_OR_TEXT.fullmatch(code[1:]):
        raise ValueError(code)
    return np.dtype(code)


def _storage(data: bytes) -> np.ndarray:
    """Decode torch's pre-1.6 format. Importing torch would cost a listing seconds."""
    file = io.BytesIO(data)
    # Five pickles, which are only skimmed, then the number of elements and their bytes.
    operations = [operation for _ in range(5) for operation in pickletools.genops(file)]
    (kind,) = [str(argument) for code, argument, _ in operations if code.name == "GLOBAL"]
    kind = kind.removeprefix("torch ").removesuffix("Storage")
    (count,) = struct.unpack("<Q", file.read(8))
    values = np.frombuffer(data, _STORAGE_DTYPES[kind], count, file.tell())
    return (values.astype(np.uint32) << 16).view(np.float32) if kind == "BFloat16" else values


def _view(values: np.ndarray, offset: int, shape: Any, stride: Any) -> np.ndarray:
    """Indexing checks the bounds, which `as_strided` would not."""
    positions = np.full(shape, offset)
    for steps, step in zip(np.indices(shape, sparse=True), stride, strict=True):
        positions += steps * step
    return values[positions]
