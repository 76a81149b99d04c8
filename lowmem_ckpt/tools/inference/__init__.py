"""From a run and its inference YAML to a folder that `from_hparams` loads."""
