"""Says, once, what keeps a resumed run from being exact."""

import logging
from collections.abc import Iterable
from typing import Any

import torch
from speechbrain.dataio.dataloader import LoopedLoader
from speechbrain.utils.distributed import if_main_process

from lowmem_ckpt.recipe import ranks
from lowmem_ckpt.recipe.training import passes

logger = logging.getLogger(__name__)


class Caveats:
    def __init__(self) -> None:
        self._logged: set[str] = set()

    def log(self, cause: str) -> None:
        if cause not in self._logged and if_main_process():
            logger.warning("A resume may not be bit-exact: %s", cause)
        self._logged.add(cause)

    def check_setup(self, brain: Any, epoch_counter: object, loader: Any) -> None:
        source = passes.inner(loader)
        if not any(obj is epoch_counter for obj in brain.checkpointer.recoverables.values()):
            self.log("the epoch counter is no recoverable, so a restart counts epochs anew.")
        if getattr(source, "num_workers", 0):
            self.log(
                "random numbers that the dataset draws inside loader workers are not restored. "
                "If it draws any, draw them in `compute_forward`, or use num_workers=0."
            )
            if not getattr(source, "in_order", True):
                self.log("with in_order=False, the order of batches depends on timing.")
        if isinstance(loader, LoopedLoader) and not passes.can_skip(source):
            self.log("a looped stream starts anew, unless the dataset saves its own position.")
        is_cpu = torch.device(brain.device).type == "cpu"
        if not is_cpu and not torch.are_deterministic_algorithms_enabled():
            self.log("device kernels vary, without `torch.use_deterministic_algorithms(True)`.")
        if ranks.rank_and_count()[1] > 2 and any(map(_regroups, brain.modules.values())):
            self.log(
                "DDP regroups its gradients after the first step of each start, which changes the "
                "rounding on three ranks or more. With --find_unused_parameters it does not."
            )

    def check_objects(self, objects: Iterable[tuple[str, object]]) -> None:
        for path, obj in objects:
            if _has_cudnn_dropout(obj):
                self.log(
                    f"cuDNN keeps the random state of the dropout in `{path}` where nothing can "
                    "save it. Stack RNNs of one layer with `torch.nn.Dropout` between them, or set "
                    "`torch.backends.cudnn.enabled = False`."
                )

    def check_validation(self, loader: object) -> None:
        if isinstance(loader, LoopedLoader):
            self.log("a looped validation set starts anew, so validation gets other batches.")


def _has_cudnn_dropout(obj: object) -> bool:
    if not (isinstance(obj, torch.nn.RNNBase) and obj.dropout and obj.num_layers > 1):
        return False
    return torch.backends.cudnn.enabled and any(weight.is_cuda for weight in obj.parameters())


def _regroups(module: object) -> bool:
    is_ddp = isinstance(module, torch.nn.parallel.DistributedDataParallel)
    return is_ddp and not getattr(module, "find_unused_parameters", False)
