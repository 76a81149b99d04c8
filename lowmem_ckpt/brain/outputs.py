"""Lets go of a batch's outputs before backward, where nothing will look at them."""

import ast
import dis
import functools
import inspect
import textwrap
import types
from typing import Any

_NAME = "on_fit_batch_end"
# With these, code can get at a variable without naming it.
_REFLECTION = {
    *("locals", "vars", "eval", "exec", "breakpoint", "set_trace"),
    *("_getframe", "currentframe", "f_locals", "getargvalues"),
}


class WithoutOutputs:
    """Stands for the Brain in SpeechBrain's `fit_batch`, which then holds None for the outputs.

    So the step itself is that of the installed version. Every method gets the real Brain.
    """

    def __init__(self, brain: Any) -> None:
        vars(self).update(_brain=brain, _outputs=[])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._brain, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._brain, name, value)

    def compute_forward(self, batch: Any, stage: Any) -> None:
        self._outputs.append(self._brain.compute_forward(batch, stage))

    def compute_objectives(self, _: None, batch: Any, stage: Any) -> Any:
        return self._brain.compute_objectives(self._outputs.pop(), batch, stage)


def frees_outputs(brain: Any) -> bool:
    choice = getattr(getattr(brain, "hparams", None), "free_outputs", None)
    choice = brain.free_outputs if choice is None else choice
    if choice is None:
        return _are_outputs_unused(brain)
    if not isinstance(choice, bool):
        raise ValueError(f"free_outputs must be True, False or None, not {choice!r}")
    return choice


def _are_outputs_unused(brain: Any) -> bool:
    """Prove, where that is possible, that `on_fit_batch_end` never looks at `outputs`."""
    hook = getattr(brain, _NAME)
    if not isinstance(hook, types.MethodType):
        return False
    methods = [vars(cls)[_NAME] for cls in type(brain).__mro__ if _NAME in vars(cls)]
    if hook.__func__ is not methods[0]:
        methods.insert(0, hook.__func__)
    for method in methods:
        if not isinstance(method, types.FunctionType):
            return False
        uses, handed_on = _uses(method.__code__)
        if uses != handed_on:
            return False
        if not uses:
            return True
    return False


@functools.lru_cache(maxsize=64)
def _uses(code: types.CodeType) -> tuple[int | None, int]:
    """Count the reads of `outputs`, or give None; and those that only hand it to `super()`."""
    if code.co_argcount < 3 or _REFLECTION.intersection(code.co_names):
        return None, 0
    name = code.co_varnames[2]
    if name in code.co_cellvars:
        return None, 0
    reads = 0
    for instruction in dis.get_instructions(code):
        # From Python 3.13 on, one instruction can load two variables.
        if "LOAD_FAST" in instruction.opname:
            names = instruction.argval
            reads += (names if isinstance(names, tuple) else (names,)).count(name)
    return reads, _handed_to_super(code, name) if reads else 0


def _handed_to_super(code: types.CodeType, name: str) -> int:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return 0
    count = 0
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and ast.unparse(call.func) == f"super().{_NAME}":
            if any(isinstance(argument, ast.Starred) for argument in call.args):
                return 0
            given = [*call.args[1:2], *(k.value for k in call.keywords if k.arg == "outputs")]
            count += sum(isinstance(value, ast.Name) and value.id == name for value in given)
    return count
