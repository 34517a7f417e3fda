"""Runs an ONNX Runtime session on torch's tensors, and has it record and replay its own CUDA graphs."""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ...status.status import summary
from ...utils.outcome import BackendError, is_out_of_memory
from .providers import require_runtime

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, OrtValue

_MOST_GRAPHS = 8
"""A session cannot free one."""
_NO_GRAPH = -1
# Numbers of `onnx.TensorProto`.
_ELEMENT_TYPES = {torch.float32: 1, torch.int32: 6, torch.int64: 7, torch.bool: 9, torch.float16: 10}
_ELEMENT_TYPES |= {torch.float64: 11, torch.bfloat16: 16}


class _Graph(NamedTuple):
    number: int
    inputs: Mapping[str, Tensor]
    outputs: list[Tensor]


class Session:
    """Works on tensors where they lie, or on copies if the provider cannot reach them."""

    def __init__(
        self, open_session: Callable[[bool], "InferenceSession"], memory: torch.device, with_graphs: bool
    ) -> None:
        """`open_session` is told whether graphs are wanted."""
        self._memory = memory
        self.why_no_graph = None if with_graphs else "this provider launches its own work"
        try:
            self._session = open_session(with_graphs)
        except Exception as error:
            if not with_graphs or isinstance(error, BackendError) or is_out_of_memory(error):
                raise
            self._session = open_session(False)
            self.why_no_graph = f"ONNX Runtime cannot record this model ({summary(error)})"
        self._binding = self._session.io_binding()
        self._wanted = {each.name for each in self._session.get_inputs()}
        self._graphs: dict[Hashable, _Graph] = {}
        self._addresses: tuple[int, ...] = ()
        self._weight_copies: list[Tensor] = []
        self.has_weights = self.has_replayed = self.checked = False

    def bind_weights(self, weights: Mapping[str, Tensor], lent: Collection[int]) -> None:
        """Those whose ids are not in `lent` are kept alive here."""
        bound = self._bind(weights)
        self._weight_copies = [each for each in bound if id(each) not in lent]
        self._addresses, self.has_weights = tuple(map(Tensor.data_ptr, bound)), True

    def run(self, inputs: Mapping[str, Tensor], device: torch.device, as_a_graph: bool) -> list[Tensor]:
        key = (self._addresses, *(each.shape for each in inputs.values()))
        graph = self._graphs.get(key) if as_a_graph else None
        self.has_replayed = graph is not None
        if graph is not None:
            return self._replay(graph, inputs)
        results = self._launch(inputs, device)
        if as_a_graph and len(self._graphs) == _MOST_GRAPHS:
            self.why_no_graph = f"ONNX Runtime holds {_MOST_GRAPHS} already, and cannot free one"
        if as_a_graph and self.why_no_graph is None:
            slots = {name: each.new_empty(each.shape) for name, each in inputs.items()}
            self._graphs[key] = _Graph(len(self._graphs) + 1, slots, [each.new_empty(each.shape) for each in results])
            results, self.has_replayed, self.checked = self._replay(self._graphs[key], inputs), True, False
        return results

    def _launch(self, inputs: Mapping[str, Tensor], device: torch.device) -> list[Tensor]:
        copies = self._bind(inputs)
        self._binding.clear_binding_outputs()
        for output in self._session.get_outputs():
            self._binding.bind_output(output.name, self._memory.type, self._memory.index or 0)
        self._run(_NO_GRAPH)
        del copies
        results = [_as_tensor(value).to(device, copy=True) for value in self._binding.get_outputs()]
        self._wait_for_torch()
        return results

    def _replay(self, graph: _Graph, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """The first time, ONNX Runtime records it."""
        for name, slot in graph.inputs.items():
            slot.copy_(inputs[name])
        self._bind(graph.inputs)
        self._binding.clear_binding_outputs()
        for output, slot in zip(self._session.get_outputs(), graph.outputs, strict=True):
            self._binding.bind_output(output.name, *self._described(slot))
        self._run(graph.number)
        return [each.clone() for each in graph.outputs]

    def _run(self, graph_number: int) -> None:
        options = require_runtime().RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(graph_number))
        self._wait_for_torch()
        self._session.run_with_iobinding(self._binding, options)
        self._binding.synchronize_outputs()

    def _bind(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        """Returns what it has bound, which must live as long as it is."""
        bound = {name: each.to(self._memory).contiguous() for name, each in tensors.items() if name in self._wanted}
        for name, tensor in bound.items():
            self._binding.bind_input(name, *self._described(tensor))
        return list(bound.values())

    def _described(self, tensor: Tensor) -> tuple[str, int, int, torch.Size, int]:
        place = self._memory.type, self._memory.index or 0
        return *place, _ELEMENT_TYPES[tensor.dtype], tensor.shape, tensor.data_ptr()

    def _wait_for_torch(self) -> None:
        """ONNX Runtime works on a stream of its own."""
        if self._memory.type == "cuda":
            torch.cuda.current_stream(self._memory).synchronize()


def _as_tensor(value: "OrtValue") -> Tensor:
    return torch.from_numpy(value.numpy()) if value.device_name() == "cpu" else torch.from_dlpack(value)
