"""Compile VAE gives plain ComfyUI's video with Wan's VAE, and a picture as Qwen-Image uses it."""

from functools import partial

import pytest
import torch
from hosting import (
    DEFAULTS,
    ON_GPU,
    QUICK,
    compile_part,
    error,
    fp32_vae,
    in_prompt,
    loaded,
    node,
    noise,
    vae_status,
)

NORMS_ON = "" if ON_GPU else '{"fusions": {"bias_residual": false}}'


def decoded(vae, frames=3, channels=16, size=(3, 4)):
    return node("VAEDecode", samples={"samples": noise(1, channels, frames, *size)}, vae=vae)


def assert_same_pixels(fast, plain, path="fused", **shape):
    video = decoded(fast, **shape)
    assert vae_status(fast).calls == {path: 1}, vae_status(fast).line()
    assert (video - decoded(plain, **shape)).abs().max() <= 2 / 255 and video.std() > 0.05
    return video


@pytest.mark.parametrize(
    ("name", "channels", "size"), [("small-wan", 16, (1, 2)), pytest.param("wan22", 48, (1, 2), marks=pytest.mark.slow)]
)
@pytest.mark.thorough
def test_pictures_and_videos_both_ways(models, name, channels, size):
    plain = fp32_vae(models, name)
    fast, before = compile_part("VAE", vae=plain, config=NORMS_ON), decoded(plain, 2, channels, size)
    for frames, checks in ((4, 1), (1, 0)):
        video = assert_same_pixels(fast, plain, frames=frames, channels=channels, size=size)
        assert vae_status(fast).checks == checks
        encoded = node("VAEEncode", pixels=video, vae=fast)["samples"]
        assert (vae_status(fast).calls, vae_status(fast).checks) == ({"fused": 1}, checks), vae_status(fast).line()
        assert error(encoded, node("VAEEncode", pixels=video, vae=plain)["samples"]) < 5e-3
    assert torch.equal(before, decoded(plain, 2, channels, size))
    assert fast.get_sd().keys() == plain.get_sd().keys()


@pytest.mark.usefixtures("spying_on_torch")
def test_the_convolutions_are_handed_channels_last_videos(models):
    class Layouts(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in (torch.conv2d, torch.conv3d, torch.cudnn_convolution):
                work[args[0].stride(1) == 1] += args[0].numel()
            return function(*args, **kwargs or {})

    def decode(frames):
        with Layouts():
            fast.decode(noise(1, 16, frames, 3, 4))

    fast, work = compile_part("VAE", vae=fp32_vae(models, "small-wan")), {True: 0, False: 0}
    decoded(fast)
    for frames in (1, 9):
        in_prompt(partial(decode, frames))
        assert work[True] > 20 * work[False] > 0, "all but the attention"


def test_tiles(models):
    plain = fp32_vae(models, "small-wan")
    fast = compile_part("VAE", vae=plain)
    tiles = {"tile_size": 64, "overlap": 16, "temporal_size": 8, "temporal_overlap": 4}
    inputs = {"samples": {"samples": noise(1, 16, 3, 2, 10)}, **tiles}
    video = node("VAEDecodeTiled", vae=fast, **inputs)
    assert set(vae_status(fast).calls) == {"fused"} and vae_status(fast).calls["fused"] > 2
    assert (video - node("VAEDecodeTiled", vae=plain, **inputs)).abs().max() <= 2 / 255


def test_the_self_check_is_small_and_drops_a_wrong_kernel(models, monkeypatch):
    def wrong(pixels, *rest):
        sizes.append(pixels.shape[3])
        return loaded("compile.ops.kernels.reference").rms_norm(pixels, *rest) * 2

    plain, sizes = fp32_vae(models, "small-wan"), []
    monkeypatch.setattr(loaded("compile.ops.kernels.rms_norm"), "rms_norm", wrong)
    monkeypatch.setattr(loaded("compile.ops.fused").FusedOperations, "build", lambda *_: None)
    fast = compile_part("VAE", vae=plain, config=NORMS_ON)
    assert_same_pixels(fast, plain, "host", size=(2, 12))
    assert "self-check" in vae_status(fast).line() and max(sizes) == 6 * 8
    assert_same_pixels(fast, plain, "torch")


def test_other_packs_changes_count(models):
    plain = fp32_vae(models, "small-wan")
    fast, autoencoder = compile_part("VAE", vae=plain), plain.first_stage_model
    before = assert_same_pixels(fast, plain)
    for module in autoencoder.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.padding_mode = "circular"
    assert error(assert_same_pixels(fast, plain), before) > 0.01
    hook = autoencoder.decoder.head[0].register_forward_hook(lambda _, __, result: -result)
    assert_same_pixels(fast, plain, "host")
    hook.remove()
    autoencoder.decode = lambda latent: -type(autoencoder).decode(autoencoder, latent)
    assert_same_pixels(fast, plain, "host")


def test_without_channels_last_it_says_so(models):
    plain = fp32_vae(models, "small-wan")
    fast = node("QuickstepCompileVAE", vae=plain, config="", **{**DEFAULTS, "channels_last": False})
    assert_same_pixels(fast, plain, "host")
    assert "channels_last" in vae_status(fast).line()


def test_another_back_end_gives_way_and_says_so(models):
    plain = fp32_vae(models, "small-wan")
    fast = node("QuickstepCompileVAE", vae=plain, config=QUICK, **{**DEFAULTS, "backend": "inductor"})
    assert_same_pixels(fast, plain)
    assert "inductor back end is for image VAEs" in vae_status(fast).line()
