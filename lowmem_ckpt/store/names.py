"""Tells one save from another, on whichever disk or bucket a copy of it is."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lowmem_ckpt.store.checkpoint import PREFIX, STAMPED

# A save that reuses a name sets a checkpoint aside, and a mirrored one may find its name taken.
_ADDITION = re.compile(r"(~(new-)?[0-9a-f]{16}|\+[0-9a-f]{24})+\Z")


class Identity(NamedTuple):
    name: str
    unixtime: float

    @classmethod
    def of(cls, path: Path, meta: Mapping[str, Any]) -> "Identity":
        # A user may have renamed it to `CKPT_best`, which no save can publish.
        name = _ADDITION.sub("", path.name).removeprefix(PREFIX).removeprefix("+")
        return cls(f"{PREFIX}+{name}", meta["unixtime"])

    @property
    def slot(self) -> tuple[str, float | None]:
        """Saves under a given name replace each other. Two that share a time stamp do not."""
        return self.name, self.unixtime if STAMPED.fullmatch(self.name) else None
