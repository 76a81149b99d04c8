"""Tells what a checkpointer is being called for.

A plain SpeechBrain `Brain` makes the same call to resume and to test, so only the stack shows that.
"""

import traceback
from dataclasses import dataclass, field
from typing import Any

from speechbrain import core

# By name, since recipes replace these methods, and call the hooks from loops of their own.
_TRAINING = ("fit", "on_fit_start")
_EVALUATING = ("evaluate", "on_evaluate_start")


@dataclass
class Purpose:
    """Both are true where a hook of `fit` evaluates, and neither where no Brain has called."""

    trains: bool = False
    evaluates: bool = False
    brain: Any = None
    # What `fit` was given to count its epochs.
    counters: list[Any] = field(default_factory=list)

    @property
    def only_evaluates(self) -> bool:
        return self.evaluates and not self.trains


def purpose_of(checkpointer: object) -> Purpose:
    purpose = Purpose()
    for frame, _ in traceback.walk_stack(None):
        name = frame.f_code.co_name
        if name not in (*_TRAINING, *_EVALUATING):
            continue
        variables = frame.f_locals
        brain = variables.get("self")
        if isinstance(brain, core.Brain) and getattr(brain, "checkpointer", None) is checkpointer:
            purpose.brain = brain
            purpose.trains |= name in _TRAINING
            purpose.evaluates |= name in _EVALUATING
            if name == "fit" and "epoch_counter" in variables:
                purpose.counters.append(variables["epoch_counter"])
    return purpose
