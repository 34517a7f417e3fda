"""The ways to speed a model up. Each is a node, so what is measured is exactly what Use this puts into the graph."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import nodes
import torch
from comfy.ldm.modules import attention
from comfy.patcher_extension import WrappersMP

from ...compile.comfyui.models.unet import is_unet
from ...compile.comfyui.quantize import has_convertible_weights, is_int8_already
from ..fp16_accumulation import KEY as FP16_KEY


@dataclass(frozen=True, eq=False)
class Lever:
    name: str
    node: str
    """The id of a node that takes a `model` and returns one."""
    inputs: Mapping[str, object] = field(default_factory=dict)
    why_not: Callable[[Any], str | None] = lambda _: None
    """Says why the lever does not suit a model, without running that model."""

    def why_not_for(self, model: Any) -> str | None:
        return self.why_not(model) if self.node in nodes.NODE_CLASS_MAPPINGS else "this ComfyUI does not have it"

    def apply(self, model: Any) -> Any:
        kind = nodes.NODE_CLASS_MAPPINGS[self.node]
        return getattr(kind(), kind.FUNCTION)(model=model, **self.inputs)[0]

    def widgets(self) -> dict[str, object]:
        """As the page names them. A choice that has inputs of its own is given to the node as one dict."""
        found: dict[str, object] = {}
        for name, value in self.inputs.items():
            inner = value if isinstance(value, dict) else {name: value}
            found |= {name if key == name else f"{name}.{key}": each for key, each in inner.items()}
        return found


def _options(model: Any) -> Mapping[str, object]:
    options: Mapping[str, object] = model.model_options.get("transformer_options", {})
    return options


def _against_int8_weights(model: Any) -> str | None:
    if is_int8_already(model):
        return "the model is int8 already"
    if is_unet(model.model.diffusion_model):
        return "the model is a UNet"
    return None if has_convertible_weights(model) else "the model has GGUF or 4-bit weights"


def _against_int8_attention(model: Any) -> str | None:
    if attention.get_attention_function("comfy_kitchen_int8", None) is None:
        return "this card or comfy-kitchen does not have it"
    return "another node has chosen the attention" if "optimized_attention_override" in _options(model) else None


def _against_fp16_accumulation(model: Any) -> str | None:
    if torch.backends.cuda.matmul.allow_fp16_accumulation or model.get_wrappers(WrappersMP.APPLY_MODEL, FP16_KEY):
        return "the workflow or a launch flag has it on already"
    dtype = model.get_model_object("manual_cast_dtype") or model.model_dtype()
    return None if dtype == torch.float16 and model.load_device.type == "cuda" else "it needs an fp16 model on a card"


def _against_a_cache(model: Any) -> str | None:
    return "the workflow has a step cache already" if "easycache" in _options(model) else None


def _easy_cache(threshold: float) -> Lever:
    inputs = {"reuse_threshold": threshold, "start_percent": 0.15, "end_percent": 0.95, "verbose": False}
    return Lever(f"EasyCache {threshold}", "EasyCache", inputs, _against_a_cache)


_SPARSE = {
    "selection": {"selection": "sol-attn", "tau": 1.3},
    "start_percent": 0.2,
    "end_percent": 1.0,
    "min_tokens": 12288,
    "extra_tokens": 256,
    "sink_conditioning": "exact_kv_and_rows",
}
EXACT = Lever("Compile UNet", "QuickstepCompileUNet")
"""The one lever that does not change the picture."""
LEVERS = (
    Lever("int8 weights", "QuickstepQuantizeInt8", why_not=_against_int8_weights),
    Lever("int8 attention", "ModelAttentionBackend", {"attention": "comfy kitchen attention"}, _against_int8_attention),
    _easy_cache(0.2),
    Lever("Sparse attention", "BlockSparseAttention", _SPARSE),
    Lever("fp16 accumulation", "QuickstepFp16Accumulation", why_not=_against_fp16_accumulation),
    _easy_cache(0.1),
    _easy_cache(0.4),
)
"""The others, in the order in which they are tried and are chained. A set-up has at most one lever for each node."""
