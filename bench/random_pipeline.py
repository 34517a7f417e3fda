"""Writes a diffusers folder with SDXL's architecture and random weights."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

WriteWeights = Callable[[Path, dict[str, torch.Size]], None]

_UNET = {
    "sample_size": 128,
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
_VAE = {
    "sample_size": 1024,
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
    "scaling_factor": 0.13025,
}
_SCHEDULE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}


def write_sdxl(folder: Path, host: Path, write: WriteWeights) -> None:
    """The tokenizer, and the settings of the text encoders, are `host`'s."""
    clip_l, clip_g = (
        transformers.CLIPTextConfig.from_json_file(host / "comfy" / name)
        for name in ("sd1_clip_config.json", "clip_config_bigg.json")
    )
    with torch.device("meta"):
        autoencoders = {"unet": diffusers.UNet2DConditionModel(**_UNET), "vae": diffusers.AutoencoderKL(**_VAE)}
        encoders = {
            "text_encoder": transformers.CLIPTextModel(clip_l),
            "text_encoder_2": transformers.CLIPTextModelWithProjection(clip_g),
        }
    models: dict[str, Any] = {**autoencoders, **encoders}
    for name, model in models.items():
        is_text = name in encoders
        (model.config.save_pretrained if is_text else model.save_config)(folder / name)
        file = folder / name / f"{'model' if is_text else 'diffusion_pytorch_model'}.safetensors"
        write(file, {key: tensor.shape for key, tensor in model.state_dict().items()})
    tokenizer = transformers.CLIPTokenizer.from_pretrained(host / "comfy" / "sd1_tokenizer", model_max_length=77)
    tokenizer.save_pretrained(folder / "tokenizer")
    shutil.copytree(folder / "tokenizer", folder / "tokenizer_2")
    scheduler: Any = diffusers.EulerDiscreteScheduler(**_SCHEDULE)
    scheduler.save_config(folder / "scheduler")
    rest = {"tokenizer": tokenizer, "tokenizer_2": tokenizer, "scheduler": scheduler, "add_watermarker": False}
    pipeline: Any = diffusers.StableDiffusionXLPipeline(**models, **rest)
    pipeline.save_config(folder)
