"""The drop-in `Brain`."""

from speechbrain import core


class Brain(core.Brain):
    """SpeechBrain's `Brain`."""
