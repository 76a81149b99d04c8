"""SpeechBrain's interface. No other layer imports `speechbrain`."""

# Under `lowmem-ckpt run` this import calls `install()`, which must not find a module half loaded.
import speechbrain  # noqa: F401
