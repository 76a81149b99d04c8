"""What is measured, and what lowmem_ckpt must reach in each case."""

from dataclasses import dataclass

from benchmarks.contenders import CHECKPOINTERS, CONTENDERS, SAVERS
from benchmarks.results import FLOOR, OUR_FORMATS, OURS, SPEECHBRAIN
from benchmarks.workloads import (
    HUGE_TENSOR,
    REAL_MODEL,
    SMALL_TENSORS,
    TENFOLD,
    TINY,
    TRANSFORMER,
    Workload,
)

LOAD, SAVE, LIST = ACTIONS = "load", "save", "list"
LISTED_CHECKPOINTS = 1000  # at scale 1


@dataclass(frozen=True)
class Scenario:
    name: str
    title: str
    workload: Workload
    contenders: tuple[str, ...] = (*OUR_FORMATS, SPEECHBRAIN, FLOOR)
    action: str = LOAD
    writer: str = SPEECHBRAIN  # of the folder that is listed
    fresh: bool = False  # the optimizer has no state yet
    cold: bool = False  # the files are not in the page cache
    on_stand_in: bool = False  # whichever device the command line names
    max_rounds: int | None = None
    plotted: bool = False
    # Targets. On a device, the bound on its memory always applies.
    min_speedup: float | None = None  # over SpeechBrain
    min_cpu_speedup: float | None = None  # replaces that on the CPU
    races_peers: bool = False  # ahead of every peer, and close to the floor
    bounds_host_memory: bool = False

    @property
    def ours(self) -> list[str]:
        return [name for name in OUR_FORMATS if name in self.contenders]

    def label(self, name: str) -> str:
        contender = CONTENDERS[name]
        return (contender.save_label if self.action == SAVE else None) or contender.label


def _main(name: str, title: str, min_speedup: float, fresh: bool) -> Scenario:
    return Scenario(
        name,
        title,
        TRANSFORMER,
        tuple(CONTENDERS),
        fresh=fresh,
        plotted=not fresh,
        min_speedup=min_speedup,
        races_peers=True,
        bounds_host_memory=True,
    )


def _on_stand_in(name: str, title: str, fresh: bool) -> Scenario:
    return Scenario(
        name,
        title,
        TRANSFORMER,
        (*OUR_FORMATS, SPEECHBRAIN),
        fresh=fresh,
        on_stand_in=True,
        max_rounds=1,
    )


def _small(name: str, title: str, fresh: bool) -> Scenario:
    return Scenario(name, title, SMALL_TENSORS, fresh=fresh, min_speedup=1, min_cpu_speedup=5)


def _tenfold(name: str, title: str, fresh: bool) -> Scenario:
    # Cold, because few machines can cache the files beside the state.
    return Scenario(
        name,
        title,
        TENFOLD,
        OUR_FORMATS,
        fresh=fresh,
        cold=True,
        max_rounds=1,
        bounds_host_memory=True,
    )


def _listing(name: str, writer: str) -> Scenario:
    title = f"Written by {CONTENDERS[writer].label}"
    return Scenario(name, title, TINY, tuple(CHECKPOINTERS), LIST, writer, min_speedup=1)


SCENARIOS = {
    scenario.name: scenario
    for scenario in (
        _main("live", "Reload into a live optimizer", min_speedup=3, fresh=False),
        _main("fresh", "Resume into a fresh optimizer", min_speedup=1.5, fresh=True),
        Scenario("cold", "Cold cache, live", TRANSFORMER, cold=True, min_speedup=1),
        _on_stand_in("device-live", "Stand-in, live", fresh=False),
        _on_stand_in("device-fresh", "Stand-in, fresh", fresh=True),
        _small("small-live", "Small tensors, live", fresh=False),
        _small("small-fresh", "Small tensors, fresh", fresh=True),
        Scenario("wav2vec2-live", "wav2vec2, live", REAL_MODEL, min_speedup=1),
        Scenario("wav2vec2-fresh", "wav2vec2, fresh", REAL_MODEL, fresh=True, min_speedup=1),
        Scenario(
            "cast",
            "One tensor, float32 to bfloat16",
            HUGE_TENSOR,
            (*OUR_FORMATS, SPEECHBRAIN),
            max_rounds=1,
            bounds_host_memory=True,
        ),
        _tenfold("tenfold-live", "Ten times the size, cold, live", fresh=False),
        _tenfold("tenfold-fresh", "Ten times the size, cold, fresh", fresh=True),
        Scenario(
            "save",
            "Save and sync",
            TRANSFORMER,
            SAVERS,
            SAVE,
            min_speedup=1.3,
            races_peers=True,
            bounds_host_memory=True,
        ),
        Scenario(
            "save-device",
            "Stand-in, save",
            TRANSFORMER,
            (*OUR_FORMATS, SPEECHBRAIN),
            SAVE,
            on_stand_in=True,
            max_rounds=1,
            bounds_host_memory=True,
        ),
        Scenario("save-small", "Small tensors, save", SMALL_TENSORS, action=SAVE, min_speedup=1),
        _listing("listing", writer=OURS),
        _listing("listing-plain", writer=SPEECHBRAIN),
    )
}
