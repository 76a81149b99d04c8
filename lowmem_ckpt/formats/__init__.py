"""One file to an index of its tensors."""
