"""The models and optimizers that are saved and restored."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from benchmarks import values
from benchmarks.results import GIB, MIB

WAV2VEC2 = "facebook/wav2vec2-base-960h"


@dataclass
class State:
    model: nn.Module
    optimizer: torch.optim.Optimizer | None

    @property
    def recoverables(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def optimizer_tensors(self) -> dict[str, torch.Tensor]:
        if self.optimizer is None:
            return {}
        # Looked up by parameter, so that state attached to anything else counts as absent.
        return {
            f"{name}:{key}": tensor
            for name, parameter in self.model.named_parameters()
            for key, tensor in self.optimizer.state.get(parameter, {}).items()
        }

    def tensors(self) -> dict[str, torch.Tensor]:
        return {**self.model.state_dict(), **self.optimizer_tensors()}

    def fingerprints(self, dtype: torch.dtype | None = None) -> dict[str, str]:
        """All that a load must restore, in brief; as it would be in `dtype`, if one is given."""
        found = {name: values.fingerprint(t, dtype) for name, t in self.tensors().items()}
        if self.optimizer is not None:
            found["learning rate"] = repr(self.optimizer.param_groups[0]["lr"])
        return found


@dataclass(frozen=True)
class Workload:
    name: str
    architecture: Callable[[float], nn.Module]
    nominal_bytes: int  # at scale 1; only to tell beforehand whether the machine has room
    has_optimizer: bool = True
    target_dtype: torch.dtype = torch.float32  # files are always float32
    pretrained: Callable[[], nn.Module] | None = None
    imports: tuple[str, ...] = ()

    def bytes_at(self, scale: float) -> int:
        return self.nominal_bytes if self.pretrained else int(self.nominal_bytes * scale)

    def size(self, scale: float) -> tuple[int, int]:
        """The bytes of the state to save, and the number of its tensors."""
        model = self._empty(scale, torch.float32, "meta")
        state = State(model, adamw(model, lr=0, live=True) if self.has_optimizer else None)
        tensors = state.tensors().values()
        return sum(tensor.nbytes for tensor in tensors), len(tensors)

    def source(self, scale: float, device: str = "cpu") -> State:
        """The state to save."""
        if self.pretrained:
            model = self.pretrained().to(device)
        else:
            model = self._empty(scale, torch.float32, device)
        state = State(model, adamw(model, lr=3e-4, live=True) if self.has_optimizer else None)
        made_up = state.optimizer_tensors() if self.pretrained else state.tensors()
        values.fill_distinct(made_up.values())
        return state

    def target(self, scale: float, device: str, fresh: bool) -> State:
        """The state to load into: resident, and unlike the source in every tensor."""
        model = self._empty(scale, self.target_dtype, device)
        state = State(model, adamw(model, lr=1e-3, live=not fresh) if self.has_optimizer else None)
        for tensor in state.tensors().values():
            tensor.fill_(values.STALE)
        return state

    def _empty(self, scale: float, dtype: torch.dtype, device: str) -> nn.Module:
        # Random initialisation would take longer than the load that is measured.
        with torch.device("meta"):
            model = self.architecture(scale)
        return model.to(dtype).to_empty(device=device)


def adamw(model: nn.Module, lr: float, live: bool) -> torch.optim.Optimizer:
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    if live:
        add_state(optimizer)
    return optimizer


def add_state(optimizer: torch.optim.Optimizer) -> None:
    """Add what AdamW's `step()` would create, without the memory for gradients."""
    for parameter in optimizer.param_groups[0]["params"]:
        optimizer.state[parameter] = {
            "step": torch.empty(()),
            "exp_avg": torch.empty_like(parameter),
            "exp_avg_sq": torch.empty_like(parameter),
        }


def _transformer(scale: float, depth: int = 10) -> nn.Module:
    heads = 16
    width = heads * max(1, round(64 * math.sqrt(scale)))
    vocabulary = 4 * width
    return nn.Sequential(
        nn.Embedding(vocabulary, width),
        *(nn.TransformerEncoderLayer(width, heads, 4 * width) for _ in range(depth)),
        nn.LayerNorm(width),
        nn.Linear(width, vocabulary),
    )


def _tenfold_transformer(scale: float) -> nn.Module:
    return _transformer(10 * scale)


def _tiny_transformer(scale: float) -> nn.Module:
    return _transformer(0, depth=1)


def _weights(scale: float) -> nn.Module:
    """Each layer has four matrices, two biases and two norms."""
    width = 16 * max(1, round(64 * math.sqrt(scale)))
    layers = (
        nn.Sequential(
            nn.RMSNorm(width),
            nn.Linear(width, 3 * width, bias=False),
            nn.Linear(width, width, bias=False),
            nn.RMSNorm(width),
            nn.Linear(width, 4 * width),
            nn.Linear(4 * width, width),
        )
        for _ in range(32)
    )
    return nn.Sequential(*layers)


def _small_layers(scale: float) -> nn.Module:
    return nn.Sequential(*(nn.Linear(128, 128) for _ in range(math.ceil(1500 * scale))))


def _tiny_layer(scale: float) -> nn.Module:
    return nn.Linear(16, 16)


def _one_tensor(scale: float) -> nn.Module:
    return nn.Linear(4096, math.ceil(98304 * scale), bias=False)


def _wav2vec2_architecture(scale: float) -> nn.Module:
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    return Wav2Vec2ForCTC(Wav2Vec2Config.from_pretrained(WAV2VEC2, local_files_only=True))


def _wav2vec2_pretrained() -> nn.Module:
    from transformers import Wav2Vec2ForCTC, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    return Wav2Vec2ForCTC.from_pretrained(WAV2VEC2)


WARM_UP = Workload("warm-up", _tiny_transformer, 0)
TINY = Workload("tiny", _tiny_layer, 0)
TRANSFORMER = Workload("transformer", _transformer, 1536 * MIB)
TENFOLD = Workload("tenfold", _tenfold_transformer, 15 * GIB)
WEIGHTS = Workload("weights", _weights, 1537 * MIB, has_optimizer=False)
SMALL_TENSORS = Workload("small-tensors", _small_layers, 284 * MIB)
HUGE_TENSOR = Workload(
    "huge-tensor", _one_tensor, 1536 * MIB, has_optimizer=False, target_dtype=torch.bfloat16
)
REAL_MODEL = Workload(
    "wav2vec2",
    _wav2vec2_architecture,
    1081 * MIB,
    pretrained=_wav2vec2_pretrained,
    imports=("transformers.models.wav2vec2.modeling_wav2vec2",),
)
