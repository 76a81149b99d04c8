"""What a save has found that makes a checkpoint useless, though its files are whole."""

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

# A load would refuse the file, or find no data in it. The user may yet allow what it names.
UNLOADABLE = "unloadable"
NON_FINITE = "non-finite"

# Added to a reused name, where the save must not replace the checkpoint that has it.
NAME_SUFFIX = "+flawed"


class Flaw(NamedTuple):
    file: str
    kind: str
    cause: str

    def __str__(self) -> str:
        verb = "has non-finite weights" if self.kind == NON_FINITE else "would not load"
        return f"{self.file} {verb}: {self.cause}"


def non_finite(flaws: Iterable[Flaw]) -> list[Flaw]:
    return [flaw for flaw in flaws if flaw.kind == NON_FINITE]


def encode(flaws: Iterable[Flaw]) -> list[dict[str, str]]:
    return [flaw._asdict() for flaw in flaws]


def decode(listed: Any) -> tuple[Flaw, ...]:
    """A list that is not well formed must not cost the manifest around it."""
    with contextlib.suppress(LookupError, TypeError):
        return tuple(Flaw(*(str(item[field]) for field in Flaw._fields)) for item in listed)
    return ()
