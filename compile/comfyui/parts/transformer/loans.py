"""Borrows one block's weights from ComfyUI, which may page them in for this call alone."""

from collections.abc import Sequence
from contextlib import suppress
from operator import is_
from typing import Any

import comfy.ops
import torch
from torch import Tensor, nn

from ....core.outcome import DoesNotFit, Obstacle, Shortage
from ....runtime.call import Call, Lender
from ...pages import Pages

try:
    from comfy import model_prefetch
except ImportError:
    model_prefetch = None


class BlockLoans(Lender):
    def __init__(self, block: nn.Module, pairs: Sequence[tuple[Any, nn.Module]]) -> None:
        self._block, self._pairs = block, pairs
        self._queue: tuple[Any, torch.device] | None = None
        self._kept: tuple[Pages, list[Any]] | None = None
        """Set while the twin holds views of resident pages, which can serve the next call too."""

    def hold(self, call: Call) -> tuple[()]:
        if not self._still_holds():
            self.forget()
            self._borrow(call.dtype, call.device)
        return ()

    def let_go(self) -> None:
        if self._queue is not None:
            model_prefetch.prefetch_queue_pop(*self._queue, None)
            self._queue = None
        if self._kept is not None:
            self._kept[0].unpin()
            return
        for _, copy in self._pairs:
            copy._parameters.update(dict.fromkeys(copy._parameters))
            copy._buffers.clear()

    def forget(self) -> None:
        self.let_go()
        self._kept = None

    def _still_holds(self) -> bool:
        with suppress(Shortage):
            return self._kept is not None and all(map(is_, self._kept[1], self._sources())) and self._kept[0].pin()
        return False

    def _sources(self) -> list[Any]:
        """The host replaces one of these objects whenever it changes or refills a weight."""
        sources: list[Any] = []
        for host, _ in self._pairs:
            state = vars(host)
            sources += (state.get("_v_signature"), state.get("_v_weight"), *state["_parameters"].values())
            sources += state["_buffers"].values()
        return sources

    def _borrow(self, dtype: torch.dtype, device: torch.device) -> None:
        """Paged weights come in one transfer, so that all stay valid even if they do not fit."""
        paged = [host for host, _ in self._pairs if "_v" in vars(host)]
        if paged:
            options = {"prefetch_dynamic_vbars": True}
            if not (queue := model_prefetch and model_prefetch.make_prefetch_queue([self._block], device, options)):
                raise Obstacle("compiled blocks need ComfyUI's offload streams; remove --disable-async-offload")
            model_prefetch.prefetch_queue_pop(queue, device, self._block)
            self._queue = (queue, device)
        all_views = bool(paged)
        for host, copy in self._pairs:
            tensors = {**host._parameters, **host._buffers}
            if "_v" in vars(host):
                types = {"dtype": dtype, "bias_dtype": dtype}
                weight, bias, _ = comfy.ops.cast_bias_weight(host, device=device, offloadable=True, **types)
                tensors |= {name: lent for name, lent in (("weight", weight), ("bias", bias)) if lent is not None}
                views = weight is vars(host).get("_v_weight") and bias is vars(host).get("_v_bias")
                all_views &= views and host._v_signature is not None
            casts = getattr(host, "comfy_cast_weights", False)
            for name, tensor in tensors.items():
                table = copy._parameters if name in host._parameters else copy._buffers
                table[name] = _usable(tensor, dtype if casts else None, device)
        if all_views:
            with suppress(Shortage):
                pages = Pages([host._v for host in paged])
                pages.pin()
                self._kept = (pages, self._sources())


def _usable(tensor: Any, dtype: torch.dtype | None, device: torch.device) -> Any:
    """Casts happen here, because Triton cannot read fp8 on most cards."""
    if tensor is None:
        return None
    if type(tensor) not in (Tensor, nn.Parameter):
        raise Obstacle("the model has quantised weights")
    if tensor.device != device:
        raise DoesNotFit
    return (tensor if dtype is None else tensor.to(dtype)).detach()
