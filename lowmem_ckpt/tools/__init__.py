"""Work on stored checkpoints that needs no live object: one module for each command."""
