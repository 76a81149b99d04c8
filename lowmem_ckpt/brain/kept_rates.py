"""Keeps a restart from restoring the rates that `keep_settings` has just replaced."""

from dataclasses import dataclass, field
from typing import Any

from lowmem_ckpt.brain.attributes.scope import Baseline


@dataclass
class KeepingBaseline(Baseline):
    """A value is restored if both runs start with the same. A kept rate may do so by chance."""

    # The names and values of schedulers' attributes. The checkpointer's loads add to this list.
    kept: list[tuple[str, Any]] = field(default_factory=list)

    def __reduce__(self) -> tuple[Any, ...]:
        return KeepingBaseline, ()

    def text_at(self, path: str) -> str | None:
        start = self.starts.get(path)
        if start and any((start.key, start.identity) == (n, id(value)) for n, value in self.kept):
            return f"kept {start.text}"
        return super().text_at(path)
