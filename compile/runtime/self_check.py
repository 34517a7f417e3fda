"""Compares one call of a twin with the host's own."""

from typing import Any

import torch

from ..utils.comparing import comparable, disagreement
from ..utils.nested import fresh_containers, is_broadcast, map_tensors, mutable_containers, tensors_in
from ..utils.outcome import Unchecked
from .call import Call
from .slowdown import timed

_LONGEST_REPEAT_SECONDS = 10.0
_LONGEST_REPEAT_OF_A_LONE_CALL = 2.0


class SavedInputs:
    """Copies of a call's tensors and containers, which can be written back."""

    def __init__(self, inputs: Any, device: torch.device | None = None) -> None:
        # A broadcast tensor cannot be written to, by the call either.
        self._tensors = [each for each in tensors_in(inputs) if not is_broadcast(each)]
        self.copies = [each.to(device or each.device, copy=True) for each in self._tensors]
        self._containers = [(each, each.copy()) for each in mutable_containers(inputs)]

    def restore(self) -> None:
        for container, items in self._containers:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(items)
        for tensor, saved in zip(self._tensors, self.copies, strict=True):
            tensor.copy_(saved)


class SelfCheck:
    def __init__(self, call: Call, is_timed: bool = False) -> None:
        """Makes the host's call. A block's tensors wait on the CPU, since a video's are large."""
        cpu = torch.device("cpu")
        self._call, self.inputs = call, SavedInputs(call.inputs if call.part.in_place else (), cpu)
        self.warm_seconds: float | None = None
        patience = _LONGEST_REPEAT_SECONDS if call.part.replays else _LONGEST_REPEAT_OF_A_LONE_CALL
        try:
            expected, self.seconds = timed(self._plain, call.device) if is_timed else (self._plain(), 0.0)
            is_blind = not comparable(expected)
            self._expected = (
                map_tensors(lambda each: each.to(cpu, copy=True), expected) if self.inputs.copies else expected
            )
            if is_timed and self.seconds < patience:  # The first call loads weights and plans kernels.
                self.inputs.restore()
                self.seconds = self.warm_seconds = timed(self._plain, call.device)[1]
        finally:
            self.inputs.restore()
        if is_blind:
            raise Unchecked

    def _plain(self) -> Any:
        return self._call.on_plain(fresh_containers(self._call.inputs))

    def fault_in(self, result: Any, tolerance: float) -> str | None:
        call = self._call
        return disagreement(result, self._expected, call.dtype, call.least_magnitude, tolerance, self.inputs.copies)
