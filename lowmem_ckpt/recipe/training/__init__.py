"""The parts of `Brain`."""
