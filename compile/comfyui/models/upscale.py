"""Attaches Quickstep to an upscale model, on a copy of spandrel's descriptor. Padding and tiles stay the host's.

The model runs its own code on its own weights, wherever they lie at the time, so there is nothing to borrow or keep.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.model_management as management
from comfy_execution.utils import get_executing_context
from torch import Tensor, nn

from ...backends import Fused
from ...modeling.deferred import is_deferred, run_deferred
from ...modeling.toolkit import Toolkit
from ...ops.triton_support import interpreting
from ...runtime.call import Call, Part, Twin, WeightBinder
from ...runtime.run import NodeState
from ..host import RULES, runner_of
from ..ui.forecast import forecast

_LEAST_SHARE = 3 / 4
"""Of the weights, in the convolutions that we speed up."""
_FEWEST_WEIGHTS = 4_000_000
"""Smaller models, such as Compact and SPAN, save the GPU less time than our Python costs."""
_DIM_PICTURE = 0.25
"""Beside black, any rounding would look like a fault."""
# SPAN stores new tensors on its layers in every call. No setting can go stale, since the model reads its own.
_RULES = replace(RULES, homes=(*RULES.homes, "spandrel.", "spandrel_extra_arches."), is_setting=lambda *_: False)

Upscale = Callable[[nn.Module, Tensor], Tensor]


def compile_upscale_model(descriptor: Any, node: NodeState) -> Any:
    source = getattr(descriptor, "quickstep_source", descriptor)
    if obstacle := _why_not_fast(source, node):
        node.stay_plain(obstacle)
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


def _upscale(node: NodeState, source: Any, model: nn.Module, image: Tensor) -> Any:
    node.begin_for(get_executing_context())
    if node.settings.backend not in ("auto", "fused"):
        node.status.note(f"the {node.settings.backend} back end is not for this model, so fused runs")
    plain = partial(source._call_fn, model)
    call = Call(
        module=model,
        part=_CONVOLUTIONS,
        dtype=image.dtype,
        device=image.device,
        inputs=image,
        on_plain=lambda image: plain(image.clone()),  # A model may write to its input, as RCAN does.
        on_twin=lambda twin, image: _laid_out_like(image, twin(source._call_fn, model, image.clone())),
        fall_back=partial(plain, image),
        least_magnitude=_DIM_PICTURE,
    )
    owner = getattr(source, "patcher", source)  # Older hosts give it no patcher.
    return runner_of(model, image.device, owner, _RULES)(call, node)


def _laid_out_like(image: Tensor, result: Tensor) -> Tensor:
    return result.contiguous() if image.is_contiguous() else result


def _with_deferred_convolutions(_: Call, kit: Toolkit) -> Twin:
    kit.ops.shapes.has_finishes = True
    return Twin(lambda upscale, model, image: run_deferred(kit.ops, partial(upscale, model), image), WeightBinder())


# A tile keeps the GPU busy, and a graph would hold gigabytes.
_CONVOLUTIONS = Part(_with_deferred_convolutions, compilers=lambda settings, device: [Fused], replays=False)
