"""Interrupts a scenario, and checks what has to hold of the process afterwards."""

import collections
import contextlib
import gc
import linecache
import logging
import os
import random
import re
import sys
import threading
import traceback
import warnings

import pytest
import torch
from speechbrain.utils import distributed

from tests.interrupts.lines import Interrupter, places_of
from tests.interrupts.scenarios import Terminal

_DELICATE = re.compile(r"\bwith |next\(|start|close|release|register|remove|swap|push|pop|enable")


class _Log(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())

    def take(self):
        lines, self.lines = self.lines, []
        return " ".join(line for line in lines if "interrupted" in line)


class _Probe(torch.Tensor):
    pass


def process_state(spared):
    names = [thread.name for thread in threading.enumerate()]
    return {
        "threads": [name for name in names if not (spared and name.startswith(spared))],
        "collector": gc.isenabled(),
        "gradients": torch.is_grad_enabled(),
        "inference": torch.is_inference_mode_enabled(),
        "modes": torch.overrides.has_torch_function((torch.empty(0),)),
        "subclasses": type(torch.empty(0).as_subclass(_Probe) + 1),
        "main only": distributed.MAIN_PROC_ONLY,
        "filters": list(warnings.filters),
        "trusted": len(torch.serialization.get_safe_globals()),
        "stream": torch.cuda.is_initialized() and torch.cuda.current_stream(),
    }


def open_files_in(folder):
    targets = []
    for number in os.listdir("/proc/self/fd") if sys.platform == "linux" else ():
        with contextlib.suppress(OSError):
            targets.append(os.readlink(f"/proc/self/fd/{number}"))
    return [target for target in targets if target.startswith(str(folder))]


def another_thread_can_log():
    def log():
        logging.getLogger("lowmem_ckpt").warning("A line.")

    thread = threading.Thread(target=log, daemon=True)
    thread.start()
    thread.join(10)
    return not thread.is_alive()


@contextlib.contextmanager
def watched():
    """Yield the log, and the errors that Python drops because they came up in a finalizer."""
    logger, log, dropped = logging.getLogger("lowmem_ckpt"), _Log(), []
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)
        patch.setattr(sys, "stderr", Terminal(sys.stderr))
        patch.setattr(sys, "unraisablehook", lambda found: dropped.append(found.exc_type))
        patch.setattr(logger, "handlers", [log])
        patch.setattr(logger, "propagate", False)
        level = logger.level
        logger.setLevel(logging.INFO)
        try:
            yield log, dropped
        finally:
            logger.setLevel(level)


def trial(scenario, run, log):
    """`run` calls `scenario.act` and interrupts it. Return whether the interrupt came out."""
    before = process_state(scenario.spared)
    scenario.reset()
    log.take()
    try:
        run(scenario.act)
    except KeyboardInterrupt:
        # While the error is alive, as it is in a handler or a notebook.
        assert process_state(scenario.spared) == before
        assert scenario.spared or open_files_in(scenario.folder) == []
        assert another_thread_can_log()
        scenario.check(log.take())
        return True
    scenario.finish()
    return False


def sweep(scenario, choose=lambda places: places):
    """Interrupt at the chosen places. Return a count of the outcomes, and the failures."""
    counts, failures = collections.Counter(), []
    with watched() as (log, dropped):
        for _ in range(2):  # The first run imports and fills caches.
            scenario.reset()
            places = places_of(scenario.act)
            scenario.finish()
        for place in choose(places):
            interrupter = Interrupter(place)
            dropped.clear()
            try:
                if trial(scenario, interrupter.run, log):
                    counts["interrupted"] += 1
                elif interrupter.raised:
                    assert KeyboardInterrupt in dropped, "the interrupt was swallowed"
                    counts["inside a finalizer"] += 1
                else:
                    counts["not reached again"] += 1
            except Exception:
                counts["failed"] += 1
                failures.append(f"{place}\n{traceback.format_exc(limit=-2, chain=False)}")
    return counts, failures


def sample(count):
    """Choose half of the places among the lines that take or give back something."""

    def choose(places):
        delicate = [p for p in places if _DELICATE.search(linecache.getline(p.file, p.line))]
        rng = random.Random(0)
        return [
            p for part in (delicate, places) for p in rng.sample(part, min(len(part), count // 2))
        ]

    return choose


def assert_safe(scenario, choose):
    counts, failures = sweep(scenario, choose)
    assert not failures, "\n".join(failures)
    assert counts["interrupted"] > counts.total() / 2
