"""Attaches Quickstep to an upscale model, on a copy of spandrel's descriptor. Padding and tiles stay the host's.

The model runs its own code. A tile that a CUDA graph may replay is computed with copies of the weights.
"""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import comfy.model_management as management
from torch import Tensor, nn

from ...backends import Backend, Fused
from ...config.settings import Settings
from ...modeling.deferred import is_deferred, run_deferred
from ...modeling.pieces import Pieces
from ...modeling.toolkit import Toolkit
from ...ops.operations import Operations
from ...ops.triton_support import interpreting
from ...runtime.call import Call, Twin
from ...runtime.guards import Setting
from ...runtime.run import NodeState, Run
from ..host import RULES, make_call
from ..ui.forecast import forecast
from ..ui.prompts import running_job_id
from ..weights.steady import SteadyBinder

_LEAST_SHARE = 3 / 4
"""Of the weights, in the convolutions that we speed up."""
_FEWEST_WEIGHTS = 4_000_000
"""Smaller models, such as Compact and SPAN, save the GPU less time than our Python costs."""
_MOST_PIXELS_FOR_A_GRAPH = 256 * 256
"""The tiles at a picture's edges take less GPU time than Python."""
_MOST_PIXELS_ON_A_LARGE_CARD = 512 * 512
"""Such a card may outrun Python on a full tile too, and can spare the gigabytes that the tile's graph holds."""
_FREE_BYTES_OF_A_LARGE_CARD = 40e9
_BYTES_FOR_AN_OUTPUT_PIXEL = 3 * 64 * 4
"""Three images of 64 channels in fp32."""
_DIM_PICTURE = 0.25
"""Beside black, any rounding would look like a fault."""
_RULES = replace(RULES, homes=(*RULES.homes, "spandrel.", "spandrel_extra_arches."))


def compile_upscale_model(descriptor: Any, node: NodeState) -> Any:
    source = getattr(descriptor, "quickstep_source", descriptor)
    if reason := _why_not_fast(source, node):
        node.stay_plain(reason)
        return source
    node.expect(forecast(node.settings, management.get_torch_device(), source.model, has_back_ends=False))
    clone = copy.copy(source)
    clone.quickstep, clone.quickstep_source = node, source
    clone._call_fn = partial(_upscale, node, source)
    return clone


def _why_not_fast(descriptor: Any, node: NodeState) -> str | None:
    model = getattr(descriptor, "model", None)
    if not isinstance(model, nn.Module) or not callable(getattr(descriptor, "_call_fn", None)):
        return f"only the models of Load Upscale Model are sped up; this is a {type(descriptor).__name__}"
    deferred = sum(each.numel() for each in model.parameters() if is_deferred(each))
    if deferred < _LEAST_SHARE * sum(each.numel() for each in model.parameters()):
        return f"only upscale models made of 3×3 convolutions gain; this is a {type(model).__name__}"
    if deferred < _FEWEST_WEIGHTS:
        return f"so small an upscale model would not gain; this is a {type(model).__name__}"
    if not node.settings.channels_last:
        return "an upscale model gains only with channels_last"
    if management.get_torch_device().type != "cuda" and not interpreting():
        return "an upscale model gains only on a GPU"
    return None


def _upscale(node: NodeState, source: Any, model: nn.Module, image: Tensor) -> object:
    call = None
    with node.error_boundary():
        node.begin_for(running_job_id())
        if node.settings.backend not in ("auto", "fused"):
            node.status.note(f"the {node.settings.backend} back end is not for this model, so fused runs")
        call = _UpscaleCall(
            module=model,
            inputs=image,
            dtype=image.dtype,
            device=image.device,
            patcher=getattr(source, "patcher", source),
            working_bytes=_graph_bytes(image, source.scale),
            least_magnitude=_DIM_PICTURE,
            descriptor=source,
        )
    if call is None:
        return source._call_fn(model, image)
    with Run(expects_its_sizes_again=False) as run, node.within(run):  # Edge tiles differ from picture to picture.
        run.expect_steps(1)
        return make_call(call, node, _RULES)


def _graph_bytes(image: Tensor, scale: int) -> int:
    """Returns 0 for a tile that should get no graph."""
    pixels = image.numel() // image.shape[1]
    if pixels > _MOST_PIXELS_ON_A_LARGE_CARD:
        return 0
    if pixels > _MOST_PIXELS_FOR_A_GRAPH and management.get_free_memory(image.device) < _FREE_BYTES_OF_A_LARGE_CARD:
        return 0
    return pixels * scale**2 * _BYTES_FOR_AN_OUTPUT_PIXEL


class _UpscaleTwin(NamedTuple):
    ops: Operations
    weights: SteadyBinder


@dataclass(frozen=True, kw_only=True)
class _UpscaleCall(Call[_UpscaleTwin, Tensor]):
    runs_at_each_step = False

    descriptor: Any

    def backends(self, settings: Settings) -> list[type[Backend]]:
        return [Fused]

    def build_twin(self, kit: Toolkit) -> Twin[_UpscaleTwin]:
        kit.ops.shapes.has_epilogues = True
        weights = SteadyBinder(self.module, kit.buffers)
        return Twin(_UpscaleTwin(kit.ops, weights), weights)

    def wants_graph(self) -> bool:
        return bool(self.working_bytes)

    def variant(self) -> Sequence[str]:
        """A full tile gets a graph only while memory is free, so its speed is judged once with and once without."""
        return ("graph",) if self.wants_graph() else ()

    def run_twin(self, model: _UpscaleTwin, inputs: Tensor, pieces: Pieces) -> Tensor:
        with model.weights.copies_swapped_in() if pieces.may_be_replayed else nullcontext():
            result: Tensor = run_deferred(model.ops, partial(self.descriptor._call_fn, self.module), inputs.clone())
        return result.contiguous() if inputs.is_contiguous() else result

    def run_reference(self, inputs: Tensor) -> object:
        return self.descriptor._call_fn(self.module, inputs.clone())  # A model may write to its input, as RCAN does.

    def run_host(self) -> object:
        return self.descriptor._call_fn(self.module, self.inputs)

    def follow(self, model: _UpscaleTwin, settings: Sequence[Setting]) -> bool:
        """The model reads its own attributes, which a graph would freeze. SPAN stores new tensors in every call."""
        model.weights.why_no_graph = "the model's settings change between calls"
        return True
