"""Live objects: checking modules and optimizers against an index, and filling them in place."""
