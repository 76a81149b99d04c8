"""What a rewrite has to tell the user."""

from dataclasses import dataclass
from typing import Literal

# "error": the file cannot be read or written. "todo": it needs an edit that only its author can
# make. "note": it may need one.
Kind = Literal["error", "todo", "note"]


@dataclass(frozen=True, order=True)
class Finding:
    line: int
    kind: Kind
    message: str


class UnreadableError(Exception):
    """A file that has to stay as it is."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.finding = Finding(line, "error", message)
