"""The `keep_settings=` of a `Checkpointer`, and its warning about settings that a load drops."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from speechbrain.utils.checkpoints import Checkpoint

from lowmem_ckpt import cleanup, storage
from lowmem_ckpt.dropin.explaining import suggestion
from lowmem_ckpt.dropin.load import Loader
from lowmem_ckpt.dropin.versions import if_main_process
from lowmem_ckpt.errors import CheckpointError, printable
from lowmem_ckpt.formats import skimming
from lowmem_ckpt.state import schedulers, starting_settings
from lowmem_ckpt.state.mismatch import OTHER_OPTIMIZER
from lowmem_ckpt.state.settings_load import Finding, SettingsLoad, Verdict
from lowmem_ckpt.state.starting_settings import ADDED, History, groups_of, history_of
from lowmem_ckpt.store.checkpoint import PREFIX, SUFFIX

logger = logging.getLogger(__name__)

# How many other checkpoints are asked whether a rate has moved.
_MAX_WITNESSES = 20


def _optimizers(objects: Mapping[str, Any]) -> dict[str, torch.optim.Optimizer]:
    """One that has two names goes by the first."""
    found: dict[str, torch.optim.Optimizer] = {}
    for name, obj in objects.items():
        if isinstance(obj, torch.optim.Optimizer) and obj not in found.values():
            found[name] = obj
    return found


class Settings:
    """It holds no optimizer, so a recipe that replaces one frees its state."""

    def __init__(self, keep: Any = ()) -> None:
        is_list = isinstance(keep, Iterable) and not isinstance(keep, str | Mapping)
        self.keep = list(keep) if is_list else [] if keep is None else [keep]
        if not all(isinstance(name, str) for name in self.keep) or "params" in self.keep:
            raise ValueError(
                "keep_settings must name settings of the optimizer, like "
                f'["weight_decay", "lr"], not {keep!r}. Their values belong to the optimizer.'
            )
        # What a load has given to schedulers in the place of their saved rates, by attribute.
        self.kept_rates: list[tuple[str, Any]] = []
        self._histories: dict[str, History] = {}
        self._said: set[object] = set()

    def keep_of(self, optimizer: str) -> list[str]:
        """`lr` is for every optimizer, and `encoder_opt.lr` for the one of that name."""
        parts = (name.rpartition(".") for name in self.keep)
        return [setting for owner, _, setting in parts if owner in ("", optimizer)]

    def watch(self, objects: Mapping[str, Any], may_have_trained: bool = False) -> None:
        """Call this as early as an optimizer can be seen."""
        for name, optimizer in _optimizers(objects).items():
            history = history_of(optimizer, may_have_trained)
            if (earlier := self._histories.get(name, history)) is not history:
                # Each `fit` makes its optimizer anew, and that is no other stage.
                is_other = earlier.given[ADDED] != history.given[ADDED]
                history.add_stages([*earlier.start.stages, *([earlier.given] if is_other else [])])
            self._histories[name] = history

    @contextlib.contextmanager
    def saving(self, objects: Mapping[str, Any]) -> Iterator[None]:
        self.watch(objects, may_have_trained=True)
        with contextlib.ExitStack() as stack:
            for name, optimizer in _optimizers(objects).items():
                history = history_of(optimizer)
                history.is_fresh = False
                start = dataclasses.replace(history.start, kept=self.keep_of(name))
                stack.enter_context(starting_settings.noting(optimizer, start))
            yield

    def check_names(self, optimizers: Mapping[str, torch.optim.Optimizer]) -> None:
        """It is no error, since a later stage may have an optimizer of another kind."""
        pairs = {(n, str(k)) for n, o in optimizers.items() for g in groups_of(o) for k in g}
        pairs = {pair for pair in pairs if pair[1] not in ("params", "param_names")}
        for name in self.keep:
            known = {f"{owner}.{key}" if "." in name else key for owner, key in pairs}
            if known and name not in known and self.is_news(name):
                logger.warning(
                    'keep_settings names "%s", which no optimizer has. Their settings are %s.%s',
                    *(name, ", ".join(sorted(known)), suggestion(name, known)),
                )

    def is_news(self, what: object) -> bool:
        is_new = what not in self._said
        self._said.add(what)
        return is_new and if_main_process()


class Keeper:
    """Watches over the settings in one call, which may try several checkpoints."""

    def __init__(self, settings: Settings, loader: Loader) -> None:
        objects, purpose = {r.name: r.obj for r in loader.recoverables}, loader.purpose
        loader.on_optimizer = self._read
        self._settings, self._purpose = settings, purpose
        # Not every scheduler is a recoverable.
        hparams = getattr(getattr(purpose.brain, "hparams", None), "__dict__", {})
        self._in_recipe = [*objects.values(), *hparams.values()]
        settings.watch(objects)
        optimizers = _optimizers(objects)
        if not purpose.evaluates:
            settings.check_names(optimizers)
            for optimizer in optimizers.values():
                history_of(optimizer).note_loading(optimizer)
        self._loads = {
            name: SettingsLoad(o, settings.keep_of(name)) for name, o in optimizers.items()
        }
        keeps_a_rate = any(name.rpartition(".")[2] == "lr" for name in settings.keep)
        self._rates = schedulers.HeldRates(self._in_recipe if keeps_a_rate else ())

    def guarding(self) -> contextlib.AbstractContextManager[None]:
        def put_back() -> None:
            self._rates.keep_bases()
            for load in self._loads.values():
                load.put_back()

        return cleanup.on_failure(put_back)

    def _read(self, optimizer: object, index: Any, places: list[int]) -> None:
        for load in self._loads.values():
            if load.optimizer is optimizer:
                load.read(index, places)

    def finish(self, checkpoint: Checkpoint) -> None:
        replaced: dict[float, float] = {}
        for name, load in self._loads.items():
            if name in checkpoint.paramfiles:
                findings = load.finish()
                replaced |= load.replaced_rates
                if not self._purpose.evaluates and if_main_process():
                    self._report(name, load, self._weighed(findings, checkpoint, name))
        self._rates.keep_bases()
        if followed := self._rates.follow(replaced):
            self._settings.kept_rates[:] = followed

    def _weighed(self, findings: list[Finding], checkpoint: Checkpoint, name: str) -> list[Finding]:
        """Where the file does not tell whether a rate was moved, look for other signs of that."""
        unclear = [f for f in findings if f.verdict is Verdict.DIFFERS and f.key == "lr"]
        if not unclear:
            return findings
        has_scheduler = any(map(schedulers.may_leave_no_trace, self._in_recipe))
        if has_scheduler or _has_had_other_rates(checkpoint, name):
            return [f._replace(verdict=Verdict.MOVED) if f in unclear else f for f in findings]
        return findings

    def _report(self, name: str, load: SettingsLoad, findings: list[Finding]) -> None:
        if load.has_changed_kind and self._settings.is_news((name, "kind")):
            logger.warning(
                '"%s" is %s here, and has got the settings of another kind of optimizer. %s',
                *(name, type(load.optimizer).__name__, OTHER_OPTIMIZER),
            )
        groups, driven = len(groups_of(load.optimizer)), {}
        for finding in (f for f in findings if f.key == "lr" and f.verdict is Verdict.CHANGED):
            scheduler = schedulers.computing_from(finding.given, self._in_recipe)
            # One that has never moved the rate may be of no use in this recipe.
            if scheduler and finding.in_use != finding.saved:
                load.accept(finding)
                driven[finding.place] = type(scheduler).__name__
        news = {f.key for f in findings if self._settings.is_news((name, f.key, repr(f.given)))}
        findings = [finding for finding in findings if finding.key in news]
        if delayed := [f for f in findings if f.key == "lr" and f.place in driven]:
            logger.warning(
                'In "%s", %s. %s has the new rate, and will go by that from its next step.',
                *(name, _listed(delayed, groups), driven[delayed[0].place]),
            )
            findings = [finding for finding in findings if finding not in delayed]
        if kept := [f for f in findings if f.verdict is Verdict.KEPT]:
            logger.info('"%s" keeps its own settings: %s.', name, _listed(kept, groups))
        if restarted := [finding for finding in findings if finding.verdict is Verdict.RESTARTED]:
            logger.warning(
                '"%s" goes back to a setting that you have not changed, and training had moved: '
                "%s. If you did not mean that, take it out of keep_settings.",
                *(name, _listed(restarted, groups)),
            )
        if dropped := [f for f in findings if f.verdict in (Verdict.CHANGED, Verdict.DIFFERS)]:
            is_certain = all(finding.verdict is Verdict.CHANGED for finding in dropped)
            logger.warning(
                '"%s" goes on with the checkpoint\'s settings: %s. %s, give the checkpointer '
                "keep_settings=%s.",
                name,
                _listed(dropped, groups),
                "To use your new values" if is_certain else "If you have changed them",
                self._remedy(name, dropped),
            )
        if moved := [f for f in findings if f.verdict is Verdict.MOVED]:
            logger.info(
                '"%s" goes on at the rate that training had reached: %s. This checkpoint does not '
                "tell which rate its run began with. If you have changed that, use "
                "keep_settings=%s.",
                *(name, _listed(moved, groups), self._remedy(name, moved)),
            )

    def _remedy(self, optimizer: str, findings: Sequence[Finding]) -> str:
        """It must not take another optimizer's rate back to its start."""
        owner = f"{optimizer}." if len(self._loads) > 1 else ""
        names = dict.fromkeys([*self._settings.keep, *(owner + f.setting for f in findings)])
        return "[" + ", ".join(f'"{name}"' for name in names) + "]"


