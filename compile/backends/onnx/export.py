"""Writes a model as ONNX with its sizes and its weights as inputs, and bakes weights into such a file."""

import hashlib
import sys
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...modeling.layers import Layer
from ...ops.kernels import reference
from ...utils.nested import fresh_containers, map_tensors, tensors_in
from ..base import Forward

if TYPE_CHECKING:
    from onnxscript import ir

MODEL_FILE = "model.onnx"
_ATTENTION = "com.microsoft::MultiHeadAttention"
# By the number of axes: the batch, then the tokens of a prompt or the sides of an image.
_FREE_AXES = {1: (0,), 2: (0,), 3: (0, 1), 4: (0, 2, 3)}
# A shorter side shrinks to one inside a UNet, and the exporter takes that for a constant.
SHORTEST_FREE_SIDE = 9

_exporting = threading.Lock()
"""torch's exporter keeps its state in globals."""


def named_inputs(inputs: object) -> dict[str, Tensor]:
    return {f"input{index}": tensor for index, tensor in enumerate(tensors_in(inputs))}


def named_weights(layers: Sequence[Layer]) -> dict[str, Tensor]:
    pairs = ((layer.weight, layer.bias) for layer in layers)
    return {f"weight{index}": tensor for index, tensor in enumerate(tensors_in(list(pairs)))}


def refilled(nest: object, tensors: Sequence[object]) -> object:
    """`nest` with `tensors` in place of its own."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), nest)


def free_axes(inputs: object) -> list[tuple[int, ...]]:
    """For each tensor. A tiny picture gets an export for its own size."""
    tensors = tensors_in(inputs)
    side = max((min(tensor.shape[2:]) for tensor in tensors if tensor.ndim == 4), default=0)
    free = _FREE_AXES if side >= SHORTEST_FREE_SIDE else _FREE_AXES | {4: (0,)}
    return [free.get(tensor.ndim, ()) for tensor in tensors]


def form_of(inputs: object) -> str:
    """All of `inputs` that one export depends on: everything but the values and the free sizes."""
    forms = [
        (tensor.dtype, [None if axis in free else size for axis, size in enumerate(tensor.shape)])
        for tensor, free in zip(tensors_in(inputs), free_axes(inputs), strict=True)
    ]
    return repr(refilled(inputs, forms))


class OpTrace(TorchFunctionMode):
    """Lists the torch functions that a forward calls. A host that computes otherwise gives another list."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[tuple[str, list[float | str | bool]]] = []

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        values = (*args, *(kwargs or {}).values())
        constants = [value for value in values if isinstance(value, float | str | bool)]
        self.steps.append((getattr(func, "__name__", ""), constants))
        return func(*args, **(kwargs or {}))


def digest_of_weights(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for weight in weights.values():
        digest.update(weight.detach().cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def attention_as_one_operator(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    """The UNet optimiser needs an opset without attention, and does not recognise the exporter's spelling of it."""
    if not torch.onnx.is_in_onnx_export():
        return reference.attention(query, key, value, heads)
    return torch.onnx.ops.symbolic(
        _ATTENTION, (query, key, value), {"num_heads": heads}, dtype=query.dtype, shape=query.shape, version=1
    )


class _Functional(nn.Module):
    """The layers are not its children, so the exporter finds no weights of its own to store."""

    def __init__(self, forward: Forward, layers: Sequence[Layer], inputs: object) -> None:
        super().__init__()

        def call(tensors: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
            remaining = iter(weights)
            for layer in layers:
                layer.bind(next(remaining), next(remaining) if layer.has_bias else None)
            return tensors_in(forward(refilled(inputs, tensors)))

        self._call = call

    def forward(self, tensors: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
        return self._call(tensors, weights)


def export(forward: Forward, layers: Sequence[Layer], inputs: object, opset: int, folder: Path) -> None:
    """Traced on empty tensors on the CPU, so it takes no GPU memory."""
    tensors, weights = named_inputs(inputs), named_weights(layers)
    free = free_axes(inputs)
    held = [(layer.stored_weight, layer.stored_bias, layer.owned) for layer in layers]
    try:
        with _exporting, torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            examples = (
                [_example(tensor, axes) for tensor, axes in zip(tensors.values(), free, strict=True)],
                [_example(weight, ()) for weight in weights.values()],
            )
            shapes: tuple[object, object] = (
                [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free],
                [{} for _ in weights],
            )
            program = torch.onnx.export(
                _Functional(forward, layers, fresh_containers(inputs)).train(False),
                examples,
                dynamo=True,
                dynamic_shapes=shapes,
                input_names=[*tensors, *weights],
                opset_version=opset,
                verbose=False,
            )
    finally:
        for layer, before in zip(layers, held, strict=True):
            layer.bind(*before)
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # It names our files and modules, by paths that may not be valid UTF-8.
    program.save(folder / MODEL_FILE)


def _example(like: Tensor, free: Sequence[int]) -> Tensor:
    """A batch or a prompt of one would be taken for a constant."""
    shape = [max(size, 2) if axis in free else size for axis, size in enumerate(like.shape)]
    return torch.empty(shape, dtype=like.dtype, device="cpu")


def bake(source: Path, weights: Mapping[str, Tensor], fuse: bool, folder: Path) -> None:
    """Write the export in `source` with `weights` as constants. `fuse` runs ONNX Runtime's UNet optimiser."""
    from onnxscript import ir, optimizer

    model = ir.load(source / MODEL_FILE)
    for value in [value for value in model.graph.inputs if value.name in weights]:
        model.graph.inputs.remove(value)
        value.const_value = ir.tensor(weights[str(value.name)].detach().cpu().contiguous(), name=value.name)
        model.graph.register_initializer(value)
    # The optimiser knows a linear layer by its weight, already transposed.
    optimizer.fold_constants(model, input_size_limit=sys.maxsize, output_size_limit=sys.maxsize)
    optimizer.remove_unused_nodes(model)
    if fuse:
        _widen_group_norms(model.graph)
    file, data = folder / MODEL_FILE, folder / "weights"
    ir.save(model, file, external_data=data.name)
    if fuse:
        from onnxruntime.transformers.optimizer import optimize_model

        fused = optimize_model(str(file), model_type="unet", opt_level=0)
        data.unlink()
        fused.save_model_to_file(str(file), use_external_data_format=True)


def _widen_group_norms(graph: "ir.Graph") -> None:
    """The optimiser reads their gains and biases as fp32, which its GroupNorm takes with an image of any type."""
    from onnxscript import ir

    for norm in [node for node in graph if node.op_type == "InstanceNormalization"]:
        (reshape,) = norm.successors()
        (scale,) = reshape.successors()
        for value in (value for node in (scale, *scale.successors()) for value in node.inputs):
            if value is not None and value.const_value is not None:
                value.const_value = ir.tensor(value.const_value.numpy().astype("float32"), name=value.name)
                value.dtype = ir.DataType.FLOAT
