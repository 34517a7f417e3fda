"""The names and shapes of the weights in real model files. Needs ComfyUI on `sys.path`."""

import importlib
import io
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import comfy.clip_model
import comfy.ops
import sentencepiece
import torch
from comfy.cldm.cldm import ControlNet
from comfy.ldm.flux.model import Flux
from comfy.ldm.hunyuan_video import vae_refiner
from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from comfy.ldm.wan import vae2_2
from comfy.ldm.wan.vae import WanVAE
from comfy.text_encoders import llama, t5

from .texts import SHORT_TEXT

Shapes = dict[str, torch.Size]

_HOST = Path(comfy.ops.__file__).parent
_BARE: dict[str, Any] = {"dtype": torch.float16, "device": "meta", "operations": comfy.ops.disable_weight_init}


def shapes_of(make: Callable[[], torch.nn.Module], prefix: str = "") -> Shapes:
    with torch.device("meta"):
        return {prefix + name: tensor.shape for name, tensor in make().state_dict().items()}


def _unet_config(widths: list[int], depths: list[int], middle: int, context: int, **more: Any) -> dict[str, Any]:
    blocks = more.pop("blocks", 2)
    return {
        "image_size": 32,
        "in_channels": 4,
        "model_channels": 320,
        "num_res_blocks": [blocks] * len(widths),
        "channel_mult": widths,
        "transformer_depth": [depth for depth in depths for _ in range(blocks)],
        "transformer_depth_output": [depth for depth in depths for _ in range(blocks + 1)],
        "transformer_depth_middle": middle,
        "context_dim": context,
        "use_spatial_transformer": True,
        "use_linear_in_transformer": context != 768,
        "num_head_channels": 64,
        "legacy": False,
        **more,
    }


_XL = {"adm_in_channels": 2816, "num_classes": "sequential"}
_REFINER = {"adm_in_channels": 2560, "num_classes": "sequential", "model_channels": 384}
_UNETS = {
    "sd15": _unet_config([1, 2, 4, 4], [1, 1, 1, 0], 1, 768),
    "sd21": _unet_config([1, 2, 4, 4], [1, 1, 1, 0], 1, 1024),
    "sdxl": _unet_config([1, 2, 4], [0, 2, 10], 10, 2048, **_XL),
    "small-sd15": _unet_config([1, 1], [1, 0], 1, 768, blocks=1),
    "small-sd15-inpaint": _unet_config([1, 1], [1, 0], 1, 768, blocks=1, in_channels=9),
    "small-sd21": _unet_config([1, 1], [1, 0], 1, 1024, blocks=1),
    "small-sdxl": _unet_config([1, 1, 1], [0, 1, 2], 2, 2048, **_XL),
    "small-refiner": _unet_config([1, 1, 1, 1], [0, 4, 4, 0], 4, 1280, **_REFINER),
}
_CLIP_L, _CLIP_H, _CLIP_G = "sd1_clip_config.json", "text_encoders/sd2_clip_config.json", "clip_config_bigg.json"
_TEXT_ENCODERS = {
    768: {"cond_stage_model.transformer.": _CLIP_L},
    1024: {"cond_stage_model.model.transformer.": _CLIP_H},
    1280: {"conditioner.embedders.0.model.transformer.": _CLIP_G},
    2048: {"conditioner.embedders.0.transformer.": _CLIP_L, "conditioner.embedders.1.model.transformer.": _CLIP_G},
}


def unet(name: str, prefix: str = "") -> Shapes:
    return shapes_of(lambda: UNetModel(out_channels=4, **json.loads(json.dumps(_UNETS[name])), **_BARE), prefix)


