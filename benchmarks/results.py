"""What a run found, as plain data."""

from dataclasses import dataclass, field

MIB = 1 << 20
GIB = 1 << 30

# The contenders that targets refer to. Every other one is a peer, and so is SpeechBrain.
OURS = "lowmem_ckpt"
OURS_AS_SAFETENSORS = "lowmem_ckpt-safetensors"
SPEECHBRAIN = "speechbrain"
FLOOR = "floor"
PINNED_COPIES = "pinned-copies"  # runs on CUDA only
FLOORS = (FLOOR, PINNED_COPIES)
# Each of these is held against the targets.
OUR_FORMATS = (OURS, OURS_AS_SAFETENSORS)
FORMATS = ("torch", "safetensors")  # the same two, as `format=` names them

# In place of "cuda", where that is not a GPU.
STAND_IN = "stand-in"

Trace = list[tuple[float, int]]  # seconds since the load started, and extra host bytes


class Skipped(Exception):
    """This machine cannot make the measurement. The message says why."""


@dataclass
class Measurement:
    """One load, save or listing. Memory is in bytes above the use when the clock started."""

    seconds: float
    host_peak: int
    host_kept: int
    device_peak: int = 0
    device_kept: int = 0
    wrong_values: list[str] = field(default_factory=list)
    seconds_before_touch: float | None = None  # for lazy loaders
    seconds_if_only_read: float | None = None  # likewise, from a run of its own
    # These two place the load within samples that were taken from outside the process.
    started_at: float = 0.0
    resident_at_start: int = 0


@dataclass
class Outcome:
    """All rounds of one contender in one scenario: the best time counts, and the worst memory."""

    rounds: list[Measurement] = field(default_factory=list)
    skipped: str | None = None
    error: str | None = None

    @property
    def problem(self) -> str | None:
        """Why the figures of this contender do not count, if they don't."""
        for measurement in self.rounds:
            if wrong := measurement.wrong_values:
                return f"WRONG VALUES in {wrong[0]} and {len(wrong) - 1} more"
        if self.error:
            return f"failed: {self.error}"
        return f"skipped: {self.skipped}" if self.skipped else None

    @property
    def fastest(self) -> Measurement:
        return min(self.rounds, key=lambda measurement: measurement.seconds)

    @property
    def seconds(self) -> float:
        return self.fastest.seconds

    @property
    def summary(self) -> str:
        return self.problem or f"{self.seconds:.2f} s, {self.worst('host_peak') / MIB:,.0f} MiB"

    def worst(self, figure: str) -> int:
        return max(getattr(measurement, figure) for measurement in self.rounds)


@dataclass
class ScenarioResult:
    device: str
    outcomes: dict[str, Outcome]
    state_bytes: int = 0
    tensor_count: int = 0
    missing_bytes: int = 0  # the moments that a fresh optimizer lacks
    checkpoint_count: int = 0  # in a listing
    traces: dict[str, Trace] = field(default_factory=dict)

    def valid(self, contender: str) -> Outcome | None:
        outcome = self.outcomes.get(contender)
        return outcome if outcome and outcome.rounds and not outcome.problem else None
