"""The training loop: exact resume, preemption and freeing outputs."""

# Under `lowmem-ckpt run` this import calls `install()`, which must not find a module half loaded.
import speechbrain  # noqa: F401
