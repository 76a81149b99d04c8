"""What the processes of a check tell each other."""

import enum
import itertools
import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from lowmem_ckpt import storage

# By the path of a value: its text if that is short, or else a checksum.
Fingerprints = dict[str, str]

TRAINING, VALIDATION = "training", "validation"
# The status of a Brain that has saved on SIGTERM. To import it would import torch.
PREEMPTED = 75


@dataclass(frozen=True)
class Recipe:
    script: str
    # The YAML file, and what follows it.
    arguments: list[str]
    # The keys of the YAML, besides `output_folder`, that have to point into the scratch folder.
    redirected: list[str]
    epochs: int
    steps: int
    ranks: int


class Moment(NamedTuple):
    epoch: int | None = None
    # None is the end of `fit`.
    stage: str | None = None
    # None is the end of the stage.
    batch: int | None = None

    def __str__(self) -> str:
        if self.stage is None:
            return "the end of fit"
        if self.batch is None:
            return f"the end of {self.stage} in epoch {self.epoch}"
        return f"{self.stage} batch {self.batch} of epoch {self.epoch}"

    @property
    def is_training_batch(self) -> bool:
        return self.stage == TRAINING and self.batch is not None


class Interruption(NamedTuple):
    after: Moment
    # A kill leaves only the checkpoints that the recipe saves by itself.
    is_kill: bool = False

    def __str__(self) -> str:
        return f"{'a kill' if self.is_kill else 'SIGTERM'} at {self.after}"


@dataclass(frozen=True)
class Trial:
    """One start of the recipe."""

    recipe: Recipe
    scratch: Path
    mailbox: Path
    working_folder: str
    interruption: Interruption | None
    is_resume: bool


class Kind(enum.Enum):
    WEIGHTS = enum.auto()
    OPTIMIZER = enum.auto()


class Owner(NamedTuple):
    path: str
    kind: Kind
    is_recoverable: bool


@dataclass
class Observation:
    """Of a batch: the state before it, and its loss. Of any other moment: the state after it."""

    rank: int
    moment: Moment
    loss: Fingerprints = field(default_factory=dict)
    # Weights and optimizers. These and the loss decide whether two runs are equal.
    trained: dict[Owner, Fingerprints] = field(default_factory=dict)
    # These two only explain a difference, since names and timers may differ and do no harm.
    batch: Fingerprints = field(default_factory=dict)
    others: Fingerprints = field(default_factory=dict)
    # What `on_stage_start` has changed of `trained`, since the resume.
    changed_by_hook: set[str] = field(default_factory=set)


@dataclass
class Caveat:
    text: str


@dataclass
class Refusal:
    text: str


@dataclass
class Failure:
    text: str


class Killed:
    """The run is about to die, as it was told to."""


@dataclass
class Ended:
    status: int


_numbers = itertools.count()


def send(mailbox: Path, message: object) -> None:
    """A file for each message needs no lock between ranks, and outlasts a kill."""
    storage.replace(mailbox / f"{next(_numbers):09}-{os.getpid()}", pickle.dumps(message))


def receive(mailbox: Path) -> list[object]:
    """Take the messages out of a folder that only this user can write to."""
    received = []
    for name in sorted(storage.listing(mailbox)):
        if not name.startswith("."):
            received.append(pickle.loads(storage.read(mailbox / name)))
            storage.delete_file(mailbox / name)
    return received
