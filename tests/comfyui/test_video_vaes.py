"""Compile VAE gives plain ComfyUI's video with the Hunyuan and LTX kinds of VAE."""

import json
import sys
from functools import partial

import comfy.memory_management
import comfy.ops
import comfy.sd
import pytest
import torch
from comfy.ldm.hunyuan_video import vae_refiner
from comfy.ldm.lightricks.vae import causal_video_autoencoder as ltx
from comfy.ldm.models.autoencoder import AutoencoderKL, AutoencodingEngine
from hosting import (
    NO_KERNELS,
    ON_GPU,
    compile_part,
    error,
    fp32_vae,
    in_prompt,
    loaded,
    model_file,
    node,
    noise,
    vae_status,
)


def with_random_weights(make, dtype=torch.float32, **options):
    """The host's own choice of VAE for the weights of the module that `make` returns."""
    with pytest.MonkeyPatch.context() as patch:  # Under Dynamic VRAM a new layer has no weights.
        patch.setattr(comfy.memory_management, "aimdo_enabled", False)
        module, weights = make(), {}
    for seed, (name, tensor) in enumerate(module.state_dict().items()):
        values = noise(tensor.shape, seed=seed)
        is_gain = name.endswith(("weight", "gamma", "std-of-means"))
        weights[name] = values / tensor[0].numel() ** 0.5 if tensor.ndim in (2, 5) else values / 10 + is_gain
    return in_prompt(lambda: comfy.sd.VAE(weights, dtype=dtype, **options))


def hunyuan(monkeypatch):
    def narrow(ddconfig, embed_dim):
        return AutoencoderKL(ddconfig={**ddconfig, "ch": 32, "num_res_blocks": 1}, embed_dim=embed_dim)

    monkeypatch.setattr(comfy.sd, "AutoencoderKL", narrow)
    sizes = {"z_channels": 16, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch_mult": [1, 2, 4, 4]}
    config = {**sizes, "double_z": True, "attn_resolutions": [], "conv3d": True, "time_compress": 4}
    return with_random_weights(partial(narrow, config, 16))


def hunyuan15(monkeypatch, causal=True):
    sizes = {"block_out_channels": [32, 32, 32, 64, 64], "in_channels": 3, "out_channels": 3, "z_channels": 32}
    config = {**sizes, "num_res_blocks": 1, "ffactor_spatial": 16, "ffactor_temporal": 4, "refiner_vae": causal}

    def narrow(encoder_config, decoder_config, **rest):
        halves = {"encoder_config": encoder_config, "decoder_config": decoder_config}
        return AutoencodingEngine(**{name: {**half, "params": config} for name, half in halves.items()}, **rest)

    monkeypatch.setattr(comfy.sd, "AutoencodingEngine", narrow)
    halves = {"encoder": vae_refiner.Encoder, "decoder": vae_refiner.Decoder}
    return with_random_weights(lambda: torch.nn.ModuleDict({name: half(**config) for name, half in halves.items()}))


def ltx_vae(_, inject_noise=False, dtype=torch.float32, **changes):
    blocks = ["res_x", {"num_layers": 1, "inject_noise": inject_noise}]
    enlarge = ["compress_all", {"residual": True, "multiplier": 2}]
    shrink = [[f"compress_{axes}_res", {"multiplier": 2}] for axes in ("space", "time", "all")]
    config = {
        **{"dims": 3, "latent_channels": 128, "patch_size": 4, "norm_layer": "pixel_norm", "latent_log_var": "uniform"},
        "encoder_blocks": [["res_x", 1], *shrink, ["compress_all", 1], ["res_x_y", 1]],
        "decoder_blocks": [blocks, enlarge, blocks, enlarge, enlarge, blocks],
        **{"encoder_base_channels": 16, "decoder_base_channels": 16, **changes},
    }
    return with_random_weights(
        lambda: ltx.VideoVAE(config=config), dtype, metadata={"config": json.dumps({"vae": config})}
    )


KINDS = {
    "HunyuanVideo": hunyuan,
    "HunyuanVideo 1.5": hunyuan15,
    "Hunyuan's 3-D image VAE": partial(hunyuan15, causal=False),
    "LTX-2": ltx_vae,
    "LTX-Video with a timestep": partial(ltx_vae, timestep_conditioning=True),
    "LTX, causal and padded with zeros": partial(ltx_vae, causal_decoder=True, spatial_padding_mode="zeros"),
}


def decoded(vae, frames=3, size=(2, 3), batch=1, decoder="VAEDecode", **tiles):
    torch.manual_seed(0)  # With a timestep, LTX's VAE adds noise to the latent.
    return node(decoder, samples={"samples": noise(batch, vae.latent_channels, frames, *size)}, vae=vae, **tiles)


def assert_same_pixels(fast, plain, path="fused", **shape):
    video = decoded(fast, **shape)
    assert set(vae_status(fast).calls) == {path}, vae_status(fast).line()
    assert (video - decoded(plain, **shape)).abs().max() <= 2 / 255 and video.std() > 0.05
    return video


def assert_same_latent(fast, plain, video):
    encoded = node("VAEEncode", pixels=video, vae=fast)["samples"]
    assert vae_status(fast).calls == {"fused": 1}, vae_status(fast).line()
    assert error(encoded, node("VAEEncode", pixels=video, vae=plain)["samples"]) < 5e-3


@pytest.mark.parametrize("kind", KINDS)
def test_pictures_and_videos_both_ways(monkeypatch, kind):
    plain = KINDS[kind](monkeypatch)
    fast, before = compile_part("VAE", vae=plain), decoded(plain)
    for frames, checks in ((5, 1), (2 if "LTX" in kind else 1, 0)):
        video = assert_same_pixels(fast, plain, frames=frames, size=(2, 2))
        assert vae_status(fast).checks == checks
        assert_same_latent(fast, plain, video[:1] if plain.not_video else video)
    assert torch.equal(before, decoded(plain))
    assert fast.get_sd().keys() == plain.get_sd().keys()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["HunyuanVideo", "HunyuanVideo 1.5", "LTX-2", "LTX-Video with a timestep"])
