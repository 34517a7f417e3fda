"""Borrows one block's weights from ComfyUI, which may page them in for this call alone."""

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime.binder import Binding, WeightBinder, WeightRequest
from ...utils.outcome import PageFaultRefused, StaleTwin, Unsupported
from ..compat.dynamic_vram import Pages, adds_a_lora_in_place, is_in_scratch_memory, is_paged
from ..compat.recording import RECORDING
from ..protocols import HostLayer
from .fingerprint import HostFingerprint, load_version, patcher_of, values_version
from .formats import Opaque, Weight
from .formats.weight import load_once
from .gguf import is_packed, without_gguf_types
from .resident import Copies
from .transfers import Transfers

_SMALL = 64 * 1024


class BlockBinder(WeightBinder):
    def __init__(self, block: nn.Module, pairs: Sequence[tuple[HostLayer, nn.Module]], device: torch.device) -> None:
        """`pairs` has each of the host's modules that holds weights, with the module that stands in for it."""
        self._pairs, self._device, self._transfers = pairs, device, Transfers(block, device)
        self._fingerprint = HostFingerprint([host for host, _ in pairs])
        self._varying = [(host, copy) for host, copy in pairs if isinstance(copy, Weight) and copy.loads_itself]
        self._lent: list[tuple[dict[str, Any], str, Tensor | None]] = []
        """Where the twin holds each borrowed tensor, and the host's tensor that it may be a copy of."""
        self._is_kept = False
        """Whether those tensors can serve the next call too."""
        self._pages: Pages | None = None
        self._copies = Copies()
        self._steady: dict[int, Tensor] = {}
        tables = (each for _, copy in pairs for each in (vars(copy), copy._parameters))
        values = (getattr(value, "handle", value) for table in tables for value in table.values())
        self._constants = {id(value): value for value in values if isinstance(value, Tensor)}
        """The twin's tensors that are not borrowed, such as ConvRot's matrix."""
        self._held: dict[int, Tensor] = {}
        self._addresses: list[int] = []
        self._address_epoch = 0
        self._meets_foreign_code = False

    def bind(self, call: WeightRequest) -> Binding:
        version = load_version(patcher_of(call))
        if is_current := self._is_kept and self._fingerprint.matches(version) and self._keeps_its_pages():
            self._copies.make()
        else:
            self.reset()
            self._borrow(call, can_keep=version is not None)
            self._fingerprint.record(version, self._device if self._is_kept else None)
        self._meets_foreign_code = False
        is_steady = self._is_kept and all(copy.is_replayable(host) for host, copy in self._varying)
        why_no_graph = None if is_steady else "its weights are loaded on each call"
        has_loaded = self._is_kept and not is_current
        return Binding(address_epoch=self._address_epoch, why_no_graph=why_no_graph, has_loaded=has_loaded)

    def own_tensor_ids(self) -> Container[int]:
        if not self._held:
            self._held = self._constants | {id(table[name]): table[name] for table, name, _ in self._lent}
        return self._held

    def is_current(self) -> bool:
        if is_current := self._fingerprint.has_the_same_tensors():
            self._copies.make()
        return is_current

    def preload(self, call: WeightRequest) -> None:
        """An opaque layer loads its own weight, which a page that is to stay on the card does only once."""
        for host, copy in self._pairs:
            if isinstance(copy, Opaque) and is_paged(host) and not is_in_scratch_memory(host):
                load_once(host, call.device, call.dtype)

    def before_foreign_code(self) -> None:
        self._meets_foreign_code = True
        if self._transfers.holds_scratch_memory:
            self.leave_scratch_memory()

    def leave_scratch_memory(self) -> None:
        """Afterwards the host may load any layer, those of this block too."""
        if self._transfers.has_used_scratch:
            for table, name, _ in self._lent:
                table[name] = table[name].clone()
            self._held = {}
        self._transfers.leave_scratch_memory()

    def unbind(self) -> None:
        self._transfers.end()
        if self._pages is not None:
            self._pages.unpin()
        if not self._is_kept:
            for table, name, _ in self._lent:
                table[name] = None
            self._lent, self._held = [], {}
            self._fingerprint.reset()

    def abandon_step(self) -> None:
        self._transfers.prefetch.release_the_models_queue()

    def release_weights(self) -> None:
        """Views of pages hold no memory, so they are kept from run to run."""
        if self._pages is None:
            self.reset()

    def reset(self) -> None:
        self._is_kept = False
        self.unbind()
        self._pages, self._copies = None, Copies()

    def _keeps_its_pages(self) -> bool:
        with suppress(PageFaultRefused):
            return self._pages is None or self._pages.pin()
        return False

    def _borrow(self, call: WeightRequest, can_keep: bool) -> None:
        # An opaque layer would upload its weight a second time, once the transfer has ended for foreign code.
        left_out = Opaque if self._meets_foreign_code else ()
        paged = [host for host, copy in self._pairs if is_paged(host) and not isinstance(copy, left_out)]
        self._transfers.begin(paged, values_version(patcher_of(call)))
        for host, copy in self._pairs:
            if not isinstance(copy, Weight):
                self._lend_as_it_is(host, copy, call.dtype)
            elif copy.reads(host):
                lent = copy.lend(host, partial(self._transfers.layer, host, call.dtype))
                self._lend(vars(copy), lent, copy.originals(host))
            else:
                raise StaleTwin
        opaque = (host for host, copy in self._pairs if isinstance(copy, Opaque))
        if any(is_in_scratch_memory(host) and adds_a_lora_in_place(host) for host in opaque):
            self.leave_scratch_memory()  # A check calls such a layer twice, which would add its LoRA twice.
        if can_keep and not self._transfers.is_temporary:
            with suppress(PageFaultRefused):
                self._keep(Pages(paged) if paged else None)
        addresses = [table[name].data_ptr() for table, name, _ in self._lent]
        self._address_epoch += addresses != self._addresses
        self._addresses = addresses

    def _keep(self, pages: Pages | None) -> None:
        self._pages = pages
        if pages is None:  # Casts of the weights may be among what is kept.
            RECORDING.end_early()
        else:
            pages.pin()
        for index, (table, name, original) in enumerate(self._lent):
            # The host moves small tensors on every load, which a CUDA graph cannot follow.
            if pages is not None and not pages.holds(table[name]) and table[name].numel() <= _SMALL:
                table[name] = self._steady_copy(index, table[name])
            if original is not None and original.device == self._device and _is_a_copy(table[name], original):
                self._copies.add(table[name], original)
        self._is_kept = True

    def _steady_copy(self, index: int, tensor: Tensor) -> Tensor:
        own = self._steady.get(index)
        if own is None or (own.shape, own.dtype) != (tensor.shape, tensor.dtype):
            RECORDING.end_early()
            own = self._steady[index] = torch.empty_like(tensor)
        return own.copy_(tensor)

    def _lend_as_it_is(self, host: HostLayer, copy: nn.Module, dtype: torch.dtype) -> None:
        """Casts happen here, because Triton cannot read fp8 on most cards."""
        parameters: dict[str, Tensor | None] = dict(host._parameters)
        if any(map(is_packed, parameters.values())) or any(hasattr(each, "_qdata") for each in parameters.values()):
            raise Unsupported("the model has quantised weights outside its linear layers")
        if hasattr(host, "comfy_cast_weights"):
            lent = zip(("weight", "bias"), self._transfers.layer(host, dtype, dtype=dtype), strict=True)
            parameters |= {name: each for name, each in lent if each is not None}
        if getattr(host, "comfy_cast_weights", False):
            parameters = {name: None if each is None else each.to(dtype) for name, each in parameters.items()}
        self._lend(copy._parameters, parameters, host._parameters)
        self._lend(copy._buffers, host._buffers, host._buffers)

    def _lend(
        self, table: dict[str, Any], tensors: Mapping[str, Tensor | None], originals: Mapping[str, Tensor | None]
    ) -> None:
        for name, stored in tensors.items():
            tensor = self._transfers.present(stored)
            if tensor is not None and type(tensor) not in (Tensor, nn.Parameter):
                raise Unsupported("the model has weights of an unknown kind")
            # A parameter's type and its `requires_grad` change with a LoRA, and would compile the block again.
            table[name] = tensor if tensor is None or type(tensor) is Tensor else tensor.detach()
            if tensor is not None:
                self._lent.append((table, name, without_gguf_types(originals.get(name))))


def _is_a_copy(tensor: Tensor, original: Tensor) -> bool:
    return tensor.shape == original.shape and tensor.data_ptr() != original.data_ptr()
