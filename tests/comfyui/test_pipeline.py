"""Compile VAE, Compile ControlNet and Compile CLIP give plain ComfyUI's results."""

import copy
from types import SimpleNamespace

import comfy.sd
import pytest
import torch
from changes import apply_control, load_controlnet, t2i_adapter, union_controlnet
from hosting import (
    FASTEST,
    ON_GPU,
    Setup,
    assert_matches,
    compile_part,
    error,
    fp32_vae,
    in_prompt,
    load_unet,
    loaded,
    model_file,
    node,
    noise,
    outputs,
    vae_status,
)
from safetensors.torch import save_file

CLIP_PATH = "torch+graph" if ON_GPU else "torch"


@pytest.mark.parametrize(("name", "channels"), [("sd", 4), ("flux", 16)])
def test_vae_decodes_and_encodes_within_2_of_255(models, name, channels):
    plain = fp32_vae(models, name)
    fast = compile_part("VAE", vae=plain)
    for height, width in ((6, 8), (5, 3)):
        samples = {"samples": noise(2, channels, height, width)}
        image = node("VAEDecode", samples=samples, vae=fast)
        assert vae_status(fast).calls == {"fused": 1}, vae_status(fast).line()
        assert (image - node("VAEDecode", samples=samples, vae=plain)).abs().max() <= 2 / 255
    assert (vae_status(fast).builds, vae_status(fast).checks) == (0, 0)
    encoded = node("VAEEncode", pixels=image, vae=fast)["samples"]
    assert vae_status(fast).calls == {"fused": 1}
    assert error(encoded, node("VAEEncode", pixels=image, vae=plain)["samples"]) < 5e-3
    assert not hasattr(plain.first_stage_model, "quickstep")
    assert fast.get_sd().keys() == plain.get_sd().keys()


@pytest.mark.gpu
def test_vae_in_the_hosts_own_type_is_as_accurate_as_plain(models):
    plain, samples = node("VAELoader", vae_name=model_file("vae/sd")), {"samples": noise(1, 4, 40, 56)}
    fast = compile_part("VAE", vae=plain)
    ours, theirs, exact = (node("VAEDecode", samples=samples, vae=vae) for vae in (fast, plain, fp32_vae(models)))
    assert vae_status(fast).calls == {"fused": 1}
    assert error(ours, exact) <= 1.25 * error(theirs, exact)


def test_vae_in_tiles(models):
    plain = fp32_vae(models)
    fast = compile_part("VAE", vae=plain)
    inputs = {"samples": {"samples": noise(1, 4, 6, 10)}, "tile_size": 64, "overlap": 16}
    image = node("VAEDecodeTiled", vae=fast, **inputs)
    assert set(vae_status(fast).calls) == {"fused"} and vae_status(fast).calls["fused"] > 3
    assert (image - node("VAEDecodeTiled", vae=plain, **inputs)).abs().max() <= 2 / 255


def test_the_hosts_retry_with_tiles_still_works(models):
    plain, samples = fp32_vae(models), {"samples": noise(1, 4, 2, 80)}

    def out_of_memory_unless_tiled(attend):
        def limited(query, *rest):
            failures.append(query.shape)
            if len(failures) <= 2:
                raise torch.OutOfMemoryError("out of memory")
            return attend(query, *rest)

        return limited

    block, failures = plain.first_stage_model.decoder.mid.attn_1, [None, None]
    block.optimized_attention = out_of_memory_unless_tiled(block.optimized_attention)
    fast = compile_part("VAE", vae=plain)
    node("VAEDecode", samples={"samples": noise(1, 4, 2, 2)}, vae=fast)
    failures.clear()
    image = node("VAEDecode", samples=samples, vae=fast)
    assert set(vae_status(fast).calls) == {"fused"} and vae_status(fast).calls["fused"] > 1
    failures[:] = [None]
    assert (image - node("VAEDecode", samples=samples, vae=plain)).abs().max() <= 2 / 255


