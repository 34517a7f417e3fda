"""The one file that knows how Dynamic VRAM pages a layer, and the private fields in which ComfyUI notes that.

| Field of a layer | What it holds |
|---|---|
| `_v` | The layer's place in its model's address range: the range, the address and the size |
| `_v_signature` | Names the pages that last held the weight. None if the host must fill them again. |
| `_v_weight`, `_v_bias` | Views of those pages. The host makes new ones at each refill. |
| `_prefetch` | Is there while the layer is fetched ahead. Without a `signature` the weight lies in scratch memory. |
| `_pins` | The host's copies of the layer in pinned RAM, from which it uploads the layer |
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from typing import Any, NamedTuple

import comfy.model_management as management
import comfy.ops
import torch
from comfy import model_prefetch
from torch import Tensor, nn

from ...utils.outcome import PageFaultRefused, Unsupported
from ..protocols import HostLayer

_ON_ANY_MODULE = frozenset(("comfy_patched_weights", "_v_block", "_v_block_faulted", "_comfy_graph"))
_ON_A_LAYER = re.compile(r"_v$|_v_|_pin|_prefetch|seed_key$|(prev_)?comfy_cast_weights$|\w+_lowvram_function$")
_AT_HOME = {"signature": True, "resident": True}


def is_bookkeeping(module: nn.Module, name: str) -> bool:
    """Whether ComfyUI notes in this attribute how the module is loaded."""
    if name in _ON_ANY_MODULE or name.endswith("_comfy_model_dtype"):
        return True
    return hasattr(module, "comfy_cast_weights") and _ON_A_LAYER.match(name) is not None


def is_paged(layer: object) -> bool:
    return "_v" in vars(layer)


def signatures(states: Iterable[dict[str, object]]) -> Iterator[object]:
    """For the `vars` of each layer, an object that the host replaces when it refills that layer's pages."""
    return map(dict.get, states, repeat("_v_signature"))


def paged_views(layer: object) -> tuple[Tensor, Tensor | None] | None:
    """The layer's weight and bias in their pages. None if the host has not put them there."""
    state = vars(layer)
    is_there = "_v" in state and state.get("_v_signature") is not None and "_v_weight" in state
    return (state["_v_weight"], state["_v_bias"]) if is_there else None


def is_in_scratch_memory(layer: object) -> bool:
    """Whether the layer has been fetched there, for want of a page."""
    return vars(layer).get("_prefetch", _AT_HOME)["signature"] is None


def is_fetched(layer: object) -> bool:
    return "_prefetch" in vars(layer)


def gets_a_page(layer: object) -> bool:
    pages = Pages([layer])
    try:
        pages.pin()
    except PageFaultRefused:
        return False
    pages.unpin()
    return True


def pinned_copy(layer: object) -> Tensor | None:
    """The host drops this tensor when it needs the RAM."""
    return next((each["pin"] for each in vars(layer).get("_pins", {}).values() if "pin" in each), None)


def has_a_lora(layer: object) -> bool:
    return bool(_patched_names(layer))


def adds_a_lora_in_place(layer: object) -> bool:
    """Whether the host writes a LoRA into the fetched weight or bias. It unpacks a quantised weight first."""
    return any(not hasattr(getattr(layer, name), "_qdata") for name in _patched_names(layer))


def _patched_names(layer: object) -> list[str]:
    return [name for name in ("weight", "bias") if vars(layer).get(f"{name}_lowvram_function") is not None]


class Cast(NamedTuple):
    """A layer's weight and bias on the device, with its LoRAs. They are valid until `release`."""

    layer: HostLayer
    weight: Any
    bias: Tensor | None
    transfer: object

    def release(self) -> None:
        comfy.ops.uncast_bias_weight(*self)


def cast(layer: HostLayer, device: torch.device, **types: object) -> Cast:
    """Has the host bring a layer's weight to `device`, as a use of that layer would."""
    return Cast(layer, *comfy.ops.cast_bias_weight(layer, device=device, offloadable=True, **types))


class Prefetch:
    """Fetches one block's layers in one transfer, so that all stay valid even if they do not fit."""

    def __init__(self, block: nn.Module, device: torch.device) -> None:
        self._block, self._device = block, device
        self._queue: list[object] | None = None

    @property
    def is_open(self) -> bool:
        return self._queue is not None

    def open(self, paged: Sequence[Any]) -> torch.cuda.Stream | None:
        """Returns the stream of the transfer. Some models fetch each block before they call it, which leaves none."""
        if layers := [layer for layer in paged if not is_fetched(layer)]:
            missing, options = nn.ModuleList(layers), {"prefetch_dynamic_vbars": True}
            if not (queue := model_prefetch.make_prefetch_queue([missing], self._device, options)):
                raise Unsupported("compiled blocks need ComfyUI's offload streams; remove --disable-async-offload")
            self._queue = queue
            model_prefetch.prefetch_queue_pop(queue, self._device, missing)
            stream: torch.cuda.Stream | None = queue[0][0]  # The host puts the stream before the fetched layers.
            return stream
        return None

    def close(self) -> None:
        queue, self._queue = self._queue, None
        if queue is not None:
            model_prefetch.prefetch_queue_pop(queue, self._device, None)

    def forget_used_transfers(self) -> None:
        """A LoRA is added in place, so the model's own transfer cannot serve the self-check or a fallback too."""
        if used := [each for each in self._block.modules() if not vars(each).get("_prefetch", _AT_HOME)["resident"]]:
            model_prefetch.prefetch_queue_pop([(None, (nn.Module(), used)), None], self._device, None)

    def release_the_models_queue(self) -> None:
        """A model that fetches its own blocks pins each until it asks for the next."""
        layers = set(self._block.modules())
        for queue in model_prefetch.PREFETCH_QUEUES:
            if isinstance(fetched := queue[0], tuple) and not layers.isdisjoint(fetched[1][1]):
                queue[1:] = [None]
                model_prefetch.prefetch_queue_pop(queue, self._device, None)


class Pages:
    """Pins the stretch of Dynamic VRAM that holds some paged layers, with one call for all of them.

    A pin must not outlast a model call: between calls the host logs a warning for each pinned page.
    """

    def __init__(self, layers: Iterable[object]) -> None:
        self._allocations = allocations = _allocations(layers)
        self._range = allocations[0][0]
        if any(each[0] is not self._range for each in allocations):
            raise Unsupported("the model's layers belong to several models")
        self._start = min(start for _, start, _ in allocations)
        self._size = max(start + size for _, start, size in allocations) - self._start
        self._serials: bytes | None = None
        self._pinned = False

    def covers(self, layers: Iterable[object]) -> bool:
        """Whether these are still the layers' places."""
        return _allocations(layers) == self._allocations

    def pin(self) -> bool:
        """Returns whether the pages still hold what they held at the last pin. Raises `PageFaultRefused`."""
        self.unpin()
        signature = self._range.fault(self._start, self._size)
        before, self._serials = self._serials, None if signature is None else bytes(signature)
        if signature is None:
            raise PageFaultRefused
        self._pinned = True
        return before == self._serials

    def holds(self, tensor: Tensor) -> bool:
        return bool(0 <= tensor.data_ptr() - self._start < self._size)

    def prioritize(self) -> None:
        """After any shortage the host keeps pages off the card until its next run: all of them, if they were pinned."""
        self._range.prioritize()

    def unpin(self) -> None:
        if self._pinned:
            self._pinned = False
            self._range.unpin(self._start, self._size)


def _allocations(layers: Iterable[object]) -> list[tuple[Any, int, int]]:
    return [vars(layer)["_v"] for layer in layers]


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
