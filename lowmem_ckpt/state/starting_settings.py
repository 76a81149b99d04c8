"""The settings that an optimizer has started with, before training could move them.

Its state dict has only the current ones. So a save notes those of the start, and a resume that
starts with others knows that the user has changed them. Like the other notes, this one is an
attribute of the state dict, which other readers pass over.
"""

import contextlib
import dataclasses
import functools
import json
import numbers
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from lowmem_ckpt import cleanup

_ATTRIBUTE = "lowmem_ckpt_start"
# Two runs are compared at the same moment. By the first load, the recipe has made its schedulers
# and adjusted its groups, but not every optimizer sees a load before it is trained.
ADDED, LOADING = "added", "loading"
# A recipe may make a new optimizer for each epoch.
_MAX_STAGES = 8
_NOT_PLAIN = object()

# The settings of each parameter group. One that is absent is unknown.
Groups = list[dict[str, Any]]


@dataclass
class Start:
    moment: str = LOADING
    groups: Groups = field(default_factory=list)
    # The run's `keep_settings`.
    kept: list[str] = field(default_factory=list)
    # Of the optimizers that had this one's name in earlier stages of the recipe, by moment.
    stages: list[dict[str, Groups]] = field(default_factory=list)

    def group(self, place: int) -> dict[str, Any]:
        return self.groups[place] if place < len(self.groups) else {}


@dataclass
class History:
    """What this process has seen of one optimizer."""

    # What the recipe has given it, by moment.
    given: dict[str, Groups]
    # What its state goes back to. After a load, that is the start of the saved run.
    start: Start
    # Until it is saved or loaded.
    is_fresh: bool = True

    def note_loading(self, optimizer: torch.optim.Optimizer) -> None:
        if self.is_fresh and LOADING not in self.given and not _has_stepped(optimizer):
            self.given[LOADING] = settings_of(optimizer)
            self.start = dataclasses.replace(self.start, moment=LOADING, groups=self.given[LOADING])

    def add_stages(self, stages: Sequence[dict[str, Groups]]) -> None:
        for stage in stages:
            if stage not in self.start.stages and len(self.start.stages) < _MAX_STAGES:
                self.start.stages.append(stage)


_histories: "weakref.WeakKeyDictionary[Any, History]" = weakref.WeakKeyDictionary()


def history_of(optimizer: torch.optim.Optimizer, may_have_trained: bool = False) -> History:
    """The first call has to come as early as it can."""
    if optimizer not in _histories:
        groups = settings_of(optimizer)
        if may_have_trained or _has_stepped(optimizer):
            defaults = plain_items(getattr(optimizer, "defaults", {})).items()
            groups = [{k: v for k, v in group.items() if (k, v) in defaults} for group in groups]
        _histories[optimizer] = History({ADDED: groups}, Start(ADDED, groups))
    return _histories[optimizer]


def _has_stepped(optimizer: torch.optim.Optimizer) -> bool:
    state = getattr(optimizer, "state", None)
    first = next(iter(state.values()), None) if isinstance(state, Mapping) else None
    # Adagrad makes its state at once.
    return isinstance(first, dict) and bool(first) and plain(first.get("step")) != 0


def groups_of(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """A wrapper may have none."""
    return list(getattr(optimizer, "param_groups", None) or ())


def settings_of(optimizer: torch.optim.Optimizer) -> Groups:
    return list(map(plain_items, groups_of(optimizer)))


def plain_items(group: Mapping[Any, Any]) -> dict[str, Any]:
    keys = (key for key in group if type(key) is str and key not in ("params", "param_names"))
    return {key: value for key in keys if (value := plain(group[key])) is not _NOT_PLAIN}


def plain(value: Any) -> Any:
    """Return it as JSON will give it back, so that `(0.9, 0.99)` equals `[0.9, 0.99]`."""
    if value is None or type(value) in (bool, int, float, str):
        return value if value == value else _NOT_PLAIN
    if isinstance(value, numbers.Real):
        return plain(float(value))
    if type(value) is torch.Tensor and value.numel() == 1 and not value.is_meta:
        return plain(value.item())
    if isinstance(value, list | tuple):
        items = list(map(plain, value))
        return _NOT_PLAIN if any(item is _NOT_PLAIN for item in items) else items
    return _NOT_PLAIN


@contextlib.contextmanager
def noting(optimizer: torch.optim.Optimizer, start: Start) -> Iterator[None]:
    """Inside, the optimizer's state dict has the note."""
    handles: list[Any] = []
    with cleanup.always(lambda: [handle.remove() for handle in handles]):
        # A wrapper may never have called `Optimizer.__init__`.
        with contextlib.suppress(AttributeError):
            hook = functools.partial(_with_note, json.dumps(vars(start)))
            handles.append(optimizer.register_state_dict_post_hook(hook))
        yield


def _with_note(note: str, _: object, state_dict: Any) -> Any:
    if type(state_dict) not in (dict, OrderedDict):
        return state_dict
    noted = OrderedDict(state_dict)
    vars(noted).update(getattr(state_dict, "__dict__", {}), **{_ATTRIBUTE: note})
    return noted


def noted_in(index: Any) -> Start:
    """Whatever is not well formed counts as absent."""
    with contextlib.suppress(AttributeError, LookupError, RecursionError, TypeError, ValueError):
        note = json.loads(getattr(index, _ATTRIBUTE))
        stages = [{m: list(map(dict, groups)) for m, groups in s.items()} for s in note["stages"]]
        if note["moment"] in (ADDED, LOADING):
            groups = [plain_items(dict(group)) for group in note["groups"]]
            return Start(note["moment"], groups, list(note["kept"]), stages)
    return Start()
