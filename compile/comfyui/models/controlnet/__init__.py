"""Attaches Quickstep to a CONTROL_NET, on a copy whose `control_model` is a view with our forward."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from comfy.cldm.cldm import ControlNet
from comfy.controlnet import ControlLora
from comfy.model_management import get_torch_device
from comfy_execution.utils import get_executing_context
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ....runtime.call import Call
from ....runtime.run import NodeState
from ...attention import why_attention_cannot_replay
from ...host import make_call
from ...ui.forecast import forecast
from ...views import real, view
from ..unet.twin import ARCHITECTURE, UNET, UNetTwin
from .control_lora import ControlLoraRegion, lora_part, plain_lora, show_each_model

# Half of what the host expects a UNet to need.
_WORKING_BYTES_PER_LATENT_BYTE = 1300
_ALL_SIGMAS = (999999999.9, 0.0)  # What the host makes of 0 to 100 percent.
_SAME_AT_EVERY_STEP = (
    "input_hint_block",
    *("task_embedding", "transformer_layes", "spatial_ch_projs", "control_add_embedding"),  # A union ControlNet's
)
_ARCHITECTURE = replace(ARCHITECTURE, classes=(ControlNet, *ARCHITECTURE.classes), left_to_host=_SAME_AT_EVERY_STEP)
_CONTROLNET = replace(UNET, twin=_ARCHITECTURE)
_CONTROL_LORA = lora_part(_CONTROLNET, _ARCHITECTURE)


def compile_controlnet(control: Any, node: NodeState) -> Any:
    clone = control.copy()
    module = real(getattr(control, "control_model", None))
    if type(control) is ControlLora:
        _compile_lora(clone, node)
    elif type(module) is not ControlNet or hasattr(control, "control_weights"):
        known = "SD1.5, SD2.1 and SDXL ControlNets and Control-LoRAs"
        node.stay_plain(f"only {known} gain; this is a {type(module or control).__name__}")
    else:
        clone.control_model_wrapped = patcher = control.control_model_wrapped.clone()
        node.expect(forecast(node.settings, patcher.load_device, module))
        clone.control_model = _shown(node, module, partial(Call, module=module, part=_CONTROLNET, patcher=patcher))
    return clone


def _compile_lora(control: Any, node: NodeState) -> None:
    region, weights = ControlLoraRegion.of(control), control.control_weights
    node.expect(forecast(node.settings, get_torch_device(), region.outline))

    def shown(module: Any, unet: Any) -> Any:
        return _shown(node, module, partial(region.begin(module, weights, unet).call, part=_CONTROL_LORA))

    show_each_model(control, node, shown)


def _shown(node: NodeState, module: Any, call_of: Callable[..., Call]) -> Any:
    """`call_of` adds the region to a call's other fields."""
    forward = partial(_forward, node, module, call_of, WeakIdKeyDictionary())
    return view(module, quickstep=node, forward=forward)


def plain_conditioning(conditioning: Any) -> Any:
    """`conditioning` with our compilation taken off its ControlNets.

    To keep the ControlNets that positive and negative share as one, pass both joined, and split them.
    """
    copies: dict[int, Any] = {}

    def plain(control: Any) -> Any:
        if not any(compiled_links(control)):
            return control
        if id(control) not in copies:
            copies[id(control)] = clone = control.copy()
            if type(clone) is ControlLora:
                plain_lora(clone)
            elif _has_our_forward(clone):
                clone.control_model = real(clone.control_model)
                clone.control_model_wrapped = clone.control_model_wrapped.clone()
            clone.set_previous_controlnet(plain(control.previous_controlnet))
        return copies[id(control)]

    return [
        [text, {**extras, "control": plain(extras["control"])} if "control" in extras else extras]
        for text, extras in conditioning
    ]


def compiled_links(control: Any) -> Iterator[Any]:
    """The compiled ControlNets down a chain."""
    while control is not None:
        if _has_our_forward(control):
            yield control
        control = getattr(control, "previous_controlnet", None)


def drop_endless_range(control: Any) -> None:
    """For the run that has just set it. To compare the sigma with one, the host waits for the GPU."""
    if control.timestep_range == _ALL_SIGMAS:
        control.timestep_range = None


def _has_our_forward(control: Any) -> bool:
    return hasattr(getattr(control, "control_model", None), "quickstep")


def _forward(
    node: NodeState, module: Any, call_of: Callable[..., Call], encoded_hints: Any, *args: Any, **inputs: Any
) -> Any:
    node.begin_for(get_executing_context())
    if args or not all(type(inputs.get(name)) is Tensor for name in ("x", "hint", "context")):
        node.stay_plain("the ControlNet is called in a way that only its own code knows")
        return module.forward(*args, **inputs)
    image, hint = inputs["x"], inputs["hint"]
    is_union = module.control_add_embedding is not None
    types = tuple(inputs.get("control_type", ())) if is_union else ()
    if any(each >= module.num_control_type for each in types):
        return module.forward(**inputs)  # Which raises, and names the ControlNet to use.
    encoded = encoded_hints.setdefault(hint, {})  # The host makes a new hint for each run.
    if (use := (types, len(image))) not in encoded:
        encoded[use] = _encode(module, hint, list(types), image)
    call = call_of(
        dtype=image.dtype,
        device=image.device,
        working_bytes=image.nbytes * _WORKING_BYTES_PER_LATENT_BYTE,
        inputs={**inputs, **encoded[use]},
        on_plain=lambda _: module.forward(**inputs),
        on_twin=_on_twin,
        fall_back=partial(module.forward, **inputs),
        admit=lambda _: bool(types),
        why_no_graph=why_attention_cannot_replay(),
    )
    return make_call(call, node)


def _encode(module: Any, hint: Tensor, types: list[int], image: Tensor) -> dict[str, Any]:
    """The twin's inputs that depend on the hint and its type alone. No graph could replay a union's work on them."""
    if types:
        encoded = module.union_controlnet_merge(hint if hint.ndim == 5 else hint[None], types, None, None)
    else:
        encoded = module.input_hint_block(hint, None, None)
    if module.control_add_embedding is None:
        return {"hint": _for_each(image, encoded)}
    embedding = module.control_add_embedding(types, image.dtype, image.device)
    return {"hint": _for_each(image, encoded), "control_type": (), "type_embedding": _for_each(image, embedding)}


def _for_each(batch: Tensor, shared: Tensor) -> Tensor:
    """An ONNX export has one batch size for all its inputs."""
    return shared.expand(len(batch), *shared.shape[1:]).contiguous()


def _on_twin(twin: UNetTwin, inputs: dict[str, Any]) -> Any:
    with twin.one_forward() as module:
        if "type_embedding" in inputs:
            module = view(module, control_add_embedding=lambda *_: inputs["type_embedding"])
        return module.forward(**inputs)
