"""Rewrites SpeechBrain 0.5 recipes. It reads them as text, and imports and runs nothing."""
