"""Brings one block's weights to the card, on the host's offload streams, so that it overlaps the block before."""

from collections.abc import Sequence
from typing import Any

import comfy.model_management as management
import comfy.ops
import torch
from torch import Tensor, nn

from ...runtime.call import Call
from ...utils.outcome import Unsupported
from .gguf import as_plain, is_gguf_tensor

try:
    from comfy import model_prefetch
except ImportError:
    model_prefetch = None

_AT_HOME = {"signature": True, "resident": True}


class Transfers:
    """What it returns is valid until `end`."""

    def __init__(self, block: nn.Module, device: torch.device) -> None:
        self._block, self._device = block, device
        self._queue: list[Any] | None = None
        self._stream: Any = None
        self._uploads: list[Tensor] = []
        """A freed one would go back to the offload stream at once, while the card has yet to read it."""
        self._has_used_scratch = False
        self.is_temporary = False
        """Whether a weight that it has returned since `begin` does not stay on the card."""

    def begin(self, paged: Sequence[nn.Module]) -> None:
        """Dynamic VRAM's layers come in one transfer, so that all stay valid even if they do not fit.

        Some models fetch each block before they call it, and then nothing is left to do.
        """
        self._has_used_scratch = bool(paged)
        if layers := [layer for layer in paged if "_prefetch" not in vars(layer)]:
            missing, options = nn.ModuleList(layers), {"prefetch_dynamic_vbars": True}
            if not (queue := model_prefetch and model_prefetch.make_prefetch_queue([missing], self._device, options)):
                raise Unsupported("compiled blocks need ComfyUI's offload streams; remove --disable-async-offload")
            self._queue = queue
            model_prefetch.prefetch_queue_pop(queue, self._device, missing)
        self.is_temporary = self._has_used_scratch = any(map(is_staying_out, paged))

    @property
    def holds_scratch_memory(self) -> bool:
        """Any layer that is loaded meanwhile would overwrite it."""
        return self._has_used_scratch and self._queue is not None

    def layer(self, layer: Any, call: Call, patched: bool = True, **options: Any) -> tuple[Any, Tensor | None]:
        """Its weight, and its bias in the model's type. A page's own views are preferred to copies of them."""
        if "_v" in vars(layer):
            options = {"bias_dtype": call.dtype, "compute_dtype": call.dtype, **options}
            weight, bias, _ = comfy.ops.cast_bias_weight(layer, device=self._device, offloadable=True, **options)
            if layer._v_signature is not None and not (layer.weight_function or layer.bias_function):
                weight, bias = layer._v_weight, layer._v_bias
            self.is_temporary |= bool(layer.weight_function or layer.bias_function)
        else:
            weight, bias = (self._static(layer, name, call.dtype, patched) for name in ("weight", "bias"))
        return weight, None if bias is None else bias.to(call.dtype)

    def present(self, tensor: Any) -> Any:
        """`tensor`, or a copy of it if the static loader has left it off the card."""
        tensor = as_plain(tensor) if is_gguf_tensor(tensor) else tensor
        if tensor is None or tensor.device == self._device:
            return tensor
        self.is_temporary = True
        self._stream = self._stream or management.get_offload_stream(self._device)
        non_blocking = management.device_supports_non_blocking(self._device)
        copy = management.cast_to(tensor, None, self._device, non_blocking=non_blocking, stream=self._stream)
        management.sync_stream(self._device, self._stream)
        self._uploads.append(copy)
        return copy

    def end_queue(self) -> None:
        queue, self._queue = self._queue, None
        if queue is not None:
            model_prefetch.prefetch_queue_pop(queue, self._device, None)

    def end(self) -> None:
        self.end_queue()
        if self._stream is not None:  # The copies' memory goes back to this stream.
            self._stream.wait_stream(management.current_stream(self._device))
            self._stream = None
        self._uploads.clear()
        if self._has_used_scratch:
            # A LoRA is added in place, so the model's own transfer cannot serve the self-check or a fallback too.
            self._has_used_scratch = False
            used = [each for each in self._block.modules() if not vars(each).get("_prefetch", _AT_HOME)["resident"]]
            if used:
                model_prefetch.prefetch_queue_pop([(None, (nn.Module(), used)), None], self._device, None)

    def release_the_models_queue(self) -> None:
        """A model that fetches its own blocks pins each until it asks for the next."""
        layers = set(self._block.modules())
        for queue in getattr(model_prefetch, "PREFETCH_QUEUES", ()):
            if isinstance(fetched := queue[0], tuple) and not layers.isdisjoint(fetched[1][1]):
                queue[1:] = [None]
                model_prefetch.prefetch_queue_pop(queue, self._device, None)

    def _static(self, layer: Any, name: str, dtype: torch.dtype, patched: bool) -> Any:
        tensor = self.present(getattr(layer, name, None))
        if tensor is None or not patched or not (functions := getattr(layer, f"{name}_function", ())):
            return tensor
        self.is_temporary, tensor = True, tensor.to(dtype, copy=True)
        for function in functions:
            tensor = function(tensor)
        return tensor


def is_staying_out(layer: Any) -> bool:
    """Whether it has been fetched into scratch memory, for want of a page."""
    return vars(layer).get("_prefetch", _AT_HOME)["signature"] is None
