"""`load_model`: the files of a model, and the placement of its weights on devices."""
