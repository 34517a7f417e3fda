"""Peak memory over a span of time. The GPU's is the driver's figure: torch misses paged weights."""

import threading
from types import TracebackType

import psutil
import torch

GIB = 1024**3
_SECONDS_BETWEEN_LOOKS = 0.01


def gpu_bytes_in_use(device: torch.device) -> int | None:
    """All that is in use on the card, by any program. None if `device` is not a CUDA or ROCm GPU."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return int(total - free)


class PeakMemory:
    """Use in a `with` block, then read `gpu_bytes` and `ram_bytes`. RAM is that of process `pid`."""

    def __init__(self, device: torch.device, pid: int | None = None) -> None:
        self._device = device
        self._process = psutil.Process(pid)
        self._done = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self.gpu_bytes = gpu_bytes_in_use(device)
        self.ram_bytes = 0

    def __enter__(self) -> "PeakMemory":
        self._watcher.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._done.set()
        self._watcher.join()
        if error is None:
            self._look()

    def _watch(self) -> None:
        while not self._done.wait(_SECONDS_BETWEEN_LOOKS):
            self._look()

    def _look(self) -> None:
        self.ram_bytes = max(self.ram_bytes, self._process.memory_info().rss)
        if self.gpu_bytes is not None:
            self.gpu_bytes = max(self.gpu_bytes, gpu_bytes_in_use(self._device) or 0)
