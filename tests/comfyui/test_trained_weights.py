"""A trained VAE on a photograph, and a trained denoiser. Run with -s to see the figures."""

import json
from pathlib import Path

import comfy.sd
import pytest
import torch
import torch.nn.functional as F
from comfyui_quickstep.compile.diffusers import compile_pipeline
from hosting import ON_GPU, QUICK, compile_part, in_prompt, node, vae_status
from hub import downloaded
from safetensors.torch import load_file

WEIGHTS = "diffusion_pytorch_model.safetensors"


def psnr(actual, expected):
    """In dB, of pictures with values from 0 to 1."""
    return float(-10 * (actual.double() - expected.double()).square().mean().log10())


def photograph(side):
    """NASA's portrait of Eileen Collins, which is in the public domain and comes with scikit-image."""
    pixels = torch.from_numpy(pytest.importorskip("skimage.data").astronaut()) / 255
    return F.interpolate(pixels.movedim(-1, 0)[None], side, mode="area").movedim(1, -1)


@pytest.mark.parametrize(
    ("dtype", "side", "config", "least_likeness"),
    [
        pytest.param(torch.float32, 96, QUICK, 60, id="fp32"),
        pytest.param(torch.float32, 32, "", 60, id="fp32 on all kernels", marks=pytest.mark.slow),
        pytest.param(torch.float16, 512, "", 50, id="fp16", marks=pytest.mark.gpu),
        pytest.param(torch.bfloat16, 512, "", 38, id="bf16", marks=pytest.mark.gpu),
    ],
)
def test_a_photograph_comes_back_as_well_as_through_the_plain_vae(dtype, side, config, least_likeness):
    def there_and_back(vae):
        return node("VAEDecode", vae=vae, samples=node("VAEEncode", vae=vae, pixels=original))

    original, weights = photograph(side), load_file(downloaded("stabilityai/sd-vae-ft-mse", WEIGHTS)[0])
    plain = in_prompt(lambda: comfy.sd.VAE(weights, dtype=dtype))
    fast = compile_part("VAE", config, vae=plain)
    ours, theirs = there_and_back(fast), there_and_back(plain)
    figures = psnr(ours, original), psnr(theirs, original), psnr(ours, theirs)
    print("{}: {:.2f} dB from the photograph, plain {:.2f}; {:.1f} dB from plain".format(dtype, *figures))
    assert set(vae_status(fast).calls) == {"fused"}, vae_status(fast).line()
    assert figures[1] > 12 and figures[0] > figures[1] - 0.05 and figures[2] > least_likeness


def ddim_pictures(dtype, count, steps, speed_up=lambda pipeline: None):
    diffusers = pytest.importorskip("diffusers")
    _, schedule, weights = downloaded("google/ddpm-cifar10-32", "config.json", "scheduler_config.json", WEIGHTS)
    unet = diffusers.UNet2DModel.from_pretrained(Path(weights).parent).to("cuda" if ON_GPU else "cpu", dtype)
    pipeline = diffusers.DDIMPipeline(
        unet, diffusers.DDIMScheduler.from_config(json.loads(Path(schedule).read_bytes()))
    )
    speed_up(pipeline)
    pipeline.scheduler.set_timesteps(steps)
    # The pipeline would draw other noise for each type.
    pictures = torch.randn(count, 3, 32, 32, generator=torch.Generator().manual_seed(0)).to(unet.device)
    with torch.no_grad():
        for timestep in pipeline.scheduler.timesteps:
            predicted = unet(pictures.to(dtype), timestep).sample.float()
            pictures = pipeline.scheduler.step(predicted, timestep, pictures).prev_sample
    return (pictures / 2 + 0.5).clamp(0, 1), getattr(pipeline, "quickstep", {}).get("unet")


def test_a_trained_denoiser_gives_plain_diffusers_pictures(tmp_path):
    ours, status = ddim_pictures(
        torch.float32, 2, 4, lambda each: compile_pipeline(each, config=QUICK, cache_dir=tmp_path)
    )
    assert status.calls == {"fused+graph" if ON_GPU else "fused": 4}, status.line()
    assert psnr(ours, ddim_pictures(torch.float32, 2, 4)[0]) > (45 if ON_GPU else 80) and ours.std() > 0.05


@pytest.mark.gpu
def test_in_fp16_it_is_as_near_to_plain_as_plain_is_to_fp32(tmp_path):
    ours, status = ddim_pictures(torch.float16, 16, 50, lambda each: compile_pipeline(each, cache_dir=tmp_path))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        plain, exact = (ddim_pictures(dtype, 16, 50)[0] for dtype in (torch.float16, torch.float32))
    figures = psnr(ours, plain), psnr(plain, exact), psnr(ours, exact)
    print("DDIM: ours from plain fp16 {:.1f} dB, plain fp16 from fp32 {:.1f}, ours from fp32 {:.1f}".format(*figures))
    assert status.calls == {"fused+graph": 50}, status.line()
    assert figures[0] > figures[1] and figures[2] > figures[1] - 3
