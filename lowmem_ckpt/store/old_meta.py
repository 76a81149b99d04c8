"""The tensors and NumPy values that SpeechBrain left in `CKPT.yaml` as Python objects.

Nothing that the file names is imported or called. Each known form is decoded from its parts.
"""

import io
import math
import re
import warnings
from typing import Any

import numpy as np

_MAX_ELEMENTS = 1_000_000
_NUMERIC_OR_TEXT = re.compile(r"[biufU]\d{1,4}")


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
                return values.as_strided(shape, stride, offset)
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


def _storage(data: bytes) -> Any:
    import torch

    # torch's own function for this unpickles without any limits.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        storage = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        return torch.empty(0, dtype=storage.dtype, device="cpu").set_(storage)
