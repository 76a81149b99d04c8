"""The quantized layers of bitsandbytes, which save the scales of a weight beside its codes.

Their own loaders drop the scales of 4 bits, refuse those of 8 bits after a first forward, and
round floats into codes.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.formats.tree import as_stored_tensor

_SCALES_8_BIT = "SCB"
# Settings of 4 bits, as text of any length. The rest of the key names the kind of code.
_SETTINGS = "weight.quant_state."


class Layer(NamedTuple):
    prefix: str
    module: Any
    # The scales, by their keys inside the layer.
    saved: dict[str, Any]
    live: dict[str, Any]

    def problem(self) -> str | None:
        if not self.live:
            return (
                "is quantized in the file but not in the model, which bitsandbytes quantizes when "
                "it is moved to its device"
            )
        if not self.saved:
            return "is quantized in the model but not in the file (load floats before quantizing)"
        saved = {key: as_stored_tensor(value) for key, value in self.saved.items()}
        if saved.keys() != self.live.keys() or not all(
            stored and (key.startswith(_SETTINGS) or stored.shape == self.live[key].shape)
            for key, stored in saved.items()
        ):
            return (
                "has another size or other settings of quantization in the file than in the model"
            )
        return None

    def load_scales(self, file: TensorFile) -> None:
        if _SCALES_8_BIT in self.live:
            file.fill([(self.saved[_SCALES_8_BIT], self.live[_SCALES_8_BIT])])
            return
        weight = self.module.weight
        scales = {key: file.load(value) for key, value in self.saved.items()}
        state = type(weight.quant_state).from_dict(scales, weight.device)
        weight.quant_state = self.module.quant_state = state
        self.live.clear()  # Or the old scales of all layers would stay until the load ends.

    @property
    def keys_in_file(self) -> list[str]:
        return [self.prefix + key for key in self.saved]


def layers(root: torch.nn.Module, saved: Any) -> Iterator[Layer]:
    """Yield those that `saved` has a weight for, if that is quantized on either side."""
    library = sys.modules.get("bitsandbytes.nn")
    if library is None or not isinstance(saved, Mapping):
        return
    by_layer: dict[str, dict[str, Any]] = {}
    for key, value in saved.items():
        head, mark, tail = str(key).rpartition("weight.")
        if str(key).rpartition(".")[2] == _SCALES_8_BIT:
            by_layer.setdefault(key.removesuffix(_SCALES_8_BIT), {})[_SCALES_8_BIT] = value
        elif mark:
            by_layer.setdefault(head, {})[mark + tail] = value
    for path, module in root.named_modules(remove_duplicate=False):
        prefix = path and f"{path}."
        is_layer = isinstance(module, library.Linear4bit | library.Linear8bitLt)
        if is_layer and f"{prefix}weight" in saved:
            own = torch_private.own_state(module)
            live = {k: own[k] for k in own if k == _SCALES_8_BIT or k.startswith("weight.")}
            if live or prefix in by_layer:
                yield Layer(prefix, module, by_layer.get(prefix, {}), live)
