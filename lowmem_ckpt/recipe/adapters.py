"""SpeechBrain's `AdaptedModel`, whose file holds its trainable parameters and nothing else."""

from pathlib import Path
from typing import Any

import torch
from speechbrain.nnet.adapters import AdaptedModel

from lowmem_ckpt.recipe.steps import StreamStep
from lowmem_ckpt.state.mismatch import as_mismatch, is_torch_complaint, mismatch
from lowmem_ckpt.state.module_check import MISSING, UNEXPECTED, Problem
from lowmem_ckpt.state.modules import problems_of, stream_into
from lowmem_ckpt.state.stand_ins import tied_to_saved
from lowmem_ckpt.state.wrappers import without_wrappers


def is_adapted(obj: object) -> bool:
    return isinstance(obj, AdaptedModel)


def is_own_hook(hook: Any, obj: object) -> bool:
    """Whether streaming can take the place of `hook`."""
    if not is_adapted(obj):
        return False
    if hook is AdaptedModel.parameter_transfer:
        # It calls `loader`, which a subclass may have overridden.
        return type(obj).loader is AdaptedModel.loader  # type: ignore[attr-defined]
    # Registering wraps the saver, to run it on the main process only.
    return hook is AdaptedModel.loader or getattr(hook, "__wrapped__", None) is AdaptedModel.saver


def trainable_keys(module: torch.nn.Module) -> list[str]:
    state_dict = module.state_dict(keep_vars=True)
    return [key for key, value in state_dict.items() if getattr(value, "requires_grad", False)]


def rest_of(path: Path) -> Path:
    """Where `frozen="skip"` keeps what is neither trainable nor left out, such as buffers."""
    return Path(path).with_suffix(".rest")


class RestStep(StreamStep):
    """A file with some of a module's keys."""

    def check(self) -> None:
        problems = problems_of(self.file, self.obj, self.name)
        if problems := [problem for problem in problems if problem.text != MISSING]:
            raise mismatch(self.path, self.name, problems)

    def may_reshape_itself(self) -> bool:
        return False

    def _restore(self) -> None:
        try:
            stream_into(self.file, self.obj, strict=False)
        except RuntimeError as error:
            if not is_torch_complaint(error):
                raise
            raise as_mismatch(self.path, self.name, error) from None


class AdaptedStep(RestStep):
    def check(self) -> None:
        super().check()
        keys = [*self.file.index]
        if self.file.format == "safetensors":
            keys += tied_to_saved(self.file, self.obj)
        saved = {without_wrappers(key): key for key in keys}
        wanted = {without_wrappers(key): key for key in trainable_keys(self.obj)}
        problems = [
            *(Problem(wanted[key], MISSING) for key in wanted if key not in saved),
            *(
                Problem(saved[k], f"{UNEXPECTED}'s trainable keys")
                for k in saved
                if k not in wanted
            ),
        ]
        if problems:
            raise mismatch(self.path, self.name, problems)
        self._check_base()
