"""What a checkpointer has been told about one of its recoverables."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Recoverable:
    name: str
    obj: Any
    # None where the object has no such hook.
    load_hook: Any
    save_hook: Any
    # Whether a load may go without its file, and then warns.
    is_optional: bool
