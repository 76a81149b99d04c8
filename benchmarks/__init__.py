"""Time and memory of lowmem_ckpt beside other loaders. Run `python -m benchmarks --help`."""
