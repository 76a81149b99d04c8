"""Checks the arguments that users write in YAML."""

from collections.abc import Iterable

from lowmem_ckpt.streaming.options import StreamOptions, parse_size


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