def test_a_seamless_vae_takes_the_hosts_path(models):
    plain, samples = fp32_vae(models), {"samples": noise(1, 4, 4, 4)}
    fast = compile_part("VAE", vae=plain)
    before = node("VAEDecode", samples=samples, vae=fast)
    for module in fast.first_stage_model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.padding_mode = "circular"
    image = node("VAEDecode", samples=samples, vae=fast)
    assert vae_status(fast).calls == {"host": 1} and "seamless" in vae_status(fast).line()
    assert torch.equal(image, node("VAEDecode", samples=samples, vae=plain)) and error(image, before) > 0.01


def test_other_kinds_of_vae_pass_through_with_the_reason():
    plain = node("VAELoader", vae_name="pixel_space")
    compiled = loaded("compile.runtime.run").NodeState(None, loaded("compile.status.status").Status())
    assert (
        loaded("compile.comfyui.models.vae").compile_vae(plain, compiled).first_stage_model is plain.first_stage_model
    )
    assert "image VAE" in compiled.status.line()


def test_another_packs_vae_passes_through():
    wrapper = SimpleNamespace(first_stage_model=torch.nn.Identity())
    assert compile_part("VAE", vae=wrapper).first_stage_model is wrapper.first_stage_model


def control_status(control):
    return control.quickstep.node.status


@pytest.mark.parametrize("compile_the_unet", [True, False])
def test_a_chain_of_controlnets_with_strengths_and_ranges(compile_the_unet):
    def chain(setup, control):
        return apply_control(apply_control(setup, control, 0.9), control, 0.4, start=0.3, seed=6)

    plain, control = Setup.of(load_unet()), load_controlnet()
    fast_control = compile_part("ControlNet", control_net=control)
    fast = chain(plain.compiled() if compile_the_unet else plain, fast_control)
    fast.sample()
    hints, part = [], loaded("compile.comfyui.models.controlnet")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(part, "encode_hint", lambda *call, usual=part.encode_hint: hints.append(None) or usual(*call))
        result = fast.sample()
    assert len(hints) == 2 and not control_status(fast_control).checks, "each hint is encoded once in a run"
    assert control_status(fast_control).calls == {FASTEST: 5}, control_status(fast_control).line()
    expected = chain(plain, control).sample()
    assert error(result, expected) < 0.05 * error(plain.sample(), expected)


def test_a_union_controlnet_follows_its_type():
    def typed(control, *kinds):
        setup = plain
        for seed, kind in enumerate(kinds):
            setup = apply_control(setup, node("SetUnionControlNetType", control_net=control, type=kind), seed=seed)
        return setup

    plain, control = Setup.of(load_unet()), union_controlnet()
    fast_control = compile_part("ControlNet", control_net=control)
    last = plain.sample()
    for kinds in (["auto"], ["openpose"], ["depth"], ["depth", "normal"]):
        result, expected = typed(fast_control, *kinds).sample(), typed(control, *kinds).sample()
        status = control_status(fast_control)
        assert {path.partition("+")[0] for path in status.calls} == {FASTEST.partition("+")[0]}, status.line()
        assert error(result, expected) < 0.05 * error(last, expected)
        last = expected
    with pytest.raises(ValueError, match="ProMax"):
        typed(fast_control, "repaint").sample()


def test_only_a_compiled_controlnet_that_spans_all_steps_loses_its_range():
    def chain(setup, control):
        return apply_control(apply_control(apply_control(setup, control), control, end=0.4, seed=6), usual, seed=7)

    def look(arguments):
        last = fast.positive[0][1]["control"]
        links = (last, last.previous_controlnet, last.previous_controlnet.previous_controlnet)
        seen.add(tuple(link.timestep_range is None for link in links))
        return arguments["denoised"]

    plain, usual, seen = Setup.of(load_unet()), load_controlnet(), set()
    fast = chain(plain.compiled(), compile_part("ControlNet", control_net=usual))
    fast.model.set_model_sampler_post_cfg_function(look)
    assert_matches(fast, chain(plain, usual))
    assert seen == {(False, False, True)}


