"""The settings of a stream, and checks of the arguments that users write in YAML."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

DEFAULT_BUFFER_SIZE = "32MiB"

_PREFIXES = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
# Beyond this, memory bandwidth is the limit and threads only compete for the GIL.
_MAX_THREADS = 8


def parse_size(size: int | float | str) -> int:
    """Return a positive number of bytes.

    >>> parse_size("32MiB"), parse_size("1.5 kB"), parse_size(4096)
    (33554432, 1500, 4096)
    """
    nbytes = 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        number, prefix, binary = match.groups("")
        nbytes = int(float(number) * (1024 if binary else 1000) ** _PREFIXES[prefix.lower()])
    elif type(size) is int or (isinstance(size, float) and size.is_integer()):
        nbytes = int(size)
    if nbytes <= 0:
        raise ValueError(
            f'buffer_size must be a positive number of bytes or a size like "32MiB", not {size!r}'
        )
    return nbytes


def core_count() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count() -> int:
    """One thread for each core, and at least two to overlap waiting."""
    return max(2, min(core_count(), _MAX_THREADS))


@dataclass(frozen=True)
class StreamOptions:
    buffer_size: int = parse_size(DEFAULT_BUFFER_SIZE)
    verify: bool = True
    # Called with the number of bytes read since the last call.
    on_progress: Callable[[int], object] | None = None
    # Whether a file has to be written from its start to its end.
    in_order: bool = False


def as_list(names: str | Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def require_one_of(name: str, value: object, *choices: object) -> None:
    # `1 == True`, and a typo should not pass for either.
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        *others, last = (f'"{c}"' if isinstance(c, str) else str(c) for c in choices)
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, not {value!r}")


def read_options(buffer_size: int | str, verify: bool | str) -> tuple[StreamOptions, bool]:
    """Return the options of a stream, and whether to verify before loading."""
    require_one_of("verify", verify, True, False, "first")
    return StreamOptions(parse_size(buffer_size), bool(verify)), verify == "first"
