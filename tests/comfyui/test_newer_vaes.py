"""Compile VAE gives plain ComfyUI's results with the VAEs of MiniMax H3, Flux.2 and Qwen-Image 2.1."""

import inspect
import json
from functools import partial

import comfy.memory_management
import comfy.ops
import comfy.sd
import pytest
import torch
from comfy.ldm.minimax import vae as h3
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.modules.attention import attention_pytorch
from comfy.ldm.wan import vae2_2
from hosting import DEFAULTS, ON_GPU, QUICK, compile_part, error, in_prompt, loaded, node, noise, vae_status
from safetensors.torch import load_file
from transformer_setups import _TRACE_ONLY, COMPILED, FUSES

BLOCKS = 3
TOLERANCE = 2e-2 if ON_GPU else 1e-4


def random_weights(make):
    with pytest.MonkeyPatch.context() as patch:  # Under Dynamic VRAM a new layer has no weights.
        patch.setattr(comfy.memory_management, "aimdo_enabled", False)
        module, weights = make(), {}
    for seed, (name, tensor) in enumerate(module.state_dict().items()):
        values, is_gain = noise(tensor.shape, seed=seed), name.endswith(("weight", "gamma", "_std", "_var"))
        is_matrix = tensor.ndim > 1 and name.endswith("weight")
        weights[name] = values / tensor[0].numel() ** 0.5 if is_matrix else values / 10 + is_gain
    return weights


def vae_of(weights, dtype=torch.float32):
    return in_prompt(lambda: comfy.sd.VAE(weights, dtype=dtype))


def decoded(vae, *shape, decoder="VAEDecode", **tiles):
    return node(decoder, samples={"samples": noise(shape[0], vae.latent_channels, *shape[1:])}, vae=vae, **tiles)


def encoded(vae, pixels):
    return node("VAEEncode", pixels=pixels, vae=vae)["samples"]


def routes(vae):
    return set(vae_status(vae).calls)


@pytest.fixture
def h3_weights(monkeypatch):
    """The host's loader knows only the full size. This one has tiles of 64 pixels."""
    monkeypatch.setattr(h3.ViT3DDecoder.__init__, "__defaults__", changed(h3.ViT3DDecoder, num_layers=BLOCKS, heads=4))
    monkeypatch.setattr(h3, "optimized_attention", attention_pytorch)  # A CPU's own cannot be traced whole.
    small = changed(h3.MiniMaxH3VideoVAE, ch=32, ch_mult=(1, 1, 1, 2, 2, 2), tile_size=64, tile_overlap_min=16)
    monkeypatch.setattr(h3.MiniMaxH3VideoVAE.__init__, "__defaults__", small)
    return random_weights(h3.MiniMaxH3VideoVAE)


def changed(kind, **defaults):
    return tuple(defaults.get(name, each.default) for name, each in inspect.signature(kind).parameters.items())


@pytest.fixture
def plain(h3_weights):
    return vae_of(h3_weights, torch.float16 if ON_GPU else torch.float32)


def by_blocks(vae, build=ON_GPU):
    loaded("compile.ops.preload").preload(inductor=True).join()
    config = json.dumps({"fullgraph": True, "options": {} if build or FUSES else {_TRACE_ONLY: False}})
    return node(
        "QuickstepCompileVAE", vae=vae, config=config, **{**DEFAULTS, "backend": "auto" if FUSES else "inductor"}
    )


def assert_same_video(fast, plain, *shape, paths=(COMPILED,), **tiles):
    video = decoded(fast, *shape, **tiles)
    assert routes(fast) == set(paths), vae_status(fast).line()
    assert error(video, decoded(plain, *shape, **tiles)) < TOLERANCE and video.std() > 0.05
    return video


def test_h3_decodes_by_blocks_in_the_hosts_tiles_and_chunks(plain):
    fast, before = by_blocks(plain), decoded(plain, 1, 2, 4, 4)
    assert_same_video(fast, plain, 1, 12, 4, 7)
    status = vae_status(fast)
    assert (status.calls[COMPILED], status.compiled_blocks, status.checks, status.notes) == (4, BLOCKS, 1, [])
    tiles = {"tile_size": 64, "overlap": 16, "temporal_size": 32, "temporal_overlap": 8}
    assert_same_video(fast, plain, 1, 7, 7, 4, decoder="VAEDecodeTiled", **tiles)
    assert (status.builds, status.checks) == (0, 0), "another size of video has the same tiles"
    assert_same_video(fast, plain, 2, 1, 2, 3)
    assert torch.equal(before, decoded(plain, 1, 2, 4, 4))
    assert fast.get_sd().keys() == plain.get_sd().keys()


