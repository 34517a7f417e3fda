"""Pins the stretch of Dynamic VRAM that holds a set of layers, with one call for all of them.

A pin must not outlast a model call: between calls the host logs a warning for each pinned page.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import comfy.model_management as management

from ...utils.outcome import PageFaultRefused, Unsupported


class Pages:
    def __init__(self, allocations: Sequence[tuple[Any, int, int]]) -> None:
        """Each allocation is a layer's `_v`: its address range, its address and its size."""
        self._range = allocations[0][0]
        if any(each[0] is not self._range for each in allocations):
            raise Unsupported("the model's layers belong to several models")
        self._start = min(start for _, start, _ in allocations)
        self._size = max(start + size for _, start, size in allocations) - self._start
        self._serials: bytes | None = None
        self._pinned = False

    def pin(self) -> bool:
        """Returns whether the pages still hold what they held at the last pin. Raises `PageFaultRefused`."""
        self.unpin()
        signature = self._range.fault(self._start, self._size)
        before, self._serials = self._serials, None if signature is None else bytes(signature)
        if signature is None:
            raise PageFaultRefused
        self._pinned = True
        return before == self._serials

    def holds(self, tensor: Any) -> bool:
        return bool(0 <= tensor.data_ptr() - self._start < self._size)

    def prioritize(self) -> None:
        """After any shortage the host keeps pages off the card until its next run: all of them, if they were pinned."""
        self._range.prioritize()

    def unpin(self) -> None:
        if self._pinned:
            self._pinned = False
            self._range.unpin(self._start, self._size)


@contextmanager
def without_evictions() -> Iterator[None]:
    """Dynamic VRAM takes no page below a range's limit. An allocation that does not fit then simply fails."""
    patchers = (each for each in management.loaded_models() if each is not None and each.is_dynamic())
    ranges = [each for patcher in patchers for each in getattr(patcher.model, "dynamic_vbars", {}).values()]
    for each in ranges:
        each.set_watermark_limit(each.max_size)
    try:
        yield
    finally:
        for each in ranges:
            each.set_watermark_limit(0)
