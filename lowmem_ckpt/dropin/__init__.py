"""SpeechBrain's checkpoint interface. Only this layer and `brain` import `speechbrain`."""

# Under `lowmem-ckpt run` this import calls `install()`, which must not find a module half loaded.
import speechbrain  # noqa: F401
