"""The signal that a call belongs on the model's own path."""

DOES_NOT_FIT = "the model does not fit in free memory; a smaller size or closing other programs may help"


class Obstacle(Exception):
    """Nothing is broken, but this call cannot be sped up. The message tells the user why."""
