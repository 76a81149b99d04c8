"""Resumes each optimizer of four libraries, and compares with plain SpeechBrain.

A resume passes if training goes on to the bits of the run that was never interrupted. Where plain
SpeechBrain does not get there either, its own bits pass too. Run it with `make optimizer-sweep`.
"""

import argparse
import collections
import functools
import inspect
import itertools
import logging
import pkgutil
import random
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from speechbrain.utils.checkpoints import Checkpointer as PlainCheckpointer
from torch import nn

import lowmem_ckpt
from lowmem_ckpt.errors import UnwritableError
from tests.support import bits

EXACT = "exact, as in SpeechBrain"
BETTER = "exact, unlike SpeechBrain"
SAME = "not exact, with the bits of SpeechBrain"
UNRESUMABLE = "not resumed by SpeechBrain either"
UNTRAINABLE = "does not train or save here"
REFUSED = "refused in another order"
WRONG = "WRONG"

# So that a few steps reach the code that these run only now and then.
_OFTEN = {"precondition_frequency": 2, "update_proj_gap": 2, "preconditioning_compute_steps": 2}
_NEEDED = {"num_iterations": 100, "num_data": 100, "num_epochs": 10, "rank": 4, "leading_basis": 2}
_USE_HESSIAN = ("AdaHessian", "SophiaH")


def _builder(kind):
    """Return a function that makes this optimizer of a model and a list of its parameters."""
    accepted = inspect.signature(kind).parameters
    options = {name: value for name, value in (_OFTEN | _NEEDED).items() if name in accepted}
    first = next(iter(accepted))

    def build(model, parameters):
        if "base_optimizer" in accepted:
            options["base_optimizer"] = torch.optim.AdamW
        if first == "model" and "params" in accepted:
            return kind(model, parameters, **options)
        if first == "model":
            return kind(model, **options)
        if first in ("optimizer", "base"):
            return kind(torch.optim.AdamW(parameters), **options)
        if "Muon" in kind.__name__ or kind.__name__ == "AdaGO":
            parameters = [
                {"params": [p for p in parameters if (p.dim() > 1) == flag], "use_muon": flag}
                for flag in (True, False)
            ]
        if kind.__name__ == "SpectralSphere":
            parameters = [p for p in parameters if p.dim() == 2]
        return kind(parameters, **options)

    return build


@functools.cache
def optimizers(library):
    module = __import__(library, fromlist=["_"])
    kinds = {kind for kind in vars(module).values() if isinstance(kind, type)}
    found = [kind for kind in kinds if hasattr(kind, "step") and hasattr(kind, "zero_grad")]
    return {kind.__name__: _builder(kind) for kind in sorted(found, key=lambda k: k.__name__)}


class Run:
    def __init__(self, build, dtype, width, seed=0, is_swapped=False):
        torch.manual_seed(seed)
        sizes = itertools.pairwise([6, width, width, width, 3])
        self.model = nn.Sequential(*(nn.Sequential(nn.Linear(*s), nn.Tanh()) for s in sizes))
        parameters = list(self.model.to(dtype).parameters())
        if is_swapped:
            parameters[2:6] = parameters[4:6] + parameters[2:4]
        # Some optimizers draw a seed, or copy the weights, when they are made.
        self.optimizer = build(self.model, parameters)
        self.recoverables = {"model": self.model, "optimizer": self.optimizer}
        self._dtype = dtype

    def unswap(self):
        """Some optimizers sum, or draw numbers, in the order of their parameters."""
        places = {parameter: place for place, parameter in enumerate(self.model.parameters())}
        for group in getattr(self.optimizer, "param_groups", ()):
            group["params"].sort(key=places.get)

    def train(self, steps):
        """Return the bits of the weights."""
        for step in steps:
            for seed in (torch.manual_seed, random.seed, np.random.seed):
                seed(step)
            getattr(self.optimizer, "train", lambda: None)()
            closure = functools.partial(self._loss, torch.randn(16, 6).to(self._dtype))
            closure()
            self.optimizer.step(closure)
        assert all(p.isfinite().all() for p in self.model.parameters())
        return torch.cat([bits(p) for p in self.model.parameters()]).numpy().tobytes()

    def _loss(self, inputs):
        self.model.zero_grad()
        with torch.enable_grad():
            loss = (self.model(inputs) - 0.5).square().mean()
            loss.backward(create_graph=type(self.optimizer).__name__ in _USE_HESSIAN)
        return loss