@pytest.mark.slow
def test_h3_with_inductors_own_code_on_a_cpu_too(plain):
    assert_same_video(by_blocks(plain, build=True), plain, 1, 2, 4, 4)


def test_h3s_int8_decoder_keeps_the_attention_that_the_host_picks_for_it(plain, monkeypatch):
    """Today's host picks its int8 attention where the layer's weight is quantised."""

    def quantise():
        for block in plain.first_stage_model.decoder.transformer_blocks:
            stored = block.attn.to_qkv
            layer = comfy.ops.mixed_precision_ops({}, plain.vae_dtype).Linear(stored.in_features, stored.out_features)
            scale = stored.weight.float().abs().amax(1, keepdim=True) / 127
            tag = torch.tensor(list(json.dumps({"format": "int8_tensorwise"}).encode()), dtype=torch.uint8)
            data = (stored.weight / scale).round().to(torch.int8)
            layer.load_state_dict({"weight": data, "weight_scale": scale, "bias": stored.bias, "comfy_quant": tag})
            block.attn.to_qkv = layer

    from later import ops

    in_prompt(quantise)
    exact = decoded(plain, 1, 2, 4, 4)
    monkeypatch.setattr(h3.Attention, "forward", ops.by_its_weight(h3.Attention.forward))
    fast = by_blocks(plain)
    assert "own fast path for a quantised decoder" in vae_status(fast).line()
    assert error(assert_same_video(fast, plain, 1, 2, 4, 4, paths=["host"]), exact) > 2 * TOLERANCE
    assert vae_status(fast).checks == 0


def test_a_hook_on_one_of_h3s_blocks_counts(plain):
    fast = by_blocks(plain)
    before = assert_same_video(fast, plain, 1, 2, 4, 4)
    plain.first_stage_model.decoder.transformer_blocks[1].register_forward_hook(lambda _, __, tokens: -tokens)
    assert error(assert_same_video(fast, plain, 1, 2, 4, 4), before) > 10 * TOLERANCE
    assert "only their attention and feed-forward parts" in vae_status(fast).line()


@pytest.mark.skipif(FUSES, reason="the fuser runs here")
def test_with_the_fused_back_end_h3s_decoder_stays_plain_and_says_why(plain):
    fast = node("QuickstepCompileVAE", vae=plain, config="", **{**DEFAULTS, "backend": "fused"})
    assert "needs an NVIDIA card" in vae_status(fast).line()
    assert_same_video(fast, plain, 1, 2, 4, 4, paths=("host",))
    assert "needs an NVIDIA card" in vae_status(fast).line()


