"""What all commands share: exit statuses, and text that is safe on a terminal."""

OK, FINDING, MISUSE = 0, 1, 2


class UsageError(Exception):
    """The command line asks for something that cannot be done."""


def one_line(text: object) -> str:
    """Names come from files, and must not reach a terminal as control codes."""
    joined = " ".join(line.strip() for line in str(text).split("\n"))
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in joined)
