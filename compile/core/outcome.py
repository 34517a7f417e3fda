"""The signals that a call belongs on the model's own path."""

import torch

DOES_NOT_FIT = "the model does not fit in free memory; a smaller size or closing other programs may help"


class Obstacle(Exception):
    """Nothing is broken, but this call cannot be sped up. The message tells the user why."""


def is_out_of_memory(error: Exception) -> bool:
    """torch's allocator has a class for it. The driver and the libraries have only words."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error).lower()
