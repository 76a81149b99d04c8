"""Time and memory of lowmem_ckpt beside its peers. Run `python -m benchmarks --help`."""