def _flux(width: int, double: int, single: int) -> torch.nn.Module:
    shape = {"hidden_size": width, "num_heads": width // 128, "depth": double, "depth_single_blocks": single}
    sizes = {"in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 4096, "patch_size": 2}
    rope = {"axes_dim": [16, 56, 56], "theta": 10000, "txt_ids_dims": []}
    return Flux(mlp_ratio=4.0, qkv_bias=True, guidance_embed=True, **shape, **sizes, **rope, **_BARE)


def _transformer(module: str, name: str, **config: Any) -> Callable[[], torch.nn.Module]:
    return lambda: getattr(importlib.import_module(f"comfy.ldm.{module}"), name)(**config, **_BARE)


_Z_IMAGE = {
    **{"in_channels": 16, "cap_feat_dim": 2560, "qk_norm": True, "ffn_dim_multiplier": 8 / 3},
    **{"axes_dims": [32, 48, 48], "z_image_modulation": True, "pad_tokens_multiple": 32},
}
_H3 = {"adaln_curve_grid": 64, "time_embed_dim": 16, "token_refiner_num_layers": 1}
_SD3 = {
    **{"input_size": None, "in_channels": 16, "adm_in_channels": 2048, "pos_embed_max_size": 32, "num_patches": 1024},
    "context_embedder_config": {"target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 256}},
}
_TRANSFORMERS: dict[str, Callable[[], torch.nn.Module]] = {
    "flux": partial(_flux, 3072, 19, 38),
    "small-flux": partial(_flux, 256, 2, 2),
    "z-image": _transformer("lumina.model", "NextDiT", dim=3840, n_heads=30, n_layers=30, **_Z_IMAGE),
    "qwen-image": _transformer("qwen_image.model", "QwenImageTransformer2DModel", num_layers=20),
    "krea2": _transformer("krea2.model", "SingleStreamDiT", layers=14),
    "wan14b": _transformer("wan.model", "WanModel", dim=5120, ffn_dim=13824, num_heads=40, num_layers=8),
    "h3": _transformer("minimax.model", "MiniMaxH3Model", num_layers=10, **_H3),
    "ltx2": _transformer("lightricks.av_model", "LTXAVModel", num_layers=12),
    "small-h3": _transformer(
        "minimax.model",
        "MiniMaxH3Model",
        num_layers=5,
        hidden_size=256,
        num_attention_heads=2,
        ffn_hidden_size=512,
        **_H3,
    ),
    "small-krea2": _transformer(
        "krea2.model", "SingleStreamDiT", layers=9, features=768, heads=6, kvheads=2, txtdim=320
    ),
    "small-sd3": _transformer("modules.diffusionmodules.mmdit", "MMDiT", depth=4, **_SD3),
    "small-wan": _transformer("wan.model", "WanModel", dim=256, ffn_dim=512, num_heads=2, num_layers=2),
}


def denoiser(name: str) -> Shapes:
    return shapes_of(_TRANSFORMERS[name]) if name in _TRANSFORMERS else unet(name)


def controlnet(name: str) -> Shapes:
    config = json.loads(json.dumps(_UNETS[name]))
    return shapes_of(lambda: ControlNet(hint_channels=3, **config, **_BARE), "control_model.")


def _autoencoder(latent_channels: int, **more: Any) -> torch.nn.Module:
    config = {
        "double_z": True,
        "z_channels": latent_channels,
        "resolution": 256,
        "in_channels": 3,
        "out_ch": 3,
        "ch": 128,
        "ch_mult": [1, 2, 4, 4],
        "num_res_blocks": 2,
        "attn_resolutions": [],
    }
    autoencoder: torch.nn.Module = AutoencoderKL(ddconfig={**config, **more}, embed_dim=latent_channels)
    return autoencoder


def vae(prefix: str = "", latent_channels: int = 4) -> Shapes:
    shapes = shapes_of(partial(_autoencoder, latent_channels), prefix)
    # Flux's VAE, with 16 channels, has no quantising convolutions.
    return {name: shape for name, shape in shapes.items() if latent_channels == 4 or "quant_conv" not in name}


def _hunyuan15() -> torch.nn.Module:
    widths = {"block_out_channels": [128, 256, 512, 1024, 1024], "in_channels": 3, "out_channels": 3, "z_channels": 32}
    config = {**widths, "num_res_blocks": 2, "ffactor_spatial": 16, "ffactor_temporal": 4}
    return torch.nn.ModuleDict({"encoder": vae_refiner.Encoder(**config), "decoder": vae_refiner.Decoder(**config)})


_WAN: dict[str, Any] = {"dim_mult": [1, 2, 4, 4], "num_res_blocks": 2, "temperal_downsample": [False, True, True]}
_OTHER_VAES: dict[str, Callable[[], torch.nn.Module]] = {
    "wan": partial(WanVAE, dim=96, z_dim=16, **_WAN),
    "small-wan": partial(WanVAE, dim=24, z_dim=16, **_WAN),
    "wan22": partial(vae2_2.WanVAE, dim=160, z_dim=48, **_WAN),
    "hunyuan": partial(_autoencoder, 16, conv3d=True, time_compress=4),
    "hunyuan15": _hunyuan15,
    "ltx": partial(VideoVAE, version=2),
    "h3": lambda: importlib.import_module("comfy.ldm.minimax.vae").MiniMaxH3VideoVAE(),
    "flux2": partial(_autoencoder, 32, batch_norm_latent=True),
}


def any_vae(name: str) -> Shapes:
    return shapes_of(_OTHER_VAES[name]) if name in _OTHER_VAES else vae(latent_channels=16 if name == "flux" else 4)


def checkpoint(name: str) -> Shapes:
    shapes = {**unet(name, "model.diffusion_model."), **vae("first_stage_model.")}
    for prefix, file in _TEXT_ENCODERS[_UNETS[name]["context_dim"]].items():
        config = json.loads((_HOST / file).read_text("utf-8"))
        shapes |= shapes_of(partial(comfy.clip_model.CLIPTextModel, config, **_BARE), prefix)
    return shapes


def text_encoder(name: str) -> Shapes:
    umt5 = json.loads((_HOST / "text_encoders" / "umt5_config_xxl.json").read_text("utf-8"))
    makers: dict[str, Callable[[], torch.nn.Module]] = {
        "umt5": partial(t5.T5, umt5, **_BARE),
        "qwen3-4b": partial(llama.Qwen3_4B, {}, **_BARE),
        "qwen25-7b": partial(llama.Qwen25_7BVLI, {}, **_BARE),
        "gemma3-12b": partial(llama.Gemma3_12B, {}, **_BARE),
        "qwen3vl-32b": lambda: importlib.import_module("comfy.text_encoders.minimax").MiniMaxQwen3VL({}, **_BARE),
    }
    return shapes_of(makers[name])


def tokenizer_of(name: str) -> dict[str, torch.Tensor]:
    """UMT5's and Gemma's files hold their tokenizers. This one knows the words of our prompts."""
    if name not in ("umt5", "gemma3-12b"):
        return {}
    model = io.BytesIO()
    ids: Any = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1 if name == "umt5" else 3}
    words: Any = {"sentence_iterator": iter([SHORT_TEXT]), "model_type": "word", "use_all_vocab": True}
    sentencepiece.SentencePieceTrainer.train(model_writer=model, minloglevel=2, **words, **ids)
    return {"spiece_model": torch.tensor(list(model.getvalue()), dtype=torch.uint8)}


def upscaler(name: str) -> Shapes:
    """It enlarges four times."""
    from spandrel.architectures import ESRGAN

    makers: dict[str, Callable[[], torch.nn.Module]] = {"esrgan": ESRGAN.ESRGAN}
    return {key: tensor.shape for key, tensor in makers[name]().state_dict().items()}


def lora(weights: Shapes, prefix: str = "diffusion_model.", rank: int = 4) -> Shapes:
    """A LoRA on every matrix and convolution in `weights` that lies inside a numbered block."""
    shapes = {}
    for name, shape in weights.items():
        if name.endswith(".weight") and len(shape) in (2, 4) and ("blocks." in name or "layers." in name):
            layer = prefix + name.removesuffix(".weight")
            shapes[f"{layer}.lora_down.weight"] = torch.Size((rank, *shape[1:]))
            shapes[f"{layer}.lora_up.weight"] = torch.Size((shape[0], rank, *[1] * (len(shape) - 2)))
    return shapes


def shapes_for(folder: str, name: str) -> Shapes:
    """The weights of the file that ComfyUI's models `folder` would hold for architecture `name`."""
    makers: dict[str, Callable[[str], Shapes]] = {
        "checkpoints": checkpoint,
        "diffusion_models": denoiser,
        "controlnet": controlnet,
        "loras": lambda name: lora(denoiser(name)),
        "vae": any_vae,
        "text_encoders": text_encoder,
        "upscale_models": upscaler,
    }
    return makers[folder](name)
