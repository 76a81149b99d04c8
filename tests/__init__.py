"""A package, or the `tests` that SpeechBrain installed before 1.1 would hide this folder."""
