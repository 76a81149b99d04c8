"""The drop-in `Pretrainer` and its hook, which transfer parameters in place and report on it."""

import dataclasses
import functools
import logging
import os
import types
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch
from speechbrain.utils import checkpoints, parameter_transfer

from lowmem_ckpt import background, cleanup
from lowmem_ckpt.dropin import devices, versions
from lowmem_ckpt.dropin.load import LoadPlan, reporting_changes
from lowmem_ckpt.dropin.ranks import guarded
from lowmem_ckpt.dropin.steps import Request, StateDictStep, StreamStep, is_adapted, is_adapter_hook
from lowmem_ckpt.errors import CheckpointError, printable
from lowmem_ckpt.state import frozen
from lowmem_ckpt.state.keys import is_skipped
from lowmem_ckpt.state.module_check import all_expected_keys, load_strictly
from lowmem_ckpt.state.modules import standing_in
from lowmem_ckpt.state.transfer import Report, Transfer
from lowmem_ckpt.storage.urls import is_url, url_of
from lowmem_ckpt.store.checkpoint import SUFFIX, Entry
from lowmem_ckpt.store.mirror.view import reading_buckets
from lowmem_ckpt.streaming.options import DEFAULT_BUFFER_SIZE, StreamOptions, as_list, read_options

logger = logging.getLogger(__name__)

Patterns = str | Iterable[str]
Skip = Patterns | Mapping[str, Patterns] | None

_SPEECHBRAIN_TRANSFER = checkpoints.torch_parameter_transfer


