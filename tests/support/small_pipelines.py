"""Small diffusers pipelines with random weights. Needs no ComfyUI, so other environments import it too."""

import json
from pathlib import Path

import diffusers
import torch
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

WIDTH = 32


def unet(**changes):
    config = {
        "sample_size": 8,
        "block_out_channels": (32, 64),
        "layers_per_block": 1,
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "cross_attention_dim": WIDTH,
        "attention_head_dim": 2,
        "norm_num_groups": 8,
    }
    return diffusers.UNet2DConditionModel(**config | changes).eval()


def vae(**changes):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return diffusers.AutoencoderKL(block_out_channels=(16, 32), norm_num_groups=8, **blocks, **changes).eval()


def tokenizer(folder):
    words = ["<|startoftext|>", "<|endoftext|>"]
    words += [letter + end for letter in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")]
    Path(folder, "vocab.json").write_text(json.dumps({word: index for index, word in enumerate(words)}))
    Path(folder, "merges.txt").write_text("#version: 0.2\n")
    return CLIPTokenizer.from_pretrained(str(folder), model_max_length=16)


def _quiet(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def stable_diffusion(folder):
    """Equal weights each time. `folder` takes the tokenizer's files."""
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = CLIPTextModel(CLIPTextConfig(vocab_size=64, bos_token_id=0, eos_token_id=1, pad_token_id=1, **sizes))
    scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
    absent = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    return _quiet(diffusers.StableDiffusionPipeline(vae(), text.eval(), tokenizer(folder), unet(), scheduler, **absent))


def _without_text():
    return dict.fromkeys(("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"))


def sdxl():
    torch.manual_seed(0)
    extra = {"addition_embed_type": "text_time", "addition_time_embed_dim": 8, "use_linear_projection": True}
    model = unet(projection_class_embeddings_input_dim=48 + WIDTH, transformer_layers_per_block=2, **extra)
    parts = {"vae": vae(), "unet": model, "scheduler": diffusers.EulerDiscreteScheduler(), **_without_text()}
    return _quiet(diffusers.StableDiffusionXLPipeline(**parts, add_watermarker=False))


def flux():
    torch.manual_seed(0)
    widths = {"attention_head_dim": 16, "joint_attention_dim": WIDTH, "pooled_projection_dim": WIDTH}
    shape = {"in_channels": 16, "num_layers": 1, "num_single_layers": 4, "num_attention_heads": 2}
    model = diffusers.FluxTransformer2DModel(axes_dims_rope=(4, 4, 8), **shape, **widths).eval()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return _quiet(
        diffusers.FluxPipeline(scheduler=scheduler, vae=vae(shift_factor=0.1), transformer=model, **_without_text())
    )


def picture(pipeline, **changes):
    generator = torch.Generator().manual_seed(1)
    inputs = {"height": 16, "width": 16, "num_inference_steps": 2, "output_type": "pt"}
    if pipeline.tokenizer is None:
        inputs["prompt_embeds"] = torch.randn(1, 5, WIDTH, generator=generator).to(pipeline._execution_device)
        inputs["pooled_prompt_embeds"] = torch.randn(1, WIDTH, generator=generator).to(pipeline._execution_device)
    else:
        inputs["prompt"] = "a cat"
    return pipeline(**inputs | changes, generator=generator).images


def shift_weights(model):
    """In place and without a trace, as fusing a LoRA does."""
    generator = torch.Generator().manual_seed(2)
    for weight in model.parameters():
        weight.data += 0.03 * torch.randn(weight.shape, generator=generator).to(weight.device)


def assert_same(fast, plain, paths, tolerance=1e-4, **changes):
    """`paths` names the parts that must run, each with the one path that it must take."""
    for status in fast.quickstep.values():
        status.begin()
    ours, theirs = picture(fast, **changes), picture(plain, **changes)
    taken = {name: list(status.calls) for name, status in fast.quickstep.items() if status.calls}
    assert taken == {name: [path] for name, path in paths.items()}, [each.line() for each in fast.quickstep.values()]
    assert float((ours - theirs).float().norm() / theirs.float().norm()) < tolerance
    return ours
