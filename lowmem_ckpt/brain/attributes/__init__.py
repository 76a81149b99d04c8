"""State that no state dict holds: whatever training has changed is restored, or named."""
