"""NumPy scalars in a pickle, such as a learning rate that `np.cos` computed."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from lowmem_ckpt.formats.tree import Call

DTYPE_NAME = "numpy.dtype"
SCALAR_NAMES = ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")
# NumPy's own function, which it does not export.
_SCALAR: Any = np.float64(0).__reduce__()[0]

_NUMERIC = re.compile(r"[biufc]\d\d?")


def build_scalar(dtype: Any, data: Any) -> Any:
    """Decode a number. Return None for anything else: an object dtype would hold a pickle."""
    if type(dtype) is not Call or type(data) is not bytes or type(dtype.state) is not tuple:
        raise TypeError("a NumPy scalar is not well formed")
    code, byte_order = dtype.args[0], dtype.state[1]
    if not _NUMERIC.fullmatch(code) or byte_order not in ("<", ">", "|"):
        return None
    (value,) = np.frombuffer(data, byte_order + code)
    return value


@contextlib.contextmanager
def allowed_in_torch_load() -> Iterator[None]:
    """For a file whose index has been read, and so is known to hold only numbers of NumPy's."""
    kinds = {type(np.dtype(code)) for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}
    wanted: list[Any] = [
        np.dtype,
        type(np.dtype(bool)),
        *kinds,
        *((_SCALAR, name) for name in SCALAR_NAMES),
    ]
    # Leaving the context removes what it was given, so not what the user has allowed.
    already = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([entry for entry in wanted if entry not in already]):
        yield
