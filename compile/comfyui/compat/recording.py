"""Works beside the Comfy Compiler, which records a model's allocations in one step and replays them in the next.

A compiled block that only computes runs inside that recording, as the host's block would. Before we build, check,
capture or keep anything, we end the recording for the rest of the step, and the host begins a new one in the next.
We never pause it: the pause is a flag that cannot be read, so we could not put back the state that we found.
"""

import threading

import torch
from comfy import model_prefetch


class Recording(threading.local):
    """The host keeps one recording for each thread."""

    _was_ended = False

    def end_early(self) -> None:
        """Tensors that the recording has handed out stay valid."""
        if threading.get_ident() in getattr(model_prefetch, "MALLOC_GRAPHS", ()):
            model_prefetch.cleanup_malloc_graph()
            self._was_ended = True

    def after_step(self) -> None:
        """torch would keep the memory of that step's activations, beside the memory of the next recording."""
        if self._was_ended:
            self._was_ended = False
            torch.cuda.empty_cache()


RECORDING = Recording()
