"""The `device` argument of SpeechBrain 0.5.

Beside 0.5 it goes on to the hooks, as it always has. Beside later versions it is ignored with a
warning, and a hook that still requires one gets the device that suits its object.
"""

import contextlib
import enum
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from lowmem_ckpt import cleanup
from lowmem_ckpt.dropin import torch_load, versions
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.streaming.options import StreamOptions

# Frames of these lie between us and the line to edit, as with `run_on_main(load_collected, …)`.
_GO_BETWEENS = {"contextlib", "lowmem_ckpt", "speechbrain", "hyperpyyaml"}
# Python's own record of shown warnings is wiped whenever any library touches the filters.
_warned: set[tuple[str, int, str]] = set()
# What the load that is under way was given, beside 0.5.
_given: ContextVar[Any] = ContextVar("device", default=None)


class _Default(enum.Enum):
    NO_DEVICE = enum.auto()

    def __repr__(self) -> str:
        return "<deprecated>"


# `device=None` has to be deleted too.
NO_DEVICE: Any = _Default.NO_DEVICE


@contextlib.contextmanager
def given(device: object, function: str) -> Iterator[None]:
    """Surrounds the load that a call of `function` makes."""
    warn_if_ignored(device, function)
    with cleanup.always(functools.partial(_given.set, _given.get())):
        if versions.PASSES_DEVICE and device is not NO_DEVICE:
            _given.set(device)
        yield


def passing_on(function: Callable[..., Any], arguments: int) -> Callable[..., Any]:
    """Return `function`, to be called with so many arguments. Beside 0.5, the device follows."""
    if not versions.PASSES_DEVICE:
        return function
    # 0.5 gives it to a transfer hook by name, and to all others by position.
    if arguments != 2 and _accepts(function, *[None] * (arguments + 1)):
        return lambda *args, **kwargs: function(*args, _given.get(), **kwargs)
    if _accepts(function, *[None] * arguments, device=None):
        return functools.partial(function, device=_given.get())
    return function


def for_call(hook: Callable[..., Any], arguments: int) -> Callable[..., Any]:
    """Return `hook`, to be called with so many arguments and no device."""
    return (passing_on if versions.PASSES_DEVICE else _supplying_device)(hook, arguments)


