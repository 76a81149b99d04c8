"""Copies of checkpoints in a bucket. `docs/format.md` has the layout, and why it is safe."""
