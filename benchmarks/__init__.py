"""Time and memory of lowmem_ckpt beside its peers. Run `python -m benchmarks --help`."""

from unittest import mock

# Measurements run in forked processes, and CUDA does not survive a fork once it has started.
# Importing SpeechBrain would start it, by asking whether there is a GPU.
with mock.patch("torch.cuda.is_available", return_value=False):
    import speechbrain  # noqa: F401
