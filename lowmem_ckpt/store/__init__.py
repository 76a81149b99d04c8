"""Checkpoint folders: meta, listing, atomic publishing and what to keep. No torch at import."""
