"""The drop-in `Pretrainer`."""

import functools
import logging
import os
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
from speechbrain.utils import checkpoints, parameter_transfer

from lowmem_ckpt import background, cleanup
from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.recipe import legacy
from lowmem_ckpt.recipe.guard import guarded
from lowmem_ckpt.recipe.options import read_options
from lowmem_ckpt.recipe.restore import reporting_changes, restore
from lowmem_ckpt.recipe.steps import Request
from lowmem_ckpt.recipe.transfer import Skipping, is_streamed, streamed_requests
from lowmem_ckpt.streaming.options import DEFAULT_BUFFER_SIZE, StreamOptions

logger = logging.getLogger(__name__)

Patterns = str | Iterable[str]
Skip = Patterns | Mapping[str, Patterns] | None


class Pretrainer(parameter_transfer.Pretrainer):
    """SpeechBrain's pretrainer, which checks all files first and then streams them in place.

    It needs `buffer_size` and a small constant on the host. The first five arguments are
    SpeechBrain's, and `buffer_size` and `verify` are as for `Checkpointer`.

    Arguments
    ---------
    skip : patterns, or a mapping from the names of loadables to patterns
        Keys not to load, such as "head.*" for a new output layer.
    """

    # Defaults, since `install()` also converts instances that exist already.
    _stream_options = StreamOptions()
    _verify_first = False
    _skip: Mapping[str | None, list[str]] = types.MappingProxyType({})
    # What `load_collected` was given, on its way past SpeechBrain's method.
    _skip_of_call: Skip = None

    def __init__(
        self,
        collect_in: str | os.PathLike[str] | None = None,
        loadables: Mapping[str, Any] | None = None,
        paths: Mapping[str, Any] | None = None,
        custom_hooks: Mapping[str, Callable[..., object]] | None = None,
        conditions: Mapping[str, Any] | None = None,
        *,
        skip: Skip = None,
        buffer_size: int | str = DEFAULT_BUFFER_SIZE,
        verify: bool | Literal["first"] = True,
    ) -> None:
        self._stream_options, self._verify_first = read_options(buffer_size, verify)
        self._skip = _by_loadable(skip)
        super().__init__(collect_in, loadables, paths, custom_hooks, conditions)

    @functools.wraps(parameter_transfer.Pretrainer.collect_files)
    def collect_files(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        background.wait()
        return super().collect_files(*args, **kwargs)

    @guarded
    def load_collected(self, device: Any = legacy.NOT_GIVEN, *, skip: Skip = None) -> None:
        """Load the files that were collected. `skip` adds to the constructor's."""
        legacy.warn_if_given(device, "load_collected")
        with cleanup.setting(self, "_skip_of_call", skip):
            super().load_collected()

    def _call_load_hooks(self, paramfiles: Mapping[str, Any]) -> None:
        # Private, but the only place where a subclass can change how files are loaded.
        given = [*self._skip.items(), *_by_loadable(self._skip_of_call).items()]
        if unknown := [
            name for name, _ in given if name is not None and name not in self.loadables
        ]:
            raise ValueError(f"skip names {unknown}, but the loadables are {list(self.loadables)}")
        names = [name for name in self.loadables if self.is_loadable(name)]
        skippings = [
            (name, Skipping(patterns)) for name, patterns in given if name in (None, *names)
        ]
        requests = [r for name in names for r in self._requests(name, paramfiles[name], skippings)]
        changed: list[str] = []
        with reporting_changes(changed):
            restore(requests, self._stream_options, changed, self._verify_first)
        for _, skipping in skippings if requests else ():
            skipping.warn_of_unused()

    def _requests(
        self, name: str, path: Any, skippings: list[tuple[str | None, Skipping]]
    ) -> list[Request]:
        obj, default = self.loadables[name], checkpoints.get_default_hook
        hook = self.custom_hooks.get(name, default(obj, checkpoints.DEFAULT_TRANSFER_HOOKS))
        is_skippable = is_streamed(hook, obj) and isinstance(obj, torch.nn.Module)
        if not is_skippable and any(owner == name for owner, _ in skippings):
            raise ValueError(f'skip cannot apply to "{name}", which is loaded by a hook of its own')
        if is_streamed(hook, obj):
            own = [skipping for owner, skipping in skippings if owner in (None, name)]
            return streamed_requests(name, obj, path, own)
        if hook is not None:
            return [Request(name, obj, path, hook, end_of_epoch=None)]
        if (hook := default(obj, checkpoints.DEFAULT_LOAD_HOOKS)) is not None:
            return [Request(name, obj, path, hook, end_of_epoch=False)]
        raise CheckpointError(
            f'Don\'t know how to load "{name}", a {type(obj)}. Give it a custom hook, or use '
            "`register_checkpoint_hooks` on its class."
        )


def _by_loadable(skip: Skip) -> dict[str | None, list[str]]:
    """The patterns under None are for all loadables."""
    given: Any = skip if isinstance(skip, Mapping) else {None: skip}
    return {name: Skipping(patterns).patterns for name, patterns in given.items()}