def compare(build, folder, dtype, width=8, is_swapped=False, **options):
    """Return the verdicts for a fresh and for a live optimizer."""
    before, after = range(3), range(3, 7)
    plain_folder, own_folder = Path(folder, "plain"), Path(folder, "own")
    try:
        run = Run(build, dtype, width)
        run.train(before)
        saved = PlainCheckpointer(plain_folder, run.recoverables).save_checkpoint()
        uninterrupted = run.train(after)
    except Exception:
        return [UNTRAINABLE] * 2

    def resumed(checkpointer, source, is_live, is_swapped=False):
        try:
            run = Run(build, dtype, width, is_swapped=is_swapped)
            run.train(range(10, 12) if is_live else ())
            assert checkpointer(source, run.recoverables).recover_if_possible()
            if is_swapped:
                run.unswap()
            return run.train(after)
        except Exception as error:
            return error

    run = Run(build, dtype, width)
    run.train(before)
    try:
        lowmem_ckpt.Checkpointer(own_folder, run.recoverables, **options).save_checkpoint()
    except UnwritableError:  # safetensors holds no objects.
        if not options:
            raise
        return [UNTRAINABLE] * 2

    # One that trains copies of the parameters has no names to go by.
    is_swapped = is_swapped and hasattr(run.optimizer, "param_groups")

    def verdict(is_live):
        plain = resumed(PlainCheckpointer, plain_folder, is_live)
        own = resumed(lowmem_ckpt.Checkpointer, own_folder, is_live, is_swapped)
        if is_swapped and isinstance(own, lowmem_ckpt.CheckpointMismatchError):
            return f"{REFUSED}: {own}"
        if isinstance(plain, Exception):
            return BETTER if own == uninterrupted else UNRESUMABLE
        results = {"our load of our file": own}
        if not (options or is_swapped):
            results["our load of its file"] = resumed(
                lowmem_ckpt.Checkpointer, plain_folder, is_live
            )
            results["its load of our file"] = resumed(PlainCheckpointer, own_folder, is_live)
        for what, result in results.items():
            if result not in (uninterrupted, plain):
                cause = repr(result)[:300] if isinstance(result, Exception) else "other bits"
                return f"{WRONG}: {what} gives {cause}"
        return SAME if own != uninterrupted else EXACT if plain == own else BETTER

    with allowing_classes_of(saved.paramfiles["optimizer"]):
        return [verdict(False), verdict(True)]


def allowing_classes_of(path):
    """As a user would, when the first load names them."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    return torch.serialization.safe_globals([(pkgutil.resolve_name(n), n) for n in names])


def main():
    libraries = ["pytorch_optimizer", "torchao.optim", "schedulefree", "prodigyopt"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="optimizers to try, if not all")
    parser.add_argument("--libraries", nargs="+", default=libraries)
    parser.add_argument("--safetensors", action="store_true", help="save in that format")
    parser.add_argument("--reorder", action="store_true", help="resume with two layers swapped")
    parser.add_argument("--verbose", action="store_true", help="print each verdict")
    args = parser.parse_args()
    options = {"format": "safetensors"} if args.safetensors else {}
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.compiler.set_stance("force_eager")
    counts = collections.Counter()
    for library, dtype in itertools.product(args.libraries, (torch.float32, torch.bfloat16)):
        # These quantize the state of a parameter only from 4,096 elements on.
        width = 64 if library.startswith(("torchao", "bitsandbytes")) else 8
        for name, build in optimizers(library).items():
            if args.names and name not in args.names:
                continue
            with tempfile.TemporaryDirectory() as folder:
                verdicts = compare(build, folder, dtype, width, args.reorder, **options)
            for state, verdict in zip(("fresh", "live"), verdicts, strict=True):
                counts[verdict.partition(":")[0]] += 1
                if args.verbose or verdict.startswith(WRONG):
                    print(f"{library}.{name}, {dtype}, {state}: {verdict}", flush=True)
    for verdict, count in counts.most_common():
        print(f"{count:5} {verdict}")
    return bool(counts[WRONG]) or not counts


if __name__ == "__main__":
    sys.exit(main())