def for_speechbrain(hook: Callable[..., Any], arguments: int) -> Callable[..., Any]:
    """Return `hook` with the signature that the installed SpeechBrain demands."""
    if not versions.PASSES_DEVICE:
        return _supplying_device(hook, arguments)
    if not _accepts(hook, *[None] * arguments) or passing_on(hook, arguments) is not hook:
        return hook
    parameters = list(inspect.signature(hook).parameters.values())
    has_rest = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    kind = inspect.Parameter.KEYWORD_ONLY if has_rest else inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters.append(inspect.Parameter("device", kind, default=None))
    signature = inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))

    @functools.wraps(hook)
    def ignoring_device(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.arguments.pop("device", None)
        return hook(*bound.args, **bound.kwargs)

    vars(ignoring_device)["__signature__"] = signature
    return ignoring_device


def load_as_asked(file: TensorFile) -> Any:
    """Return a small object's state, with its tensors where SpeechBrain would have put them."""
    if versions.PASSES_DEVICE:
        with torch_load.without_code(StreamOptions()):
            return torch_load.load_onto(file, _given.get())
    return file.load(file.index)


def _accepts(function: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind_partial(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


def warn_if_ignored(device: object, function: str) -> None:
    if device is NO_DEVICE or versions.PASSES_DEVICE:
        return
    frame = sys._getframe(1)
    while frame.f_back and _package(frame.f_globals) in _GO_BETWEENS:
        frame = frame.f_back
    _warn_once(
        f"{function}() ignores `device`, which SpeechBrain 1.0 removed. Delete the `device` "
        "argument from this call, or let `lowmem-ckpt migrate` do it.",
        frame.f_code.co_filename,
        frame.f_lineno,
        frame.f_globals,
    )


def _supplying_device(hook: Callable[..., Any], arguments: int) -> Callable[..., Any]:
    """Return `hook`, wrapped if it cannot be called with so many arguments for want of a device."""
    parameter = _device_parameter(hook, arguments)
    if parameter is None:
        return hook
    signature = inspect.signature(hook)
    function = _function_of(hook)
    if function:
        _warn_of_hook(function, parameter.name)
    moves_things = function is not None and "to" in function.__code__.co_names

    @functools.wraps(hook)
    def with_device(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind_partial(*args, **kwargs)
        if parameter.name in bound.arguments:
            return hook(*args, **kwargs)
        obj = next(iter(bound.arguments.values()))
        bound.arguments[parameter.name] = _device_for(obj, moves_things)
        homes = {name: buffer.device for name, buffer in _own_buffers(obj).items()}
        result = hook(*bound.args, **bound.kwargs)
        for name, buffer in _own_buffers(obj).items():
            if buffer.device != homes.get(name, buffer.device):
                setattr(obj, name, buffer.to(homes[name]))
        return result

    others = [other for other in signature.parameters.values() if other != parameter]
    vars(with_device)["__signature__"] = signature.replace(parameters=others)
    return with_device


def _device_parameter(hook: Callable[..., Any], arguments: int) -> inspect.Parameter | None:
    try:
        signature = inspect.signature(hook)
        given = signature.bind_partial(*[None] * arguments).arguments
    except (TypeError, ValueError):
        return None
    missing = [
        parameter
        for name, parameter in signature.parameters.items()
        if name not in given
        and parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    if len(missing) != 1:
        return None
    # A load hook got it by position, after `end_of_epoch`, and so under any name.
    is_fourth = arguments == 3 and missing[0].kind is not inspect.Parameter.KEYWORD_ONLY
    return missing[0] if is_fourth or missing[0].name == "device" else None


def _device_for(obj: object, moves_things: bool) -> torch.device:
    """A hook replaces the tensors in plain attributes, so those have to arrive where they live.

    Parameters, buffers and optimizer state are copied into, which works from the CPU, unless the
    hook goes on with `model.to(device)`.
    """
    if isinstance(obj, torch.optim.Optimizer):
        return torch.device("cpu")
    buffers = set(map(id, _own_buffers(obj).values()))
    held = list(_held_by(obj))
    tensors = [v for v in held if isinstance(v, torch.Tensor)]
    if moves_things:
        for module in (v for v in (obj, *held) if isinstance(v, torch.nn.Module)):
            tensors += [*module.parameters(), *module.buffers()]
    else:
        tensors = [
            t for t in tensors if not (isinstance(t, torch.nn.Parameter) or id(t) in buffers)
        ]
    return next((t.device for t in tensors if not (t.is_cpu or t.is_meta)), torch.device("cpu"))


def _held_by(obj: object) -> Iterator[object]:
    for attribute in getattr(obj, "__dict__", {}).values():
        if isinstance(attribute, dict):
            yield from attribute.values()
        else:
            yield from attribute if isinstance(attribute, list | tuple) else [attribute]


def _own_buffers(obj: object) -> dict[str, torch.Tensor]:
    return dict(obj.named_buffers(recurse=False)) if isinstance(obj, torch.nn.Module) else {}


def _function_of(hook: Any) -> Any:
    """Return the Python function behind a partial, a wrapper or a callable object, if any."""
    while isinstance(hook, functools.partial):
        hook = hook.func
    function = inspect.unwrap(hook)
    if not hasattr(function, "__code__"):
        function = inspect.unwrap(type(hook).__call__)
    return function if hasattr(function, "__code__") else None


def _warn_of_hook(function: Any, parameter: str) -> None:
    _warn_once(
        f"The hook {function.__qualname__} requires `{parameter}`, which SpeechBrain 1.0 no "
        f"longer passes. Delete the `{parameter}` parameter, or let `lowmem-ckpt migrate` do it.",
        function.__code__.co_filename,
        function.__code__.co_firstlineno,
        function.__globals__,
    )


def _warn_once(message: str, file_name: str, line: int, namespace: dict[str, Any]) -> None:
    site = (file_name, line, message)
    if site not in _warned:
        # Unlike a DeprecationWarning, this shows by default in any module.
        warnings.warn_explicit(message, FutureWarning, file_name, line, namespace.get("__name__"))
        _warned.add(site)


def _package(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]
