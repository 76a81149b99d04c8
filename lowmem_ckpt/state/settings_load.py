"""What one load does to an optimizer's settings: which it keeps, and which changes it drops."""

import enum
import functools
import inspect
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch

from lowmem_ckpt.state.optimizer_state import is_state_dict
from lowmem_ckpt.state.starting_settings import (
    ADDED,
    LOADING,
    Groups,
    Start,
    groups_of,
    history_of,
    noted_in,
    plain,
    plain_items,
    settings_of,
)

_MOMENTUM_BOUNDS = ("base_momentum", "max_momentum")
# What torch's schedulers add to a group, and then compute a setting from.
_BOUNDS = {
    "lr": ("initial_lr", "max_lr", "min_lr", "swa_lr"),
    "momentum": _MOMENTUM_BOUNDS,
    "betas": _MOMENTUM_BOUNDS,
}
_OF_SCHEDULERS = {"prev_lr", *_BOUNDS["lr"], *_MOMENTUM_BOUNDS}
# These decide which state there has to be, and on which device.
_SHAPING = ("amsgrad", "capturable", "centered", "fused", "momentum")


class Verdict(enum.Enum):
    KEPT = enum.auto()
    # It is kept, though the user has not changed it. So what training had moved it to is lost.
    RESTARTED = enum.auto()
    # The user has changed it, and the checkpoint's value has won.
    CHANGED = enum.auto()
    # The checkpoint does not tell how its run began. Nothing in it shows that training moves this.
    DIFFERS = enum.auto()
    # It does not tell that, but training has moved the setting.
    MOVED = enum.auto()


class Finding(NamedTuple):
    verdict: Verdict
    # The name for `keep_settings`, and that in the group.
    setting: str
    key: str
    place: int
    given: Any
    # What the saved run began with, as far as that is known.
    saved: Any
    in_use: Any