def kept_rates_of(checkpointer: object) -> list[tuple[str, Any]]:
    settings = getattr(checkpointer, "_settings", None)
    return settings.kept_rates if isinstance(settings, Settings) else []


def _listed(findings: Sequence[Finding], groups: int) -> str:
    """Each setting is shown for its first group."""
    parts = []
    for key in dict.fromkeys(finding.key for finding in findings):
        first, *others = (finding for finding in findings if finding.key == key)
        given, saved, in_use = map(_shown, (first.given, first.saved, first.in_use))
        text = f"{'lr' if key == 'initial_lr' else key} is {given} here"
        text += f" and {saved} in the checkpoint"
        if first.verdict not in (Verdict.KEPT, Verdict.RESTARTED) and in_use != saved:
            text += f" (which training has moved to {in_use})"
        if groups > 1:
            text += f", in group {first.place}" + (f" and {len(others)} more" if others else "")
        parts.append(text)
    return printable("; ".join(parts))


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"({', '.join(map(_shown, value))})"
    return f"{value:.10g}" if isinstance(value, float) else repr(value)


def _has_had_other_rates(checkpoint: Checkpoint, name: str) -> bool:
    """Whether the run's checkpoints differ in their rates, as a recipe's own code may cause."""
    root, rates = Path(checkpoint.path).parent, set()
    with contextlib.suppress(OSError):
        others = sorted(n for n in storage.listing(root) if n.startswith(PREFIX))
        for folder in (Path(checkpoint.path).name, *others[-_MAX_WITNESSES:]):
            with (
                contextlib.suppress(CheckpointError, OSError, ValueError),
                storage.open_source(root / folder / f"{name}{SUFFIX}") as source,
            ):
                rates.add(skimming.learning_rate(source))
    return len(rates - {None}) > 1
