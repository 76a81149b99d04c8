"""The training loop: exact resume, preemption and freeing outputs."""

from lowmem_ckpt import supported

supported.TORCH.require()
supported.SPEECHBRAIN.require()

# Under `lowmem-ckpt run` this import calls `install()`, which must not find a module half loaded.
import speechbrain  # noqa: E402, F401
