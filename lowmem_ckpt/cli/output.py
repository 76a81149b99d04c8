"""What all commands share: exit statuses, and text that is safe on a terminal."""

import contextlib
import json
import math
import sys
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from lowmem_ckpt.errors import printable
from lowmem_ckpt.tools.position import Position

OK, FINDING, MISUSE = 0, 1, 2


def one_line(text: object) -> str:
    return printable(" ".join(line.strip() for line in str(text).split("\n")))


def warn(text: object) -> None:
    print(f"warning: {one_line(text)}", file=sys.stderr)


@contextlib.contextmanager
def progress(description: str, total: int | None) -> Iterator[Callable[[int], object]]:
    """Yield a function that counts bytes. A bar shows on a terminal, after two seconds."""
    from tqdm import tqdm

    style: dict[str, Any] = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
    with tqdm(desc=description, total=total, delay=2, leave=False, disable=None, **style) as bar:
        yield bar.update


@contextlib.contextmanager
def status_line() -> Iterator[tuple[Callable[[str], object], Callable[[str], object]]]:
    """Yield two functions: one prints a line, and one shows a passing state on a terminal."""
    from tqdm import tqdm

    with tqdm(bar_format="[{elapsed}] {desc}", leave=False, disable=None) as bar:
        yield (lambda line: bar.write(line, file=sys.stderr)), bar.set_description_str


def print_table(
    rows: Iterable[Sequence[object]], right: Container[int] = (), indent: int = 0
) -> None:
    """Align columns, those of `right` to the right. No row is wrapped or cut, so `grep` works."""
    # rich's own tables take a second for a thousand rows.
    from rich.cells import cell_len

    cells = [list(map(one_line, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = (gaps[n] + cell if n in right else cell + gaps[n] for n, cell in enumerate(row))
        print(" " * indent + "  ".join(padded).rstrip())


def print_json(value: object) -> None:
    print(json.dumps(_for_json(value), indent=1, allow_nan=False))


def _for_json(value: Any) -> Any:
    """What JSON has no form of, such as NaN, a date or a path, becomes text."""
    if isinstance(value, dict):
        return {str(key): _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_for_json, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if isinstance(value, int | str | None) else str(value)


def size_text(nbytes: float) -> str:
    """
    >>> size_text(1023), size_text(1536), size_text(5 * 1024**3)
    ('1023 B', '1.5 KiB', '5.0 GiB')
    """
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.{0 if unit == 'B' else 1}f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def time_text(unixtime: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unixtime))
    except (OSError, OverflowError, ValueError):
        return str(unixtime)


def meta_text(meta: Mapping[Any, Any]) -> str:
    """The user's own part of the meta."""
    return ", ".join(
        f"{key}={value:.6g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in meta.items()
        if key not in ("unixtime", "end-of-epoch")
    )


def position_cells(position: Position) -> dict[str, str]:
    """By their labels. What is unknown is empty."""
    formats = {
        "epoch": (position.epoch, "d"),
        "step": (position.step, ",d"),
        "lr": (position.learning_rate, ".3g"),
    }
    return {label: "" if v is None else format(v, spec) for label, (v, spec) in formats.items()}


def position_text(position: Position) -> str:
    """
    >>> position_text(Position(3, None, 1e-4))
    'epoch 3, lr 0.0001'
    """
    return ", ".join(f"{label} {text}" for label, text in position_cells(position).items() if text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
