"""Attaches Quickstep to a CLIP. Only the stack of layers is ours: tokens and weights stay the host's."""

from functools import partial
from typing import Any

from comfy import clip_model
from comfy_execution.utils import get_executing_context
from torch import Tensor, nn

from ....backends import Backend
from ....runtime.call import Call, Part
from ....runtime.run import NodeState
from ...host import make_call
from ...twin import Architecture
from ...ui.forecast import forecast
from ...views import real, view, with_methods
from .. import text

_ACTIVATIONS_PER_VALUE = 48
_CLASSES = (clip_model.CLIPEncoder, clip_model.CLIPLayer, clip_model.CLIPAttention, clip_model.CLIPMLP)
_CLIP = Part(
    Architecture(_CLASSES, rewrite=lambda twin, kit: twin),
    # At 77 tokens the wait is all Python, which a graph removes. Kernels would never repay a build.
    compilers=lambda settings, device: [Backend],
    functions=((clip_model, "optimized_attention_for_device"),),
)


def compile_clip(clip: Any, node: NodeState) -> Any:
    clone = clip.clone()
    model = clone.cond_stage_model = real(clip.cond_stage_model)
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    stacks = {path: module for path, module in modules if _is_clip(module) or type(module) in text.STACKS}
    if not stacks:
        node.stay_plain("only CLIP, T5 and language models like Llama gain; this text encoder has none of them")
        return clone
    obstacles = [None if _is_clip(stack) else text.why_never_fast(stack) for stack in stacks.values()]
    if all(obstacles):
        node.stay_plain(str(obstacles[0]))
        return clone
    first = [*stacks.values()][obstacles.index(None)]
    node.expect(forecast(node.settings, clone.patcher.load_device, first, has_back_ends=False))
    forwards = {
        path: partial(_forward if _is_clip(stack) else text.forward, node, model, path, clip.patcher)
        for path, stack in stacks.items()
    }
    encode = partial(_encode, node, model, forwards)
    clone.cond_stage_model = view(model, quickstep=node, encode_token_weights=encode)
    return clone


def _is_clip(module: nn.Module) -> bool:
    return isinstance(module, clip_model.CLIPEncoder)


def _encode(node: NodeState, model: Any, forwards: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    node.begin_for(get_executing_context())
    result = with_methods(model, "forward", forwards).encode_token_weights(*args, **kwargs)
    if not node.status.routes:
        node.stay_plain("another node runs the text encoder in its own way")
    return result


def _forward(node: NodeState, model: Any, path: str, patcher: Any, tokens: Tensor, *args: Any, **kwargs: Any) -> Any:
    module = model.get_submodule(path)
    call = Call(
        module=module,
        part=_CLIP,
        patcher=patcher,
        dtype=tokens.dtype,
        device=tokens.device,
        working_bytes=tokens.nbytes * _ACTIVATIONS_PER_VALUE,
        inputs=(tokens, args, kwargs),
        on_plain=partial(_on_a_copy, module),
        on_twin=_on_a_copy,
        fall_back=partial(module.forward, tokens, *args, **kwargs),
    )
    return make_call(call, node)


def _on_a_copy(encoder: Any, inputs: tuple[Tensor, Any, Any]) -> Any:
    """The layers add to their input in place."""
    tokens, args, kwargs = inputs
    return encoder.forward(tokens.clone(), *args, **kwargs)
