"""Every way to name what is replaced."""

import importlib.util
import re
from pathlib import Path

import pytest

import lowmem_ckpt
from lowmem_ckpt.migrate.names import MOVED, REMOVED, REPLACED

CASES = {
    "whole": """
        - from speechbrain.utils.checkpoints import Checkpointer as C, torch_save  # why
        + from lowmem_ckpt import Checkpointer as C, torch_save  # why
    """,
    "split": """
        - from speechbrain import Brain as B, Stage  # both
        + from speechbrain import Stage  # both
        + from lowmem_ckpt import Brain as B
        from speechbrain.utils.checkpoints import (
        -     Checkpointer,  # the class
        +     # the class
            get_default_hook,
        -     torch_save,
        )
        + from lowmem_ckpt import Checkpointer, torch_save
    """,
    "backslashes": """
        - from speechbrain.core import Stage, \\
        -     Brain
        + from speechbrain.core import Stage
        + from lowmem_ckpt import Brain
    """,
    "long": """
        - from speechbrain.utils.checkpoints import mark_as_loader, mark_as_saver, Checkpoint, \\
        -     register_checkpoint_hooks, average_checkpoints
        + from speechbrain.utils.checkpoints import Checkpoint
        + from lowmem_ckpt import (
        +     mark_as_loader,
        +     mark_as_saver,
        +     register_checkpoint_hooks,
        +     average_checkpoints,
        + )
    """,
    "dotted": """
        '''Uses sb.Brain.'''
        from __future__ import annotations
        import speechbrain as sb
        + import lowmem_ckpt
        - class A(sb.Brain): stage = sb.Stage.TRAIN
        + class A(lowmem_ckpt.Brain): stage = sb.Stage.TRAIN
        - class B(sb.core.Brain): fit = sb.core.Brain.fit
        + class B(lowmem_ckpt.Brain): fit = lowmem_ckpt.Brain.fit
    """,
    "unused": """
        - import os, speechbrain.utils.checkpoints
        + import os
        + import lowmem_ckpt
        - from speechbrain.utils import parameter_transfer as pt
        - import speechbrain.core as core  # for Brain
        + # for Brain
        - speechbrain.utils.checkpoints.Checkpointer, pt.Pretrainer, core.Brain
        + lowmem_ckpt.Checkpointer, lowmem_ckpt.Pretrainer, lowmem_ckpt.Brain
    """,
    "exported": """
        from speechbrain.utils import checkpoints
        + import lowmem_ckpt
        __all__ = ["checkpoints"]
        - checkpoints.Checkpointer
        + lowmem_ckpt.Checkpointer
    """,
    "already imported": """
        - import speechbrain as sb
        import lowmem_ckpt
        - sb.Brain
        + lowmem_ckpt.Brain
    """,
    "imported too late": """
        - import speechbrain as sb
        + import lowmem_ckpt
        - sb.Brain
        + lowmem_ckpt.Brain
        import lowmem_ckpt
    """,
    "local": """
        def one():
        -     import speechbrain as sb
        +     import lowmem_ckpt
        -     return sb.Brain
        +     return lowmem_ckpt.Brain
        def two():
        -     import speechbrain as sb; return sb.Brain, sb.Stage
        +     import speechbrain as sb; import lowmem_ckpt; return lowmem_ckpt.Brain, sb.Stage
    """,
    "a local import would hide the global one": """
        - import speechbrain as sb
        + import lowmem_ckpt
        def make(local):
        -     brain = sb.Brain()
        +     brain = lowmem_ckpt.Brain()
            if local:
        -         from speechbrain.utils import checkpoints
        +         pass
        -     return checkpoints.Checkpointer
        +     return lowmem_ckpt.Checkpointer
    """,
    "optional": """
        try:
            import speechbrain as sb
        +     import lowmem_ckpt
        except ImportError:
            sb = None
        - Base = sb.Brain if sb else object
        + Base = lowmem_ckpt.Brain if sb else object
    """,
    "for type checkers": """
        if TYPE_CHECKING:
            import lowmem_ckpt
        - import speechbrain as sb
        + import lowmem_ckpt
        - sb.Brain
        + lowmem_ckpt.Brain
    """,
    "either of two": """
        try:
            import speechbrain as sb
        except ImportError:
            import my_fork as sb
        sb.Brain <- note: lowmem_ckpt.Brain
    """,
    "star": """
        from speechbrain.utils.checkpoints import *
        + from lowmem_ckpt import Checkpointer, torch_recovery
        def torch_save(): pass
        Checkpointer, torch_save, x.average_checkpoints
        - torch_recovery(a, b, c, "cpu")
        + torch_recovery(a, b, c)
    """,
    "star of modules": """
        from speechbrain.utils import *
        + import lowmem_ckpt
        - checkpoints.Checkpointer
        + lowmem_ckpt.Checkpointer
    """,
    "a variable for the module": """
        import speechbrain as sb
        + import lowmem_ckpt
        module = sb.utils.checkpoints
        - module.Checkpointer
        + lowmem_ckpt.Checkpointer
    """,
    "shadowed, or another's": """
        import speechbrain as sb
        from .speechbrain import Brain
        from fvcore.common.checkpoint import Checkpointer
        def f(sb):
            return sb.Brain, [sb.Brain for sb in x], self.sb.Brain, "sb.Brain"  # sb.Brain
    """,
    "our name is taken": """
        import speechbrain as sb
        lowmem_ckpt = True
        sb.Brain <- todo: hides
    """,
    "global": """
        def start():
            global sb
            import speechbrain as sb
        def make():
            return sb.Brain <- todo: at the top
    """,
    "patches and checks": """
        import speechbrain as sb
        - from speechbrain import Brain
        + from lowmem_ckpt import Brain
        sb.Brain.fit = fit <- note: patches
        sb.utils.checkpoints.torch_save = save <- note: patches
        isinstance(x, (int, sb.Brain))
        isinstance(x, Brain) <- note: SpeechBrain's own Brain
        super(sb.Brain, self).__init__()
        super(Brain, self).__init__() <- note: no longer skips
    """,
    "moved": """
        import speechbrain as sb
        import speechbrain.pretrained <- note: moved to speechbrain.inference
        from speechbrain import pretrained <- note: moved to speechbrain.inference
        from speechbrain.pretrained import * <- note: moved to speechbrain.inference
        from speechbrain.pretrained.fetching import fetch <- note: speechbrain.utils.fetching.fetch
        from speechbrain.lobes.augment import SpecAugment <- note: is gone
        sb.pretrained.VAD.from_hparams() <- note: speechbrain.inference.VAD
        pretrained.VAD, sb.pretrained_models, model.pretrained
    """,
    "from the recipe's own module": """
        from common import sb
        + import lowmem_ckpt
        - class A(sb.Brain): ...
        + class A(lowmem_ckpt.Brain): ...
    """,
    "names in strings": """
        import_module("speechbrain.pretrained") <- note: moved to speechbrain.inference
        patch("speechbrain.core.Brain") <- note: lowmem_ckpt.Brain
        getLogger("speechbrain.core"), print("see speechbrain.pretrained")
    """,
    "YAML in a string": """
        '''c: !new:speechbrain.utils.checkpoints.Checkpointer'''
        overrides = '''
        c: !new:speechbrain.utils.checkpoints.Checkpointer <- note: lowmem_ckpt.Checkpointer
        '''
    """,
}


@pytest.mark.parametrize("name", CASES)
def test_case(check, name):
    check(CASES[name])


def test_a_package_keeps_its_imports(check):
    case = """
        import speechbrain as sb
        + import lowmem_ckpt
        - sb.Brain
        + lowmem_ckpt.Brain
    """
    check(case, "__init__.py")


def is_defined(name):
    """Read SpeechBrain's source, since some of these modules need optional packages."""
    root = Path(importlib.util.find_spec("speechbrain").origin).parent
    path = root.joinpath(*name.split("."))
    if path.is_dir() or path.with_suffix(".py").is_file():
        return True
    files = [path.parent / "__init__.py", path.parent.with_suffix(".py")]
    text = "".join(file.read_text(encoding="utf-8") for file in files if file.is_file())
    return bool(re.search(rf"^(class |def |from .* import )?{path.name}\b", text, re.MULTILINE))


def test_the_tables_match_the_installed_packages():
    assert [name for name in [*MOVED.values(), *REMOVED.values()] if not is_defined(name)] == []
    assert [name for name in REMOVED if is_defined(name)] == []
    assert all(is_defined(name.removeprefix("speechbrain.")) for name in REPLACED)
    assert set(REPLACED.values()) <= set(lowmem_ckpt.__all__)
