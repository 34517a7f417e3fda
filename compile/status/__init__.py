"""What a compiled model is doing, and how that is shown."""