@pytest.mark.parametrize("config", [QUICK, pytest.param("", marks=pytest.mark.slow)], ids=["quick", "kernels"])
@pytest.mark.usefixtures("spying_on_torch")
def test_h3_encodes_in_channels_last(plain, config):
    class Layouts(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in (torch.conv3d, torch.cudnn_convolution) and args[1].shape[-1] == 3:
                channels_last.add(args[0].stride(1) == 1)
            return function(*args, **kwargs or {})

    def encode():
        with Layouts():
            fast.encode(pixels)

    fast, channels_last = compile_part("VAE", vae=plain, config=config), set()
    for shape in ((1, 32, 96), (5, 32, 32)):
        pixels = noise(*shape, 3).sigmoid()
        latent = encoded(fast, pixels)
        assert routes(fast) == {"fused"}, vae_status(fast).line()
        assert error(latent, encoded(plain, pixels)) < TOLERANCE
    in_prompt(encode)
    assert (routes(fast), channels_last) == ({"fused"}, {True}), vae_status(fast).line()


def test_an_encoder_that_a_later_host_fuses_is_left_to_it(plain, monkeypatch):
    scope = {**vars(h3), "usual": h3.CausalConv3d.forward}
    monkeypatch.setattr(h3.CausalConv3d, "forward", eval("lambda self, x, pre_norm=None: usual(self, x)", scope))
    fast, pixels = compile_part("VAE", vae=plain), noise(5, 32, 32, 3).sigmoid()
    assert torch.equal(encoded(fast, pixels), encoded(plain, pixels))
    assert routes(fast) == {"host"} and "by itself" in vae_status(fast).line()


@pytest.mark.parametrize("decoder_width", [128, 96], ids=["usual", "small decoder"])
def test_flux2_both_ways(decoder_width):
    sizes = {"z_channels": 32, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 128, "ch_mult": [1, 2, 4, 4]}
    config = {**sizes, "double_z": True, "num_res_blocks": 2, "attn_resolutions": [], "batch_norm_latent": True}
    decoder = {"decoder_ddconfig": {**config, "ch": decoder_width}} if decoder_width != 128 else {}
    plain = vae_of(random_weights(partial(AutoencoderKL, ddconfig=config, embed_dim=32, **decoder)))
    fast = compile_part("VAE", vae=plain)
    image = decoded(fast, 2, 2, 3)
    assert plain.latent_channels == 128 and (routes(fast), vae_status(fast).notes) == ({"fused"}, [])
    assert (image - decoded(plain, 2, 2, 3)).abs().max() <= 2 / 255 and image.std() > 0.05
    latent = encoded(fast, image)
    assert routes(fast) == {"fused"} and error(latent, encoded(plain, image)) < 5e-3


@pytest.fixture
def image_vae(models):
    weights = load_file(models("vae/sd") / "vae/sd.safetensors")
    return vae_of(weights, torch.bfloat16 if ON_GPU else torch.float32)


def test_a_picture_that_does_not_fit_whole_is_left_to_the_host(image_vae, monkeypatch):
    """Today's host decodes Flux.2's pictures in strips, and makes room only for those."""
    memory = loaded("compile.runtime.memory")
    usual, room = memory.best_tier, 20 * 128 * 32**2 * image_vae.vae_dtype.itemsize
    monkeypatch.setattr(memory, "best_tier", lambda _, working, *__: usual(room, working, 0, 0))
    fast = compile_part("VAE", vae=image_vae)
    for side, route in ((4, "fused"), (8, "host"), (4, "fused")):
        assert error(decoded(fast, 1, side, side), decoded(image_vae, 1, side, side)) < TOLERANCE
        assert routes(fast) == {route}, vae_status(fast).line()


@pytest.mark.gpu
@pytest.mark.fills_the_gpu
@pytest.mark.parametrize("task", ["encode", "decode"])
def test_the_memory_of_a_whole_picture_is_estimated_closely(image_vae, task, monkeypatch):
    def run():
        return decoded(fast, 1, 128, 128) if task == "decode" else encoded(fast, torch.rand(1, 1024, 1024, 3))

    part, estimates = loaded("compile.comfyui.models.vae.image"), []
    usual, fast = part._working_bytes, compile_part("VAE", vae=image_vae)
    monkeypatch.setattr(part, "_working_bytes", lambda *call: estimates.append(usual(*call)) or estimates[-1])
    run()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    share = (torch.cuda.max_memory_allocated() - before) / estimates[-1]
    print(f"{task}: the peak is {share:.2f} times the estimate")
    assert routes(fast) == {"fused"} and 0.6 < share < 1.5


@pytest.fixture
def qwen_image_21(monkeypatch):
    """Wan 2.2's VAE, which hosts that know Qwen-Image 2.1 also call on images that have no axis of frames."""

    def narrow(self, **_):
        build(self, dim=16, dec_dim=16, z_dim=48, num_res_blocks=1, temperal_downsample=[False, True, True])

    build = vae2_2.WanVAE.__init__
    with monkeypatch.context() as patch:
        patch.setattr(vae2_2.WanVAE, "__init__", narrow)
        vae = vae_of(random_weights(vae2_2.WanVAE))
    for task in ("encode", "decode"):
        scope = {**vars(vae2_2), "usual": getattr(vae2_2.WanVAE, task)}
        monkeypatch.setattr(vae2_2.WanVAE, task, eval("lambda self, x: usual(self, x[:, :, None])[:, :, 0]", scope))
    vae.latent_dim, vae.upscale_ratio, vae.downscale_ratio = 2, 16, 16
    vae.memory_used_encode = vae.memory_used_decode = lambda *_: 2**20
    return vae


def test_wans_kind_of_vae_for_images(qwen_image_21):
    plain = qwen_image_21
    fast = compile_part("VAE", vae=plain)
    image = decoded(fast, 2, 2, 3)
    assert (routes(fast), vae_status(fast).checks) == ({"fused"}, 1), vae_status(fast).line()
    assert (image - decoded(plain, 2, 2, 3)).abs().max() <= 2 / 255 and image.std() > 0.05
    latent = encoded(fast, image)
    assert routes(fast) == {"fused"} and latent.ndim == 4 and error(latent, encoded(plain, image)) < 5e-3
