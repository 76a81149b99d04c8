"""The `lowmem-ckpt` command."""
