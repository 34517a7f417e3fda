"""What the Runner needs of the program whose models it runs."""

from contextlib import AbstractContextManager, nullcontext

from ..cache.store import Cache
from .guards import GuardRules


class Host:
    """ComfyUI has a subclass. A diffusers script needs none."""

    def __init__(self, cache: Cache, rules: GuardRules) -> None:
        self.cache, self.rules = cache, rules

    def poll_cancel(self) -> None:
        """Raises if the user has cancelled, and not an `Exception`."""

    def why_no_graph(self) -> str | None:
        return None

    def describe_weights(self, patcher: object) -> str:
        """In words that hold after a restart. Models with equal words are equally fast."""
        return ""

    def report_held(self, held_bytes: int) -> None:
        """Is told how much memory stays held after a run."""

    def without_evictions(self) -> AbstractContextManager[None]:
        """Surrounds a capture. To evict a weight the host waits for the GPU, which would break the capture."""
        return nullcontext()

    def end_recording(self) -> None:
        """A host may record a step's allocations, and replay them. This ends the recording for the rest of the step.

        It comes before work that later steps will not repeat.
        """

    def after_step(self) -> None: ...
