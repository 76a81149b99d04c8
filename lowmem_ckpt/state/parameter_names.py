"""The names of an optimizer's parameters, by which its state is matched."""

from collections.abc import Mapping
from typing import Any


def with_names(obj: Any, state_dict: Any, recoverables: Mapping[str, Any]) -> Any:
    """Return what is saved for `obj`, which may be an optimizer of the other `recoverables`."""
    return state_dict
