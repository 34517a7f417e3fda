"""Works beside the Comfy Compiler, which records a model's allocations in one step and replays them in the next.

A compiled block that only computes runs inside that recording, as the host's block would. Before we build, check,
capture or keep anything, we end the recording for the rest of the step, and the host begins a new one in the next.
We never pause it: the pause is a flag that cannot be read, so we could not put back the state that we found.
"""

import sys
import threading

import torch

from ...runtime.call import Recording


class _ComfyCompiler(Recording, threading.local):
    """The host keeps one recording for each thread."""

    _was_ended = False

    def end_early(self) -> None:
        """Tensors that the recording has handed out stay valid."""
        prefetch = sys.modules.get("comfy.model_prefetch")
        if prefetch is not None and threading.get_ident() in getattr(prefetch, "MALLOC_GRAPHS", ()):
            prefetch.cleanup_malloc_graph()
            self._was_ended = True

    def after_step(self) -> None:
        """torch would keep the memory of that step's activations, beside the memory of the next recording."""
        if self._was_ended:
            self._was_ended = False
            torch.cuda.empty_cache()


RECORDING = _ComfyCompiler()
