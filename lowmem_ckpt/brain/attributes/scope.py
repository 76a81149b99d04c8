"""All that one `fit` can reach, and how it was when training began."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from speechbrain.utils import checkpoints
from speechbrain.utils.metric_stats import MetricStats

from lowmem_ckpt import torch_private
from lowmem_ckpt.brain import private
from lowmem_ckpt.brain.attributes import members, values
from lowmem_ckpt.brain.attributes.members import Access, Rules
from lowmem_ckpt.brain.attributes.reach import Found, Kind, Paths, Search, Slot
from lowmem_ckpt.brain.attributes.values import Mark
from lowmem_ckpt.dropin.load import is_torch_recovery

# In the place of a starting value that a restart will not arrive at.
ANY_START = "*"


class Start(NamedTuple):
    mark: Mark
    # What a checkpoint notes of it.
    text: str
    identity: int
    inner_identity: int
    holder: str
    access: Access
    key: Any


@dataclass
class Baseline:
    """It holds fingerprints only, and lasts from one `fit` to the next."""

    starts: dict[str, Start] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    paths: Paths = field(default_factory=Paths)
    # As the last save, or the end of `fit`, has found them.
    latest: dict[str, Mark] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Baseline, ()  # A copy of a Brain has other objects.

    def extend(self, found: Found) -> None:
        for path, slot in found.slots.items():
            earlier, latest = self.starts.get(path), self.latest.get(path)
            # What the script has set between two calls of `fit`, it will set again.
            if latest != slot.mark:
                was_trained = latest and not (earlier and earlier.mark == latest)
                is_mixed = was_trained and type(slot.value) not in values.SCALARS
                mark, text = (Mark(""), ANY_START) if is_mixed else (slot.mark, slot.mark.text)
                place = slot.holder.path, slot.access, slot.key
                self.starts[path] = Start(
                    mark, text, id(slot.value), values.inner_identity(slot.value), *place
                )
                if slot.holder.path == "hparams" and _is_setting(slot):
                    self.settings[path] = text
        self.paths.note(found.holders.values())

    def text_at(self, path: str) -> str | None:
        return self.starts[path].text if path in self.starts else None


def _is_setting(slot: Slot) -> bool:
    """To train for longer, or elsewhere, changes nothing that has been computed."""
    is_own = members.is_of_this_process(slot.key, slot.value)
    return slot.kind is Kind.PLAIN and not is_own and slot.key != "number_of_epochs"


class Scope:
    def __init__(self, brain: Any, counter: object, baseline: Baseline) -> None:
        self.brain, self._counter, self.baseline = brain, counter, baseline
        self._loaders: dict[str, Any] = {}
        self._sampler = None
        # The paths of objects that `on_stage_start` makes anew, with whether that is for training.
        self.rebuilt: dict[str, bool] = {}

    def begin(self, loaders: dict[str, Any]) -> None:
        """Call this after the checkpointer's load, so that what it loads counts as no change."""
        self._loaders, self._sampler = loaders, self.brain.train_sampler
        self.baseline.extend(self.search())

    def search(self, skipped: Collection[str] = (), with_saved_buffers: bool = False) -> Found:
        brain, rules = self.brain, self._rules()
        rules.with_saved_buffers = with_saved_buffers
        first = {"modules": brain.modules, "hparams": getattr(brain, "hparams", None)}
        recoverables = {
            f"recoverables[{name!a}]": obj
            for name, obj in sorted(
                brain.checkpointer.recoverables.items(), key=lambda r: str(r[0])
            )
            # Those of this `fit` are roots, and any other is of a call that has ended.
            if not str(name).startswith("dataloader-")
        }
        return Search(rules, self.baseline.paths, skipped).run(
            {**first, "brain": brain, **self._loaders},
            {"epoch_counter": self._counter, **recoverables},
        )

    def _search_data(self, roots: dict[str, Any]) -> Found:
        rules = self._rules()
        rules.goes_everywhere = False
        return Search(rules, self.baseline.paths).run(roots)

    def steers_order(self) -> Callable[[Slot], bool]:
        """Return a test for the slots that the order of training batches may depend on."""
        holders = self._search_data({"train_set": self._loaders["train_set"]}).holders
        parts = {id(holder.obj) for holder in holders.values()}
        return lambda slot: slot.kind is Kind.GENERATOR or id(slot.holder.obj) in parts

    def generators_of(self, loader: Any) -> list[Any]:
        """Those that its workers get copies of."""
        slots = self._search_data({"data": (loader.dataset, loader.collate_fn)}).slots.values()
        found = {id(slot.value): slot.value for slot in slots if slot.kind is Kind.GENERATOR}
        return [g for g in found.values() if str(getattr(g, "device", "cpu")) == "cpu"]

    def watch_hook(self, is_of_training: bool) -> Callable[[], None]:
        """Call this before `on_stage_start`, and the result after it."""
        attributes = vars(self.brain)
        # They are held, or their ids could be given out again.
        before = dict(attributes)

        def note() -> None:
            changed = {n: v for n, v in attributes.items() if before.get(n, before) is not v}
            # What this stage's hook has left alone this time was made once, and is meant to last.
            self.rebuilt = {path: of for path, of in self.rebuilt.items() if of != is_of_training}
            # A flag may say the same of a new object.
            has_flag = any(value is True for value in changed.values())
            for name, value in changed.items():
                is_again = type(before.get(name)) is type(value) or isinstance(value, MetricStats)
                is_data = values.is_plain(value) and not members.is_of_this_process(name, value)
                if not is_data and (is_again or not has_flag):
                    self.rebuilt[f"brain.{name}"] = is_of_training
            before.clear()

        return note

    def _rules(self) -> Rules:
        brain, checkpointer = self.brain, self.brain.checkpointer
        switched = set(map(id, torch_private.all_modules(brain.modules)))
        rules = Rules(brain, self._counter, self._sampler, {}, set(), switched)
        for name, obj in checkpointer.recoverables.items():
            has_own_hooks = obj is not brain
            if isinstance(obj, torch.nn.Module):
                modules = torch_private.all_modules(obj)
                rules.saved.update(map(id, modules))
                rules.saved.update(id(p) for m in modules for p in private.parts_of(m)[0].values())
                default = checkpoints.get_default_hook(obj, checkpoints.DEFAULT_LOAD_HOOKS)
                has_own_hooks = not is_torch_recovery(
                    checkpointer.custom_load_hooks.get(name, default)
                )
            elif isinstance(obj, torch.optim.Optimizer):
                rules.saved.update(map(id, (obj, *getattr(obj, "param_groups", ()))))
            if has_own_hooks:
                rules.owners[id(obj)] = name
        return rules