class Pretrainer(parameter_transfer.Pretrainer):
    """SpeechBrain's pretrainer, which checks all files first and then streams them in place.

    It needs `buffer_size` and a small constant on the host. The first five arguments are
    SpeechBrain's, and `buffer_size`, `verify` and `storage_options` are as for `Checkpointer`.
    A path may be a URL in a bucket. That file is not collected, but read where it is.

    Arguments
    ---------
    skip : patterns, or a mapping from the names of loadables to patterns
        Keys not to load, such as "head.*" for a new output layer.
    """

    # Defaults, since `install()` also converts instances that exist already.
    _stream_options = StreamOptions()
    _verify_first = False
    _storage_options: Mapping[str, Any] | None = None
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
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._storage_options = storage_options
        self._stream_options, self._verify_first = read_options(buffer_size, verify)
        self._skip = _by_loadable(skip)
        collect_in = versions.DEFAULT_COLLECT_IN if collect_in is None else collect_in
        super().__init__(collect_in, loadables, paths, custom_hooks, conditions)

    @functools.wraps(parameter_transfer.Pretrainer.collect_files)
    def collect_files(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        background.wait()
        source: Any = args[0] if args else kwargs.get("default_source")
        if is_url(source):
            names = [n for n in self.loadables if n not in self.paths and self.is_loadable(n)]
            self.paths.update({name: str(url_of(source) / f"{name}{SUFFIX}") for name in names})
        if not (urls := self._in_buckets()):
            return super().collect_files(*args, **kwargs)
        others = {name: obj for name, obj in self.loadables.items() if name not in urls}
        with cleanup.setting(self, "loadables", others):
            return {**super().collect_files(*args, **kwargs), **urls}

    def _in_buckets(self) -> dict[str, Any]:
        """SpeechBrain takes the path of a "local" loadable as it is."""
        urls = {n: path for n, path in self.paths.items() if is_url(path) and self.is_loadable(n)}
        self.is_local.extend(name for name in urls if name not in self.is_local)
        return urls

    @guarded
    def load_collected(self, device: Any = devices.NO_DEVICE, *, skip: Skip = None) -> None:
        """Load the files that were collected. `skip` adds to the constructor's."""
        # Recipes collect on the main process alone.
        urls, buffer_size = self._in_buckets().values(), self._stream_options.buffer_size
        with (
            devices.given(device, "load_collected"),
            cleanup.setting(self, "_skip_of_call", skip),
            reading_buckets(urls, self._storage_options, buffer_size),
        ):
            devices.passing_on(super().load_collected, 0)()

    def _call_load_hooks(self, paramfiles: Mapping[str, Any], device: Any = None) -> None:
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
        background.wait()
        requests = [r for name in names for r in self._requests(name, paramfiles[name], skippings)]
        with reporting_changes(
            plan := LoadPlan(requests, self._stream_options, self._verify_first)
        ):
            plan.run()
        for _, skipping in skippings if requests else ():
            skipping.warn_of_unused()

    def _requests(
        self, name: str, path: Any, skippings: list[tuple[str | None, "Skipping"]]
    ) -> list[Request]:
        obj, default = self.loadables[name], checkpoints.get_default_hook
        hook = self.custom_hooks.get(name, default(obj, checkpoints.DEFAULT_TRANSFER_HOOKS))
        is_skippable = _is_streamed(hook, obj) and isinstance(obj, torch.nn.Module)
        if not is_skippable and any(owner == name for owner, _ in skippings):
            raise ValueError(f'skip cannot apply to "{name}", which is loaded by a hook of its own')
        if _is_streamed(hook, obj):
            own = [skipping for owner, skipping in skippings if owner in (None, name)]
            return streamed_requests(name, obj, path, own)
        if hook is not None:
            return [Request(name, obj, Entry.at(path), hook, end_of_epoch=None)]
        if (hook := default(obj, checkpoints.DEFAULT_LOAD_HOOKS)) is not None:
            return [Request(name, obj, Entry.at(path), hook, end_of_epoch=False)]
        raise CheckpointError(
            f'Don\'t know how to load "{name}", a {type(obj)}. Give it a custom hook, or use '
            "`register_checkpoint_hooks` on its class."
        )


def _by_loadable(skip: Skip) -> dict[str | None, list[str]]:
    """The patterns under None are for all loadables."""
    given: Any = skip if isinstance(skip, Mapping) else {None: skip}
    return {name: Skipping(patterns).patterns for name, patterns in given.items()}


@guarded
def torch_parameter_transfer(
    obj: Any,
    path: str | os.PathLike[str],
    device: Any = devices.NO_DEVICE,
    *,
    skip: str | Iterable[str] | None = None,
) -> None:
    """Load the keys that `obj` shares with `path`, like SpeechBrain's hook of this name.

    It works in place, with 32 MiB of host memory, and logs what was loaded and what was not.
    A tensor of another shape is an error unless `skip` names it, and so is a file in which no
    key matches.

    >>> from torch.nn import Linear, Sequential
    >>> old, new = Sequential(Linear(4, 8), Linear(8, 2)), Sequential(Linear(4, 8), Linear(8, 5))
    >>> torch.save(old.state_dict(), path := getfixture("tmp_path") / "model.ckpt")
    >>> torch_parameter_transfer(new, path, skip="1.*")
    >>> torch.equal(new[0].weight, old[0].weight)
    True
    """
    skipping = Skipping(skip)
    background.wait()
    with devices.given(device, "torch_parameter_transfer"), reading_buckets([path]):
        requests = streamed_requests(type(obj).__name__, obj, path, [skipping])
        with reporting_changes(plan := LoadPlan(requests, StreamOptions())):
            plan.run()
    skipping.warn_of_unused()


def _is_streamed(hook: object, obj: object) -> bool:
    is_stock = hook is torch_parameter_transfer or hook is _SPEECHBRAIN_TRANSFER
    return is_stock or is_adapter_hook(hook, obj)


class Skipping:
    """Patterns of keys. One that never matches is probably mistyped."""

    def __init__(self, patterns: str | Iterable[str] | None) -> None:
        if not isinstance(patterns, Iterable | None):
            patterns = [patterns]
        self.patterns = as_list(patterns)
        for pattern in self.patterns:
            if not isinstance(pattern, str):
                raise TypeError(f"skip takes patterns as text, not {pattern!r}. In YAML, quote it.")
        self._unused = list(self.patterns)

    def note(self, keys: Collection[str]) -> None:
        self._unused = [p for p in self._unused if not any(is_skipped(key, [p]) for key in keys)]

    def warn_of_unused(self) -> None:
        if self._unused:
            warnings.warn(f"No key that was transferred matches skip={self._unused}.", stacklevel=4)


def streamed_requests(name: str, obj: Any, path: Any, skippings: list[Skipping]) -> list[Request]:
    is_module = isinstance(obj, torch.nn.Module)
    step = functools.partial(_TransferStep, skippings=skippings) if is_module else _LenientStep
    entry = Entry.at(path)
    # This is the way to load adapters alone.
    entry.may_lack_rest = True
    if entry.missing_rest:
        logger.warning('%s is missing, so "%s" keeps its buffers.', entry.missing_rest, name)
    request = Request(name, obj, entry, torch_parameter_transfer, None, make_step=step)
    if is_adapted(obj) and (rest := entry.rest):
        rest_step = functools.partial(_RestStep, skippings=skippings)
        return [dataclasses.replace(request, entry=rest, make_step=rest_step), request]
    return [request]


class _LenientStep(StateDictStep):
    """Any other object with a `load_state_dict`."""

    def load(self) -> None:
        self.has_changed = True
        load_strictly(self.obj, devices.load_as_asked(self.file), strict=False)


class _TransferStep(StreamStep):
    def __init__(self, request: Request, skippings: list[Skipping]) -> None:
        super().__init__(request)
        self._skippings = skippings

    def open(self, options: StreamOptions) -> None:
        self._amounts_read = amounts = deque[int](maxlen=1)

        def on_progress(amount: int) -> None:
            amounts.append(amount)
            if options.on_progress:
                options.on_progress(amount)

        StateDictStep.open(self, dataclasses.replace(options, on_progress=on_progress))
        self._left_out = frozen.left_out(self.file.index)
        patterns = [pattern for skipping in self._skippings for pattern in skipping.patterns]
        self._transfer = Transfer(self.file, self.obj, self.name, patterns)

    def check(self) -> None:
        if not self._is_all_frozen():
            with self._ties():
                self._transfer.check()

    def load(self) -> None:
        if not self._is_all_frozen():
            self.has_changed = True
            self._amounts_read.clear()
            with self._ties():
                report = self._transfer.load(lambda: bool(self._amounts_read))
            self.verify_unread()
            for skipping in self._skippings:
                skipping.note([*report.skipped, *all_expected_keys(self.obj)])
            self._log(report)
        if differences := frozen.differences(self.obj, self._left_out):
            logger.warning(
                '%s was trained on other base weights than "%s" has now: %s (%d in all).',
                *(self.path, self.name, printable(differences[0]), len(differences)),
            )

    def close(self) -> None:
        vars(self).pop("_transfer", None)
        super().close()

    def _is_all_frozen(self) -> bool:
        """A module without trainable parameters leaves an empty file, and rightly so."""
        return bool(self._left_out) and not self.file.index

    def _ties(self) -> AbstractContextManager[None]:
        return standing_in(self.file, self.obj, for_frozen=False)

    def _log(self, report: Report) -> None:
        untouched = report.untouched
        if self._left_out or is_adapted(self.obj):
            parameters = self.obj.named_parameters(remove_duplicate=False)
            trainable = {key for key, parameter in parameters if parameter.requires_grad}
            untouched = [key for key in untouched if key in trainable]
        logger.info(
            'Transferred %s to "%s": %d loaded, %d skipped, %d left untouched, %d unused.',
            *(self.path, self.name, len(report.loaded), len(report.skipped)),
            *(len(report.untouched), len(report.unused)),
        )
        for level, what, keys in (
            (logging.DEBUG, "loaded", report.loaded),
            (logging.INFO, "skipped as asked", report.skipped),
            (logging.WARNING, "left untouched, as the file lacks them", untouched),
            (logging.WARNING, "unused, as the model lacks them", report.unused),
        ):
            if keys and logger.isEnabledFor(level):
                logger.log(level, 'Keys of "%s" %s: %s', self.name, what, _listed(keys))


class _RestStep(_TransferStep):
    """The buffers of an `AdaptedModel`, whose parameters are in the file beside them."""

    def _log(self, report: Report) -> None:
        super()._log(dataclasses.replace(report, untouched=[]))


def _listed(keys: Iterable[str]) -> str:
    return printable(", ".join(map(str, keys)))
