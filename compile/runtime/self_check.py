"""Compares our result with a reference, on the same inputs."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch

from ..utils.comparing import comparable, disagreement
from ..utils.nested import is_broadcast, items_of, map_tensors, mutable_containers, set_item, tensors_in

CPU = torch.device("cpu")


class InputBackup:
    """Copies of some tensors and of what their containers hold, which can be written back."""

    def __init__(self, inputs: object, device: torch.device | None = None) -> None:
        # A broadcast tensor cannot be written to, by the call either.
        self._tensors = [each for each in tensors_in(inputs) if not is_broadcast(each)]
        self.copies = [each.to(device or each.device, copy=True) for each in self._tensors]
        self._containers = [(each, list(items_of(each) or ())) for each in mutable_containers(inputs)]

    def restore(self) -> None:
        for container, items in self._containers:
            if isinstance(container, list):
                container[:] = [item for _, item in items]
                continue
            if isinstance(container, dict):
                container.clear()
            for key, item in items:
                set_item(container, key, item)
        for tensor, saved in zip(self._tensors, self.copies, strict=True):
            tensor.copy_(saved)


class Verdict(NamedTuple):
    is_blind: bool
    """Whether the reference is empty or not finite, so that a wrong result would not show."""
    fault: str | None = None


def compare(
    ours: Callable[[], object],
    reference: Callable[[], object],
    backup: InputBackup,
    dtype: torch.dtype,
    tolerance: float,
    least_magnitude: float = 0.0,
) -> Verdict:
    """Both may change what `backup` holds, which is as before afterwards.

    Our result may be such a tensor. It then waits on the CPU, since a video's tensors are large.
    """
    try:
        with same_noise():
            actual = ours()
        if backup.copies:
            actual = map_tensors(lambda each: each.to(CPU, copy=True), actual)
        backup.restore()
        with same_noise():
            expected = reference()
        if not comparable(expected):
            return Verdict(is_blind=True)
        return Verdict(False, disagreement(actual, expected, dtype, least_magnitude, tolerance, backup.copies))
    finally:
        backup.restore()


def same_noise() -> AbstractContextManager[None]:
    """Code that draws noise draws the same each time, and leaves that noise for the real call."""
    return torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else [])