def test_plain_conditioning_keeps_the_chain_and_drops_our_work():
    plain, control = Setup.of(load_unet()), load_controlnet()
    fast_control = compile_part("ControlNet", control_net=control)
    fast = t2i_adapter(apply_control(plain, fast_control))
    t2i_adapter(apply_control(plain, control)).sample()
    positive, negative = loaded("compile.comfyui.models.controlnet").plain_conditioning(fast.positive + fast.negative)
    result = fast.but(positive=[positive], negative=[negative]).sample()
    assert not control_status(fast_control).calls
    assert torch.equal(result, t2i_adapter(apply_control(plain, control)).sample())


@pytest.mark.skipif(ON_GPU, reason="a deep copy of any model under Dynamic VRAM frees its buffers twice")
def test_a_deep_copy_of_a_compiled_controlnet_is_a_plain_one():
    control = compile_part("ControlNet", control_net=load_controlnet())
    assert type(copy.deepcopy(control.control_model)) is type(load_controlnet().control_model)


def test_an_adapter_passes_through():
    plain = t2i_adapter(Setup.of(load_unet()))
    adapter = compile_part("ControlNet", control_net=plain.positive[0][1]["control"])
    assert_matches(apply_control(Setup.of(plain.model).compiled(), adapter), plain)


def assert_same_conditioning(fast, plain, text, encoders=1):
    # Plain goes twice, because Dynamic VRAM rounds a LoRA into the weights only after their first use.
    (ours, our_extras), _, (theirs, their_extras) = (
        node("CLIPTextEncode", clip=clip, text=text)[0] for clip in (fast, plain, plain)
    )
    status = fast.quickstep.node.status
    assert status.calls == {CLIP_PATH: encoders}, status.line()
    assert error(ours, theirs) < 1e-5 and error(our_extras["pooled_output"], their_extras["pooled_output"]) < 1e-5
    return ours


def load_clip(name):
    return outputs("CheckpointLoaderSimple", ckpt_name=model_file(f"checkpoints/{name}"))[1]


@pytest.mark.thorough
def test_clip_with_skip_weights_embeddings_and_a_lora(models):
    plain = load_clip("small-sd15")
    fast = compile_part("CLIP", clip=plain)
    embeddings = models() / "embeddings"
    embeddings.mkdir(exist_ok=True)
    save_file({"emb_params": noise(2, 768)}, embeddings / "style.safetensors")
    layer = "text_encoders.clip_l.transformer.text_model.encoder.layers.3.mlp.fc1"
    lora = {f"{layer}.lora_up.weight": noise(3072, 4), f"{layer}.lora_down.weight": noise(4, 768) / 20}

    def skipped(clip):
        return node("CLIPSetLastLayer", clip=clip, stop_at_clip_layer=-3)

    def with_lora(clip):
        return in_prompt(lambda: comfy.sd.load_lora_for_models(None, clip, lora, 0, 1.0)[1])

    usual = assert_same_conditioning(fast, plain, "a cat")
    for other in (
        assert_same_conditioning(fast, plain, "a (cat:1.4)"),
        assert_same_conditioning(fast, plain, "a cat embedding:style"),
        assert_same_conditioning(skipped(fast), skipped(plain), "a cat"),
        assert_same_conditioning(with_lora(fast), with_lora(plain), "a cat"),
    ):
        assert error(other, usual) > 1e-3
    assert assert_same_conditioning(fast, plain, "a cat " * 50).shape[1] == 154
    assert torch.equal(assert_same_conditioning(fast, plain, "a cat"), usual)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "encoders"), [("small-sd21", 1), ("small-sdxl", 2)])
def test_openclip_h_and_clip_g(name, encoders):
    plain = load_clip(name)
    assert_same_conditioning(compile_part("CLIP", clip=plain), plain, "a (cat:1.2)", encoders)
