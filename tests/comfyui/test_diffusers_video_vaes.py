"""diffusers' VAEs for Wan and Qwen-Image keep a fast path."""

import copy
from types import SimpleNamespace

import pytest
import torch
from hosting import NO_KERNELS, ON_GPU, TOLERANCE, error, loaded, noise

diffusers = pytest.importorskip("diffusers")

DEVICE = "cuda" if ON_GPU else "cpu"
SMALL = {"base_dim": 16, "z_dim": 4, "num_res_blocks": 1, "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
PATCHED = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
VAES = {
    "Wan 2.1": lambda: diffusers.AutoencoderKLWan(**SMALL),
    "Wan 2.2": lambda: diffusers.AutoencoderKLWan(**SMALL, **PATCHED, decoder_base_dim=24),
    "Qwen-Image": lambda: diffusers.AutoencoderKLQwenImage(**SMALL),
}


def pair(name, folder):
    torch.manual_seed(0)
    plain = VAES[name]().eval().to(DEVICE)
    pipeline = SimpleNamespace(vae=copy.deepcopy(plain))
    for _ in range(2):  # The second takes the place of the first.
        loaded("compile.diffusers").compile_pipeline(pipeline, config="" if ON_GPU else NO_KERNELS, cache_dir=folder)
    return pipeline, plain


@torch.no_grad()
def assert_same(pipeline, plain, frames, route="fused"):
    for status in pipeline.quickstep.values():
        status.begin()
    video = noise(1, 3, frames, 32, 48).to(DEVICE)
    latent = plain.encode(video).latent_dist.mode()
    assert error(pipeline.vae.encode(video).latent_dist.mode(), latent) < TOLERANCE
    assert error(pipeline.vae.decode(latent).sample, plain.decode(latent).sample) < TOLERANCE
    for status in pipeline.quickstep.values():
        assert status.calls == {route: 1}, status.line()


@pytest.mark.parametrize("name", VAES)
def test_a_picture_and_a_video(name, tmp_path):
    pipeline, plain = pair(name, tmp_path)
    assert_same(pipeline, plain, 1)
    assert_same(pipeline, plain, 9)
    assert not any(status.checks or status.notes for status in pipeline.quickstep.values())


def test_tiles_and_a_hook_are_followed(tmp_path):
    pipeline, plain = pair("Wan 2.1", tmp_path)
    assert_same(pipeline, plain, 5)
    for vae in (pipeline.vae, plain):
        vae.enable_tiling(32, 32, 24, 24)
    assert_same(pipeline, plain, 5)
    for vae in (pipeline.vae, plain):
        vae.decoder.conv_out.register_forward_hook(lambda _, __, result: -result)
    assert_same(pipeline, plain, 5, "host")
