"""Times work on a device."""

import copy
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

Result = TypeVar("Result")


class Stopwatch:
    """Starts when it is made. On a GPU its marks are events in the queue, so nothing waits."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._began = self._ended = self._mark()

    def stop(self) -> None:
        self._ended = self._mark()

    def until(self, later: "Stopwatch") -> "Stopwatch":
        """From this one's start to the end of `later`."""
        span = copy.copy(self)
        span._ended = later._ended
        return span

    def next(self) -> "Stopwatch":
        """A stopwatch that started when this one stopped."""
        following = copy.copy(self)
        following._began = self._ended
        return following

    def wait(self) -> float:
        """The milliseconds, once the device has got that far."""
        began, ended = self._began, self._ended
        if isinstance(began, float) or isinstance(ended, float):
            return (float(ended) - float(began)) * 1000  # type: ignore[arg-type]
        ended.synchronize()
        return float(began.elapsed_time(ended))

    def milliseconds(self, wait: bool) -> float | None:
        """None while the device is still at work, unless we `wait` for the device."""
        return self.wait() if wait or isinstance(self._ended, float) or self._ended.query() else None

    def _mark(self) -> "float | torch.cuda.Event":
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event


class Timing(NamedTuple):
    queueing: float
    """The seconds that Python took to queue the work."""
    waiting: float
    """The seconds that the device took after that."""

    @property
    def seconds(self) -> float:
        return self.queueing + self.waiting

    def waits_for_python(self, least_backlog: float) -> bool:
        """Whether the device had under that share of the time left to work when Python had queued all the work."""
        return self.waiting < least_backlog * self.seconds


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def timed(work: Callable[[], Result], device: torch.device) -> tuple[Result, Timing]:
    """By the clock, from an idle device to an idle device."""
    wait_for(device)
    began = time.perf_counter()
    result = work()
    queued = time.perf_counter()
    wait_for(device)
    return result, Timing(queued - began, time.perf_counter() - queued)
