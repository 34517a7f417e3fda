"""Times work on a device without slowing it."""

import time
from itertools import pairwise

import torch


def finished_at(device: torch.device) -> float:
    """Waits for all work on `device`, and returns the time in seconds."""
    synchronize = getattr(getattr(torch, device.type, None), "synchronize", None)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif synchronize is not None:
        synchronize()
    return time.perf_counter()


class StepClock:
    """On CUDA and ROCm a mark is an event in the GPU's queue, so the CPU keeps running ahead as it does in KSampler."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events: list[torch.cuda.Event] = []
        self._times: list[float] = []

    def mark(self) -> None:
        if self._device.type == "cuda":
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record(torch.cuda.current_stream(self._device))
        else:
            self._times.append(finished_at(self._device))

    def intervals_ms(self) -> list[float]:
        """The time from each mark to the next."""
        if self._events:
            self._events[-1].synchronize()
            return [earlier.elapsed_time(later) for earlier, later in pairwise(self._events)]
        return [(later - earlier) * 1000 for earlier, later in pairwise(self._times)]
