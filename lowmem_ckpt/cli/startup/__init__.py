"""`run` puts this folder on `PYTHONPATH`, so nothing else may lie in it."""
