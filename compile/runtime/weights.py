"""A twin's weights: the host's, through a binder, and the twin's own copies."""

from collections.abc import Hashable

from ..backends import Backend
from ..modeling.buffers import Buffers
from .binder import Binding, WeightBinder, WeightRequest


class TwinWeights:
    def __init__(self, buffers: Buffers, backend: Backend, usual: WeightBinder, streaming: WeightBinder | None) -> None:
        self._buffers, self._backend, self._usual, self._streaming = buffers, backend, usual, streaming
        self._sizes = {derived: buffers.size(derived) for derived in (False, True)}
        self._allocations = 0
        self._binding = Binding()
        self.binder = usual

    @property
    def is_streaming(self) -> bool:
        return self.binder is self._streaming

    @property
    def can_stream(self) -> bool:
        return self._streaming is not None and not self.is_streaming

    @property
    def held_bytes(self) -> int:
        return 0 if self._buffers.derived is None else self._sizes[self._buffers.derived]

    @property
    def addresses(self) -> Hashable:
        """Equal for as long as a CUDA graph over the weights stays valid."""
        return self._allocations, self._binding.address_epoch

    def bind(self, call: WeightRequest, derived: bool) -> Binding:
        if self._buffers.derived != derived:
            self.binder.reset()
            self._buffers.allocate(derived)
            self._allocations += 1
        try:
            self._binding = binding = self.binder.bind(call)
            self._buffers.recompute(binding.replaced, binding.writable)
            if binding.replaced:
                self._buffers.rejoin(binding.replaced)
                self._backend.weights_changed(binding.version)
        except BaseException:
            self.binder.reset()
            raise
        return binding

    def start_streaming(self) -> None:
        """Until the end of the run."""
        self.free()
        self.binder = self._streaming or self.binder

    def end_run(self) -> None:
        self.binder.release_weights()
        if self.is_streaming:
            self.free()
            self.binder = self._usual

    def free(self) -> None:
        self.binder.reset()
        self._buffers.free()
