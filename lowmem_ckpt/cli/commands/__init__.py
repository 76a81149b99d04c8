"""Each module is a command: a docstring, `EXAMPLE`, `add_arguments(parser)` and `run(options)`.

All are imported for every command, so each imports torch and the like only inside `run`.
"""