class SettingsLoad:
    """Make it before the load, and call `finish` afterwards."""

    def __init__(self, optimizer: torch.optim.Optimizer, keep: Collection[str]) -> None:
        self.optimizer, self._keep = optimizer, keep
        self._history = history_of(optimizer)
        self._before = list(map(dict, groups_of(optimizer)))
        # A load hook of the user's shows us no file.
        self._note = Start()
        self._in_file: Groups = []
        # The rates that were loaded, and those that have taken their places.
        self.replaced_rates: dict[float, float] = {}
        # Whether the recipe has changed the optimizer's class, and not just gone to its next stage.
        self.has_changed_kind = False

    def read(self, index: Any, places: list[int]) -> None:
        """Take the file's note. `places` has the live position of each of its groups."""
        self._note, self._in_file = noted_in(index), []
        if not (is_state_dict(index) and len(index["param_groups"]) == len(self._before)):
            return
        numbers = sorted(range(len(places)), key=places.__getitem__)
        self._note.groups = list(map(self._note.group, numbers))
        for number, before in zip(numbers, self._before, strict=True):
            saved = index["param_groups"][number]
            self._in_file.append(dict(saved))
            # So the state is checked against the settings that it will be used with.
            shaping = (k for k in _SHAPING if k in self._keep and k in saved and k in before)
            saved.update({key: before[key] for key in shaping})

    def put_back(self) -> None:
        """After a load that has failed, the next one still has to find the live values."""
        for group, before in zip(groups_of(self.optimizer), self._before, strict=False):
            for setting in self._keep:
                _copy(before, group, (setting, *_BOUNDS.get(setting, ())))

    def finish(self) -> list[Finding]:
        history, note, groups = self._history, self._note, groups_of(self.optimizer)
        for group, saved in zip(groups, self._in_file, strict=False):
            _copy(saved, group, [key for key in _SHAPING if key in self._keep])
        given = history.given.get(note.moment, history.given[ADDED])
        loaded, findings = settings_of(self.optimizer), []
        start = Start(note.moment, [dict(note.group(n)) for n in range(len(groups))])
        is_comparable = len(groups) == len(self._before) and not self._is_of_another_stage(given)
        if is_comparable and self._is_of_another_kind(given, loaded):
            self.has_changed_kind = any(note.groups) and not (note.stages or history.start.stages)
        elif is_comparable:
            for place, group in enumerate(groups):
                mine = given[place] if place < len(given) else {}
                dropped = list(self._compare(place, mine, loaded[place]))
                findings += [*self._keep_in(group, place, mine), *dropped]
                start.groups[place] = self._start_of(place, mine, dropped)
        start.stages, history.start, history.is_fresh = history.start.stages, start, False
        history.add_stages(note.stages)
        return findings

    def accept(self, finding: Finding) -> None:
        """Count a change as made, since something else than the load puts it into effect."""
        self._history.start.groups[finding.place][finding.key] = finding.given

    def _is_of_another_stage(self, given: Groups) -> bool:
        """A recipe with two stages first loads the second one's file into the first optimizer."""
        if given != self._note.groups:
            for stage in self._note.stages:
                moment = LOADING if LOADING in stage and LOADING in self._history.given else ADDED
                if stage.get(moment) == self._history.given[moment]:
                    return True
        return False

    def _is_of_another_kind(self, given: Groups, loaded: Groups) -> bool:
        ours = set(getattr(self.optimizer, "defaults", ()))
        theirs = {key for group in self._in_file or loaded for key in group}
        theirs -= {"params", "param_names", *_OF_SCHEDULERS}
        return bool(ours - theirs and theirs - ours - {key for group in given for key in group})

    def _keep_in(self, group: dict[str, Any], place: int, given: dict[str, Any]) -> list[Finding]:
        before, then, findings = self._before[place], self._note.group(place), []
        for setting in (setting for setting in self._keep if setting in before):
            keys = (setting, *_BOUNDS.get(setting, ()))
            is_as_then = setting in then and all(given.get(key) == then.get(key) for key in keys)
            is_set_since = plain(before[setting]) != given.get(setting)
            is_as_then &= not is_set_since or any(key in before for key in keys[1:])
            loaded = plain(group.get(setting))
            # The saved run has kept this very value. A requeued job must not undo its schedule.
            if self._history.is_fresh and setting in self._note.kept and is_as_then:
                keys = keys[1:]
            ratio = _ratio_of_bases(before, group) if setting == "lr" else None
            _copy(before, group, keys)
            if ratio is not None:
                group["lr"] = _like(before["lr"], loaded * ratio)
            elif "lr" in keys and "initial_lr" in group:
                group["initial_lr"] = before.get("initial_lr", before["lr"])
            if (kept := plain(group.get(setting))) != loaded:
                verdict = Verdict.RESTARTED if is_as_then else Verdict.KEPT
                findings.append(Finding(verdict, setting, setting, place, kept, loaded, kept))
                if setting == "lr" and _is_number(loaded) and _is_number(kept):
                    self.replaced_rates[loaded] = kept
        return findings

    def _compare(
        self, place: int, given: dict[str, Any], loaded: dict[str, Any]
    ) -> Iterator[Finding]:
        then, before = self._note.group(place), plain_items(self._before[place])
        # Training moves no bound, so for those the current values do.
        bounds = {k: v for k, v in before.items() if k in _OF_SCHEDULERS - {"prev_lr"}}
        given, then = {**bounds, **given}, {**{k: loaded[k] for k in bounds if k in loaded}, **then}
        is_cycled = "max_momentum" in loaded
        kind: type = type(self.optimizer)
        for key, value in given.items():
            setting = _setting_of(key, given)
            if {key, setting} & set(self._keep) or key not in loaded or key == "prev_lr":
                continue
            saved, verdict = then.get(key, loaded[key]), Verdict.CHANGED
            if value == saved and key in then:
                continue
            if key == "lr" and "initial_lr" in loaded:
                if "initial_lr" in given:
                    continue  # That is compared in its place.
                if key not in then:
                    saved = loaded["initial_lr"]
                    verdict = Verdict.MOVED if "max_lr" in loaded else Verdict.CHANGED
            elif key not in then:
                if key not in _arguments_of(kind):
                    continue  # Some optimizers count their steps in their groups.
                if is_cycled and (key == "momentum" or (key == "betas" and value[1:] == saved[1:])):
                    continue
                verdict = Verdict.MOVED if key == "lr" and "prev_lr" in loaded else Verdict.DIFFERS
            # An optimizer may insist on its own value, as AdamW does on its kind of decay. And
            # the default of a switch such as `fused` is None in one torch, and False in another.
            is_in_effect = value == loaded[key] or not (value or loaded[key])
            # A schedule may merely be passing the new rate.
            if value != saved and (key == "lr" or not is_in_effect):
                # One cycle has three bounds, and the user has set only its highest.
                if key in ("initial_lr", "min_lr") and given.get("max_lr") != then.get("max_lr"):
                    continue
                shown = "lr" if key == "initial_lr" else key
                in_use = loaded.get(shown, loaded[key])
                yield Finding(verdict, setting, key, place, value, saved, in_use)

    def _start_of(
        self, place: int, given: dict[str, Any], findings: list[Finding]
    ) -> dict[str, Any]:
        """A change that was dropped is none of this run's start, so the next resume warns again."""
        start = {**given, **self._note.group(place)}
        for setting in self._keep:
            _copy(given, start, (setting, *_BOUNDS.get(setting, ())))
        for finding in (f for f in findings if f.key in given):
            is_likely = finding.verdict is Verdict.DIFFERS and finding.key != "lr"
            if is_likely or finding.verdict is Verdict.CHANGED:
                start[finding.key] = finding.saved
        return start


def _copy(source: dict[str, Any], target: dict[str, Any], keys: Collection[str]) -> None:
    target.update({key: source[key] for key in keys if key in source})


def _setting_of(key: str, group: dict[str, Any]) -> str:
    return next((name for name, keys in _BOUNDS.items() if key in keys and name in group), key)


def _is_number(value: object) -> bool:
    return isinstance(value, float | int)


def _ratio_of_bases(before: dict[str, Any], loaded: dict[str, Any]) -> float | None:
    """Under one of torch's schedulers, the live rate is that of step 0, which may be a warm-up."""
    new, old = (plain(group.get("initial_lr")) for group in (before, loaded))
    are_numbers = all(map(_is_number, (new, old, plain(loaded.get("lr")))))
    return new / old if are_numbers and old else None


def _like(live: Any, rate: float) -> Any:
    return live.new_full(live.shape, rate) if isinstance(live, torch.Tensor) else rate


@functools.lru_cache(maxsize=64)
def _arguments_of(kind: Any) -> set[str]:
    constructors = (vars(base).get("__init__") for base in kind.__mro__)
    return {
        name
        for constructor in filter(inspect.isfunction, constructors)
        for name in inspect.signature(constructor).parameters
    }
