"""A private copy of one transformer block, which borrows its weights for the length of each call."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import is_
from typing import Any

import comfy.ops
import torch
from torch import Tensor, nn

from ....core.outcome import DOES_NOT_FIT, Obstacle
from ....runtime.watch import is_stock
from ...pages import Pages
from ...twin import bare_copy, layer_class

try:
    from comfy import model_prefetch
except ImportError:
    model_prefetch = None

_OPERATIONS = (comfy.ops.disable_weight_init, comfy.ops.manual_cast)
_LAYER_CLASSES = {kind for operations in _OPERATIONS for kind in vars(operations).values() if isinstance(kind, type)}
_PAGING_STATE = ("_v", "_pin", "_prefetch")


class BlockTwin:
    """Its modules keep the host's classes, without the paging state that a compiler cannot follow."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block
        self._pairs: list[tuple[Any, nn.Module]] = []
        self._kept: tuple[Pages, torch.dtype, list[Any]] | None = None
        """Set while the twin holds views of resident pages, which can serve the next call too."""
        self.module = self._copy(block)

    def _copy(self, module: Any) -> nn.Module:
        kind = layer_class(module)
        is_layer = hasattr(module, "comfy_cast_weights")
        if kind not in _LAYER_CLASSES if is_layer else not is_stock(type(module).forward):
            raise Obstacle(f"the model has a layer that cannot be compiled ({kind.__qualname__})")
        copy = bare_copy(module, self._copy)
        for name in [name for name in vars(copy) if name.startswith(_PAGING_STATE) or "lowvram" in name]:
            del vars(copy)[name]
        if is_layer:
            vars(copy).update(comfy_cast_weights=False, weight_function=[], bias_function=[])
        if module._parameters or module._buffers:
            copy._parameters.update(dict.fromkeys(module._parameters))
            self._pairs.append((module, copy))
        return copy

    @contextmanager
    def borrowed(self, dtype: torch.dtype, device: torch.device) -> Iterator[nn.Module]:
        with ExitStack() as loans:
            loans.callback(self._let_go)
            if not self._still_holds(dtype):
                self._let_go()
                self._kept = None
                self._borrow(dtype, device, loans)
            yield self.module

    def _still_holds(self, dtype: torch.dtype) -> bool:
        if self._kept is None:
            return False
        pages, kept_dtype, sources = self._kept
        try:
            return dtype == kept_dtype and all(map(is_, sources, self._sources())) and pages.pin()
        except Obstacle:
            return False

    def _sources(self) -> list[Any]:
        """The host replaces one of these objects whenever it changes or refills a weight."""
        sources: list[Any] = []
        for host, _ in self._pairs:
            state = vars(host)
            sources += (state.get("_v_signature"), state.get("_v_weight"), *state["_parameters"].values())
            sources += state["_buffers"].values()
        return sources

    def _borrow(self, dtype: torch.dtype, device: torch.device, loans: ExitStack) -> None:
        """Paged weights come in one transfer, so that all stay valid even if they do not fit."""
        paged = [host for host, _ in self._pairs if "_v" in vars(host)]
        if paged:
            loans.enter_context(self._prefetched(device))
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
            pages = Pages([host._v for host in paged])
            pages.pin()
            self._kept = (pages, dtype, self._sources())

    @contextmanager
    def _prefetched(self, device: torch.device) -> Iterator[None]:
        options = {"prefetch_dynamic_vbars": True}
        queue = model_prefetch and model_prefetch.make_prefetch_queue([self._block], device, options)
        if not queue:
            raise Obstacle("compiled blocks need ComfyUI's offload streams; remove --disable-async-offload")
        model_prefetch.prefetch_queue_pop(queue, device, self._block)
        try:
            yield
        finally:
            model_prefetch.prefetch_queue_pop(queue, device, None)

    def _let_go(self) -> None:
        if self._kept is not None:
            self._kept[0].unpin()
            return
        for _, copy in self._pairs:
            copy._parameters.update(dict.fromkeys(copy._parameters))
            copy._buffers.clear()


def _usable(tensor: Any, dtype: torch.dtype | None, device: torch.device) -> Any:
    """Casts happen here, because Triton cannot read fp8 on most cards."""
    if tensor is None:
        return None
    if type(tensor) not in (Tensor, nn.Parameter):
        raise Obstacle("the model has quantised weights")
    if tensor.device != device:
        raise Obstacle(DOES_NOT_FIT)
    return (tensor if dtype is None else tensor.to(dtype)).detach()
