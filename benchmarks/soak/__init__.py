"""Kills a saving process at random moments. Run `python -m benchmarks.soak --help`."""
