"""The signal that a call belongs on ComfyUI's own path."""


class Obstacle(Exception):
    """Nothing is broken, but this call cannot be sped up. The message tells the user why."""