def test_with_the_kernels_on_a_cpu_too(monkeypatch, kind):
    plain = KINDS[kind](monkeypatch)
    assert_same_pixels(compile_part("VAE", vae=plain, config=""), plain, frames=2, size=(2, 2))


@pytest.mark.parametrize("kind", ["HunyuanVideo", "HunyuanVideo 1.5", "LTX-2"])
@pytest.mark.usefixtures("spying_on_torch")
def test_batches_tiles_and_layout(monkeypatch, kind):
    class Layouts(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in (torch.conv3d, torch.cudnn_convolution) and args[1].shape[-1] == 3:
                channels_last.add(args[0].stride(1) == 1)
            return function(*args, **kwargs or {})

    def decode():
        with Layouts():
            fast.decode(noise(1, plain.latent_channels, 3, 2, 3))

    plain, channels_last = KINDS[kind](monkeypatch), set()
    fast = compile_part("VAE", vae=plain)
    assert_same_pixels(fast, plain, batch=2)
    side = plain.spacial_compression_decode()
    tiles = {"tile_size": 4 * side, "overlap": side, "temporal_size": 32, "temporal_overlap": 8}
    assert_same_pixels(fast, plain, size=(2, 6), decoder="VAEDecodeTiled", **tiles)
    assert vae_status(fast).calls["fused"] > 1
    in_prompt(decode)
    assert channels_last == {True}


@pytest.mark.parametrize("causal", [True, False])
def test_ltx_in_chunks(monkeypatch, causal):
    plain = ltx_vae(monkeypatch, causal_decoder=causal)
    for name in ("MIN_CHUNK_SIZE", "MAX_CHUNK_SIZE"):
        monkeypatch.setattr(ltx, name, 2**14, raising=False)
    fast = compile_part("VAE", vae=plain)
    assert_same_latent(fast, plain, assert_same_pixels(fast, plain, frames=4))


def test_one_frame_of_ltx_passes_through_with_the_reason(monkeypatch):
    plain = ltx_vae(monkeypatch)
    fast = compile_part("VAE", vae=plain)
    assert_same_pixels(fast, plain, "host", frames=1)
    assert "single frame" in vae_status(fast).line()


def test_a_tile_too_narrow_to_reflect_fails_as_in_plain_comfyui(monkeypatch):
    plain = ltx_vae(monkeypatch)
    fast = compile_part("VAE", vae=plain)
    for vae in (plain, fast):
        with pytest.raises(RuntimeError, match="Padding size"):
            decoded(vae, size=(1, 3))
    assert_same_pixels(fast, plain)


def test_ltx_pads_as_the_host_does_under_its_cudnn_workaround(monkeypatch):
    def without_cudnn(video, weight, padding, stride, dilation, groups, **_):
        return torch.conv3d(video.float(), weight.float(), None, stride, padding, dilation, groups).to(video)

    plain = ltx_vae(monkeypatch, dtype=torch.bfloat16)
    monkeypatch.setattr(comfy.ops, "NVIDIA_MEMORY_CONV_BUG_WORKAROUND", True)
    if not ON_GPU:
        monkeypatch.setattr(torch, "cudnn_convolution", without_cudnn)
    fast = compile_part("VAE", vae=plain)
    assert error(decoded(fast), decoded(plain)) < 0.03
    assert vae_status(fast).calls == {"fused": 1}, vae_status(fast).line()


def test_the_self_check_sees_a_wrong_kernel_though_ltx_decodes_into_a_buffer(monkeypatch):
    def wrong(*inputs):
        return loaded("compile.ops.kernels.reference").rms_norm(*inputs) * 2

    plain = ltx_vae(monkeypatch)
    monkeypatch.setattr(loaded("compile.ops.kernels.rms_norm"), "rms_norm", wrong)
    monkeypatch.setattr(loaded("compile.ops.fused").FusedOperations, "build", lambda *_: None)
    fast = compile_part("VAE", vae=plain, config="")
    assert_same_pixels(fast, plain, "host")
    assert "self-check" in vae_status(fast).line()
    assert_same_pixels(fast, plain, "torch")


def test_a_vae_that_draws_noise_in_its_layers_keeps_its_seed(monkeypatch):
    plain = ltx_vae(monkeypatch, inject_noise=True)
    fast = compile_part("VAE", vae=plain)
    assert torch.equal(assert_same_pixels(fast, plain, "host"), decoded(plain))
    assert "draws noise" in vae_status(fast).line()


def test_other_packs_changes_to_ltx_count(monkeypatch):
    plain = ltx_vae(monkeypatch, timestep_conditioning=True)
    fast, decoder = compile_part("VAE", vae=plain), plain.first_stage_model.decoder
    before = assert_same_pixels(fast, plain)
    decoder.last_scale_shift_table = torch.nn.Parameter(decoder.last_scale_shift_table + 1, requires_grad=False)
    assert error(assert_same_pixels(fast, plain), before) > 0.01
    plain.first_stage_model.decode_timestep = 0.9
    assert_same_pixels(fast, plain)
    plain.first_stage_model.decode_timestep = torch.tensor([0.1, 0.9], device=plain.device)
    assert_same_pixels(fast, plain, "host", batch=2)
    plain.first_stage_model.decode_timestep = 0.1
    assert_same_pixels(fast, plain)
    decoder.forward_orig = lambda *args, **kwargs: type(decoder).forward_orig(decoder, *args, **kwargs).neg_()
    assert_same_pixels(fast, plain, "host")


def test_another_packs_padding_for_hunyuan_counts(monkeypatch):
    def darker(holder, *args, **kwargs):
        return usual([holder.pop() / 2], *args, **kwargs)

    plain, usual = hunyuan(monkeypatch), vae_refiner.conv_carry_causal_3d
    fast = compile_part("VAE", vae=plain)
    before = assert_same_pixels(fast, plain)
    monkeypatch.setattr(sys.modules[usual.__module__], "conv_carry_causal_3d", darker)
    assert error(assert_same_pixels(fast, plain, "host"), before) > 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["wan", "wan22", "hunyuan", "hunyuan15", "ltx"])
