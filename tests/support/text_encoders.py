"""ComfyUI's own T5 and language-model encoders, at any size, with random weights or given ones."""

import json
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import comfy.sd
import comfy.sd1_clip
import comfy.utils
import torch
from comfy.text_encoders import lumina2, pixart_t5, wan, z_image
from comfy_kitchen.tensor import TensorWiseINT8Layout

_T5 = {"d_model": 128, "d_ff": 256, "d_kv": 32, "num_heads": 4, "num_layers": 3, "vocab_size": 512}
_LLAMA = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3, "vocab_size": 512}
_LLAMA |= {"num_attention_heads": 2, "num_key_value_heads": 1}
_FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Kind:
    make: Any
    """The host's function from a type and a quantisation to the encoder's class."""
    name: str
    small: dict[str, Any]
    """What differs from the full size."""
    end: tuple[int, ...] = ()


KINDS = {
    "t5": Kind(pixart_t5.pixart_te, "t5xxl", _T5, (1,)),
    "umt5": Kind(wan.te, "umt5xxl", _T5, (1,)),
    "qwen3": Kind(z_image.te, "qwen3_4b", _LLAMA),
    "gemma2": Kind(lumina2.te, "gemma2_2b", _LLAMA),
}
CLIP_L = Kind(lambda *_: comfy.sd1_clip.SD1ClipModel, "clip_l", {})


def random_weights(kind, dtype, config):
    """As a file has them. An empty `config` gives the full size."""
    with torch.device("meta"):
        model = kind.make(dtype, None)(device="meta", model_options={f"{kind.name}_model_config": config})
    generator, weights = torch.Generator().manual_seed(0), {}
    for path, module in getattr(model, kind.name).transformer.named_modules():
        shapes = {name: each.shape for name, each in module._parameters.items() if each is not None}
        if hasattr(module, "in_features"):  # Under Dynamic VRAM it has no weight before it is loaded.
            shapes = {"weight": (module.out_features, module.in_features)}
            has_bias = getattr(module, "comfy_need_lazy_init_bias", module.bias is not None)
            shapes |= {"bias": (module.out_features,)} if has_bias else {}
        elif hasattr(module, "embedding_dim"):
            shapes = {"weight": (module.num_embeddings, module.embedding_dim)}
        for name, shape in shapes.items():
            values = torch.randn(shape, generator=generator)
            values = 1 + values / 10 if len(shape) == 1 else values / shape[1] ** 0.5
            # T5 does not scale its attention, which would otherwise magnify all rounding.
            weights[f"{path}.{name}"] = (values / 8 if path.endswith(".q") else values).to(dtype)
    return weights


def quantised(weights, format_of=lambda layer: "float8_e4m3fn"):
    """With its linear layers in scaled fp8 or int8."""
    result = dict(weights)
    for key, weight in weights.items():
        layer = key.removesuffix(".weight")
        is_linear = weight.ndim == 2 and not layer.endswith(("shared", "embed_tokens", "attention_bias"))
        if is_linear and (name := format_of(layer)):
            scale = weight.float().abs().max() / (127 if name == "int8_tensorwise" else 448)
            values = weight.float() / scale
            result[key] = values.round().to(torch.int8) if name == "int8_tensorwise" else values.to(_FP8)
            result[f"{layer}.weight_scale"] = scale
            result[f"{layer}.comfy_quant"] = torch.tensor([*json.dumps({"format": name}).encode()], dtype=torch.uint8)
    return result


def in_int8(weights):
    """As int8 files have them: with a scale for each output, and with ConvRot where the width allows."""
    result = quantised(weights, lambda _: "int8_tensorwise")
    for layer in (key.removesuffix(".comfy_quant") for key in list(result) if key.endswith(".comfy_quant")):
        weight = weights[f"{layer}.weight"].float()
        how = {"convrot": not layer.endswith("v_proj"), "convrot_groupsize": 64 if weight.shape[1] % 256 else 256}
        result[f"{layer}.weight"], details = TensorWiseINT8Layout.quantize(weight, per_channel=True, **how)
        result[f"{layer}.weight_scale"] = details.scale
        tag = json.dumps({"format": "int8_tensorwise", **how})
        result[f"{layer}.comfy_quant"] = torch.tensor([*tag.encode()], dtype=torch.uint8)
    return result


def load(kind, weights, config, **options):
    """A CLIP without a tokenizer."""
    dtype = next(each.dtype for key, each in weights.items() if key.endswith("norm.weight"))
    encoder = kind.make(dtype, comfy.utils.detect_layer_quantization(weights, ""))
    target = SimpleNamespace(clip=encoder, tokenizer=lambda **_: None, params={})
    options = {f"{kind.name}_model_config": config, **options}
    size = sum(each.numel() for each in weights.values())
    return comfy.sd.CLIP(target, parameters=size, state_dict=[dict(weights)], model_options=options)


def tokens(kind, length, padding=0, seed=0):
    ids = torch.randint(2, 512, (length - len(kind.end),), generator=torch.Generator().manual_seed(seed)).tolist()
    return as_tokens(kind, [*ids, *kind.end, *[0] * padding])


def as_tokens(kind, ids):
    return {kind.name: [[(each, 1.0) for each in ids]]}
