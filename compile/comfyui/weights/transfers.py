"""Brings one block's weights to the card, on the host's offload streams, so that it overlaps the block before."""

from collections.abc import Hashable, Sequence
from typing import Any

import comfy.model_management as management
import torch
from torch import Tensor, nn

from ..compat.dynamic_vram import Prefetch, cast, has_a_lora, is_fetched, is_in_scratch_memory, is_paged, paged_views
from ..protocols import HostLayer
from .formats.weight import is_patched_on_each_call
from .gguf import as_plain, is_gguf_tensor
from .merged import MergedWeights, WeightAndBias


class Transfers:
    """What it returns is valid until `end`."""

    def __init__(self, block: nn.Module, device: torch.device) -> None:
        self._device, self.prefetch = device, Prefetch(block, device)
        self._stream: torch.cuda.Stream | None = None
        self._uploads: list[Tensor] = []
        """A freed one would go back to the offload stream at once, while the card has yet to read it."""
        self.has_used_scratch = False
        self.is_temporary = False
        """Whether a weight that it has returned since `begin` does not stay on the card."""
        self._merged = MergedWeights(device)
        self._from_ram: dict[HostLayer, WeightAndBias] = {}
        """The uploads of layers that were kept with their LoRAs merged."""
        self._version: Hashable = None
        self._is_fetched_by_the_model = False
        """Such a model has uploaded the unmerged weights already, so merged ones would double the copying."""

    def begin(self, paged: Sequence[HostLayer], version: Hashable) -> None:
        """`version` names the LoRAs in the weights."""
        self._is_fetched_by_the_model |= any(map(is_fetched, paged))
        self._version = None if self._is_fetched_by_the_model else version
        merged = self._merged.usable(paged, self._version)
        paged = [layer for layer in paged if layer not in merged]
        self.has_used_scratch = bool(paged)  # In case the transfer fails half way.
        stream = self.prefetch.open(paged)
        self.is_temporary = self.has_used_scratch = any(map(is_in_scratch_memory, paged))
        if merged:
            self._stream = stream  # To take a second stream would make both wait for the block before.
            uploads = self._upload([each.memory for each in merged.values()])
            self._from_ram = {layer: merged[layer].views_of(each) for layer, each in zip(merged, uploads, strict=True)}

    @property
    def holds_scratch_memory(self) -> bool:
        """Any layer that is loaded meanwhile would overwrite that memory."""
        return self.has_used_scratch and self.prefetch.is_open

    def layer(
        self, layer: HostLayer, model_dtype: torch.dtype, patched: bool = True, **options: object
    ) -> tuple[Any, Tensor | None]:
        """Its weight, and its bias in the model's type. A page's own views are preferred to copies of them."""
        if layer in self._from_ram:
            weight, bias = self._from_ram[layer]
        elif is_paged(layer):
            options = {"bias_dtype": model_dtype, "compute_dtype": model_dtype, **options}
            _, weight, bias, _ = cast(layer, self._device, **options)
            if is_patched_on_each_call(layer):
                self.is_temporary = True
            elif (views := paged_views(layer)) is not None:
                weight, bias = views
            elif has_a_lora(layer):
                self._merged.keep(layer, (weight, bias), self._version)
        else:
            weight, bias = (self._static(layer, name, model_dtype, patched) for name in ("weight", "bias"))
        return weight, None if bias is None else bias.to(model_dtype)

    def present(self, tensor: Any) -> Any:
        """`tensor`, or a copy of it if the static loader has left it off the card."""
        tensor = as_plain(tensor) if is_gguf_tensor(tensor) else tensor
        if tensor is None or tensor.device == self._device:
            return tensor
        return self._upload([tensor])[0]

    def leave_scratch_memory(self) -> None:
        self.prefetch.close()
        if self.has_used_scratch:
            self.has_used_scratch = False
            self.prefetch.forget_used_transfers()

    def end(self) -> None:
        self.leave_scratch_memory()
        if self._stream is not None:  # The copies' memory goes back to this stream.
            self._stream.wait_stream(management.current_stream(self._device))
            self._stream = None
        self._uploads.clear()
        self._from_ram = {}

    def _upload(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Changing streams takes Python longer than a copy does, so all `tensors` share one change."""
        self.is_temporary = True
        self._stream = self._stream or management.get_offload_stream(self._device)
        non_blocking = management.device_supports_non_blocking(self._device)
        with torch.cuda.stream(self._stream):
            copies = [management.cast_to(each, None, self._device, non_blocking=non_blocking) for each in tensors]
        management.sync_stream(self._device, self._stream)
        self._uploads += copies
        return copies

    def _static(self, layer: HostLayer, name: str, dtype: torch.dtype, patched: bool) -> Any:
        tensor = self.present(getattr(layer, name, None))
        if tensor is None or not patched or not (functions := getattr(layer, f"{name}_function", ())):
            return tensor
        self.is_temporary, tensor = True, tensor.to(dtype, copy=True)
        for function in functions:
            tensor = function(tensor)
        return tensor
