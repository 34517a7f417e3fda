"""Borrows one block's weights from ComfyUI, which may page them in for this call alone."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime.call import Call, WeightBinder
from ...utils.outcome import PageFaultRefused, StaleTwin, Unsupported
from ..compat.dynamic_vram import Pages
from ..compat.recording import RECORDING
from .formats import Opaque, Weight
from .formats.weight import load_once
from .gguf import is_packed
from .transfers import Transfers, is_staying_out

_SMALL = 64 * 1024


class BlockBinder(WeightBinder):
    def __init__(self, block: nn.Module, pairs: Sequence[tuple[Any, Any]], device: torch.device) -> None:
        self._pairs, self._transfers = pairs, Transfers(block, device)
        self._states = [vars(host) for host, _ in pairs]
        self._tables = [state[name] for state in self._states for name in ("_parameters", "_buffers")]
        self._lent: list[tuple[dict[str, Any], str]] = []
        """Where the twin holds each borrowed tensor."""
        self._varying = [pair for pair in pairs if isinstance(pair[1], Weight) and pair[1].loads_itself]
        self._addresses: list[int] = []
        self._copies: dict[int, Tensor] = {}
        self._pages: Pages | None = None
        self._kept: tuple[list[Any], list[Tensor], list[int]] | None = None
        """What the loans were made from, and their addresses, while they can serve the next call too."""

    def bind(self, call: Call) -> tuple[()]:
        if not self._still_holds():
            self.reset()
            self._borrow(call)
        is_steady = self._kept is not None and all(copy.is_replayable(host) for host, copy in self._varying)
        self.why_no_graph = None if is_steady else "its weights are loaded on each call"
        return ()

    def preload(self, call: Call) -> None:
        """An opaque layer loads its own weight, which a page that is to stay on the card does only once."""
        for host, copy in self._pairs:
            if isinstance(copy, Opaque) and "_v" in vars(host) and not is_staying_out(host):
                load_once(host, call.device, call.dtype)

    def unbind(self) -> None:
        self._transfers.end()
        if self._pages is not None:
            self._pages.unpin()
        while self._kept is None and self._lent:
            table, name = self._lent.pop()
            table[name] = None

    def abandon_step(self) -> None:
        self._transfers.release_the_models_queue()

    def release_weights(self) -> None:
        """Views of pages hold no memory, so they are kept from run to run."""
        if self._pages is None:
            self.reset()

    def reset(self) -> None:
        self._kept = None
        self.unbind()
        self._pages = None

    def _still_holds(self) -> bool:
        if self._kept is None:
            return False
        (sources, on_device, addresses), now = self._kept, self._sources()
        if len(sources) != len(now) or not all(map(is_, sources, now)):
            return False
        with suppress(
            PageFaultRefused
        ):  # Other packs also assign to a parameter's `data`, which changes only its address.
            return addresses == [each.data_ptr() for each in on_device] and (self._pages is None or self._pages.pin())
        return False

    def _sources(self) -> list[Any]:
        """The host replaces one of these objects whenever it changes or refills a weight."""
        signatures = map(dict.get, self._states, repeat("_v_signature"))
        patches = (bool(state.get("weight_function") or state.get("bias_function")) for state in self._states)
        return [*signatures, *patches, *chain.from_iterable(map(dict.values, self._tables))]

    def _borrow(self, call: Call) -> None:
        device, transfers, calls_out = call.device, self._transfers, call.journal is not None
        paged = [
            host for host, copy in self._pairs if "_v" in vars(host) and not (calls_out and isinstance(copy, Opaque))
        ]
        transfers.begin(paged)
        for host, copy in self._pairs:
            if not isinstance(copy, Weight):
                self._lend_as_it_is(host, copy, call)
            elif copy.reads(host):
                self._lend(vars(copy), copy.lend(host, partial(transfers.layer, host, call)))
            else:
                raise StaleTwin
        if calls_out and transfers.holds_scratch_memory:
            for table, name in self._lent:
                table[name] = table[name].clone()
            transfers.end_queue()
        # Hooks rewrite weights in place, which a cast copy would miss.
        if not call.patcher.hook_patches and not transfers.is_temporary:
            with suppress(PageFaultRefused):
                self._pages = Pages([host._v for host in paged]) if paged else None
                if self._pages is not None:
                    self._pages.pin()
                sources = self._sources()
                on_device = [each for each in sources if isinstance(each, Tensor) and each.device == device]
                self._kept = (sources, on_device, [each.data_ptr() for each in on_device])
                if self._pages is None:  # Casts of the weights may be among what is kept.
                    RECORDING.end_early()
                else:
                    self._steady_small_tensors(self._pages)
        addresses = [table[name].data_ptr() for table, name in self._lent]
        self.moved |= addresses != self._addresses
        self._addresses = addresses

    def _steady_small_tensors(self, pages: Pages) -> None:
        """The host moves them on every load, which a CUDA graph cannot follow."""
        for index, (table, name) in enumerate(self._lent):
            tensor, own = table[name], self._copies.get(index)
            if pages.holds(tensor) or tensor.numel() > _SMALL:
                continue
            if own is None or (own.shape, own.dtype) != (tensor.shape, tensor.dtype):
                RECORDING.end_early()
                own = self._copies[index] = torch.empty_like(tensor)
            table[name] = own.copy_(tensor)

    def _lend_as_it_is(self, host: Any, copy: nn.Module, call: Call) -> None:
        """Casts happen here, because Triton cannot read fp8 on most cards."""
        parameters = dict(host._parameters)
        if any(map(is_packed, parameters.values())) or any(hasattr(each, "_qdata") for each in parameters.values()):
            raise Unsupported("the model has quantised weights outside its linear layers")
        if hasattr(host, "comfy_cast_weights"):
            lent = zip(("weight", "bias"), self._transfers.layer(host, call, dtype=call.dtype), strict=True)
            parameters |= {name: each for name, each in lent if each is not None}
        if getattr(host, "comfy_cast_weights", False):
            parameters = {name: None if each is None else each.to(call.dtype) for name, each in parameters.items()}
        self._lend(copy._parameters, parameters)
        self._lend(copy._buffers, host._buffers)

    def _lend(self, table: dict[str, Any], tensors: dict[str, Any]) -> None:
        for name, stored in tensors.items():
            tensor = self._transfers.present(stored)
            if tensor is not None and type(tensor) not in (Tensor, nn.Parameter):
                raise Unsupported("the model has weights of an unknown kind")
            # A parameter's type and its `requires_grad` change with a LoRA, and would compile the block again.
            table[name] = tensor if tensor is None or type(tensor) is Tensor else tensor.detach()
            if tensor is not None:
                self._lent.append((table, name))
