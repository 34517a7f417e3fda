"""Keeps copies of a model's parameters at steady addresses, for a model that runs its own code in a CUDA graph.

Under Dynamic VRAM, the host uploads the weights of ordinary torch layers anew for each job. A graph over those weights
would have to be captured again in each job, which takes longer than the graph saves.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from ...modeling.buffers import Buffers
from ...modeling.layers import Layer
from ...runtime.binder import Binding, WeightBinder, WeightRequest
from ...utils.outcome import StaleTwin
from ...utils.scoped import attributes
from .resident import Copies


class SteadyBinder(WeightBinder):
    def __init__(self, model: nn.Module, buffers: Buffers) -> None:
        self._modules = list(model.modules())
        self._copies: dict[nn.Module, dict[str, Layer]] = {}
        for module in self._modules:
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                if (parameter.dtype, parameter.device) == (buffers.dtype, buffers.device):
                    self._copies.setdefault(module, {})[name] = layer = Layer(parameter.shape, False, parameter.dtype)
                    buffers.require(layer)
        self._addresses: list[int] = []
        self._address_epoch = 0
        self.why_no_graph: str | None = None

    def bind(self, call: WeightRequest) -> Binding:
        copies = Copies()
        for module, layers in self._copies.items():
            for name, layer in layers.items():
                original = module._parameters.get(name)
                if original is None or _form(original) != _form(layer.stored_weight):
                    raise StaleTwin
                copies.add(layer.stored_weight, original)
        copies.make()
        addresses = [each.data_ptr() for each in self._not_copied()]
        self._address_epoch += addresses != self._addresses
        self._addresses = addresses
        return Binding(address_epoch=self._address_epoch, why_no_graph=self.why_no_graph)

    @contextmanager
    def copies_swapped_in(self) -> Iterator[None]:
        """A model's writes to the copies are lost. So the self-check, which is the first call, runs without them."""
        with ExitStack() as scope:
            for module, layers in self._copies.items():
                copies = {name: nn.Parameter(layer.weight, requires_grad=False) for name, layer in layers.items()}
                scope.enter_context(attributes(module, _parameters=module._parameters | copies))
            yield

    def _not_copied(self) -> Iterator[Tensor]:
        """A model may write to its buffers, so a graph reads those where they lie."""
        for module in self._modules:
            copied = self._copies.get(module, ())
            for table in (module._parameters, module._buffers):
                yield from (each for name, each in table.items() if each is not None and name not in copied)


def _form(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device
