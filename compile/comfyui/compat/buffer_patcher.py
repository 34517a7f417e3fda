"""Lets ComfyUI take back the memory that we hold."""

from collections.abc import Callable
from typing import Any, ClassVar

import comfy.model_management as management
import torch
from comfy.model_patcher import ModelPatcher
from torch import nn


class QuickstepBuffers(nn.Module):
    """The name under which ComfyUI logs our memory."""


class BufferPatcher(ModelPatcher):  # type: ignore[misc]
    """Our buffers and graphs, listed as a loaded model so that ComfyUI unloads them like one."""

    _retired: ClassVar[list["BufferPatcher"]] = []

    def __init__(self, device: torch.device, release: Callable[[], None]) -> None:
        BufferPatcher._retired.clear()
        self._release = release
        self._held = 0
        super().__init__(QuickstepBuffers(), device, device)

    def keep(self, held_bytes: int) -> None:
        """Keep `held_bytes` until the next run, unless memory is short even now."""
        self._held = held_bytes
        if held_bytes == 0:
            return
        if any(self is other for other in management.loaded_models()):
            return
        short = management.get_free_memory(self.load_device) < management.minimum_inference_memory()
        if short or management.DISABLE_SMART_MEMORY:
            self._give_up()
        else:
            # A load marks all other models as unused, though a sampler may still be using them.
            in_use = [entry for entry in management.current_loaded_models if entry.currently_used]
            management.load_models_gpu([self])
            for entry in in_use:
                entry.currently_used = True

    def retire(self) -> None:
        """Live on, empty, until the next `BufferPatcher` is made.

        The garbage collector may call this while ComfyUI loops over its loaded models. Dying would
        shorten that list, and fail the job.
        """
        self._held, self._release = 0, lambda: None
        BufferPatcher._retired.append(self)

    def model_size(self) -> int:
        return self._held

    def loaded_size(self) -> int:
        return self._held

    def partially_load(self, *_: Any, **__: Any) -> int:
        return 0

    def partially_unload(self, *_: Any, **__: Any) -> int:
        return self._give_up()

    def detach(self, unpatch_all: bool = True) -> Any:
        if unpatch_all:
            self._give_up()
        return self.model

    def _give_up(self) -> int:
        freed, self._held = self._held, 0
        self._release()
        return freed
