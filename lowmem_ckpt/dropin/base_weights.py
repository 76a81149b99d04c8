"""Which frozen parameters a save with `frozen="skip"` may leave out."""

import logging
from collections.abc import Iterable
from typing import Any

import torch

from lowmem_ckpt.state import frozen

logger = logging.getLogger(__name__)

# For a parameter whose values were not seen before training could change them.
_UNKNOWN = ""


class BaseWeights:
    """The parameters as a run finds them, which a restart will find again."""

    def __init__(self) -> None:
        # By `id`, which survives a move to a device and the insertion of adapters.
        self._fingerprints: dict[int, str] = {}
        self._warned: set[str] = set()

    def note(self, obj: object) -> None:
        """Call this before the first load. Any parameter may be frozen later."""
        if isinstance(obj, torch.nn.Module):
            self._never_leave_out(filter(torch.nn.parameter.is_lazy, obj.parameters()))
            live = frozen.parameters_of(obj)
            new = {key: p for key, p in live.items() if id(p) not in self._fingerprints}
            for key, fingerprint in frozen.fingerprints(new).items():
                self._fingerprints[id(new[key])] = fingerprint

    def dispensable(self, name: str, module: torch.nn.Module, keys: Any) -> frozen.Fingerprints:
        """The frozen parameters among `keys` that are still as they were found."""
        self._never_leave_out(p for p in module.parameters() if p.requires_grad)
        live = frozen.parameters_of(module)
        live = {key: p for key, p in live.items() if key in keys and not p.requires_grad}
        same = {
            key: fingerprint
            for key, fingerprint in frozen.fingerprints(live).items()
            if self._fingerprints.setdefault(id(live[key]), fingerprint) == fingerprint
        }
        if (changed := [key for key in live if key not in same]) and name not in self._warned:
            self._warned.add(name)
            logger.warning(
                '%d frozen parameters of "%s", such as %s, may have changed since the run began. '
                "They are saved, since a restart would not have them.",
                *(len(changed), name, changed[0]),
            )
        return same

    def _never_leave_out(self, parameters: Iterable[torch.Tensor]) -> None:
        """Those that were noted in time keep their fingerprints."""
        for parameter in parameters:
            self._fingerprints.setdefault(id(parameter), _UNKNOWN)