def test_at_full_width_in_the_hosts_own_type_it_is_as_accurate_as_plain(models, monkeypatch, name):
    plain = node("VAELoader", vae_name=model_file(f"vae/{name}"))
    fast, exact = compile_part("VAE", vae=plain), fp32_vae(models, name)
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)  # LTX's noise would differ between the types.
    ours, theirs, video = (decoded(vae, size=(10, 14)) for vae in (fast, plain, exact))
    assert vae_status(fast).calls == {"fused": 1}, vae_status(fast).line()
    assert error(ours, video) <= 1.25 * error(theirs, video)
    ours, theirs, latent = (node("VAEEncode", pixels=video, vae=vae)["samples"] for vae in (fast, plain, exact))
    assert vae_status(fast).calls == {"fused": 1}, vae_status(fast).line()
    assert error(ours, latent) <= 1.25 * error(theirs, latent)


@pytest.mark.gpu
def test_without_its_kernel_hunyuan_stays_on_the_host_which_is_faster(monkeypatch):
    plain = hunyuan(monkeypatch)
    fast = compile_part("VAE", vae=plain, config=NO_KERNELS)
    assert_same_pixels(fast, plain, "host")
    assert "group_norm" in vae_status(fast).line()


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("hunyuan", (136, 136)), ("hunyuan15", (96, 96)), ("wan", (304, 304))])
def test_layers_with_more_values_than_32_bits_can_count(name, size):
    if torch.cuda.get_device_properties(0).total_memory < 80e9:
        pytest.skip("needs 80 GB of GPU memory")
    plain = node("VAELoader", vae_name=model_file(f"vae/{name}"))
    fast = compile_part("VAE", vae=plain)
    ours = decoded(fast, frames=4, size=size)
    assert vae_status(fast).calls == {"fused": 1}, vae_status(fast).line()
    theirs = decoded(plain, frames=4, size=size)
    last_rows = (..., slice(-64, None), slice(None), slice(None))
    assert max(map(error, ours[last_rows], theirs[last_rows])) < 0.03
