"""Deletions in the mirror that wait, until the checkpoints that were kept instead are there."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from lowmem_ckpt.store.names import Identity


class Saves:
    """Contains a save if it has that one, or a later one under the same given name."""

    def __init__(self, identities: Iterable[Identity] = ()) -> None:
        self._latest = {identity.slot: identity for identity in sorted(identities)}

    def __contains__(self, identity: Identity) -> bool:
        found = self._latest.get(identity.slot)
        return found is not None and found.unixtime >= identity.unixtime


@dataclass(eq=False)
class Doom:
    doomed: set[Identity]
    kept: set[Identity]
    # While they are still on the disk, they would be uploaded again.
    is_ready: bool = False


class Dooms:
    """In the order of their decisions. One thread adds to them, and another settles them."""

    def __init__(self) -> None:
        self._dooms: list[Doom] = []

    def add(self, doom: Doom) -> None:
        self._dooms.append(doom)

    def pending(self) -> list[Doom]:
        return list(self._dooms)

    def doomed(self) -> set[Identity]:
        return {identity for doom in self.pending() for identity in doom.doomed}

    def pardon(self, identity: Identity) -> None:
        """A caller that sets the time may save again what would count as doomed."""
        for doom in self.pending():
            doom.doomed = {other for other in doom.doomed if identity not in Saves([other])}

    def judge(
        self, earlier: Collection[Doom], mirrored: Saves, on_disk: Saves
    ) -> tuple[list[Doom], list[Doom]]:
        """Return those that are due, and those that never will be, as a kept one is lost.

        `earlier` are those that were decided before `on_disk` was listed.
        """
        due: list[Doom] = []
        void: list[Doom] = []
        # One that was kept may have been doomed in its turn, without ever being uploaded.
        displaced: set[Identity] = set()
        awaited: set[Identity] = set()
        for doom in reversed(self.pending()):
            known, open_ = Saves(displaced), Saves(awaited)
            lacking = [kept for kept in doom.kept if kept not in mirrored and kept not in known]
            if doom.is_ready and not lacking:
                due.append(doom)
                displaced |= doom.doomed
            elif doom in earlier and any(k not in on_disk and k not in open_ for k in lacking):
                void.append(doom)
            else:
                awaited |= doom.doomed
        return due, void

    def remove(self, settled: Iterable[Doom]) -> None:
        for doom in settled:
            self._dooms.remove(doom)
