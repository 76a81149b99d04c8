"""What SpeechBrain's loops get in the place of a loader."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass
class Batches:
    """The loader may or may not have a length."""

    loader: Any
    iterate: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.iterate()

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)
