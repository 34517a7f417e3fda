"""Each change that a later ComfyUI is known to have, put into this one. It costs at most the block that it is in."""

import comfy.ops
import comfy.supported_models
import pytest
import torch
from comfy.ldm.flux.layers import SingleStreamBlock
from comfy.ldm.modules import attention
from comfy.ldm.modules.diffusionmodules import model as autoencoder
from comfy.ldm.modules.diffusionmodules import openaimodel
from families.weights import random_model
from hosting import (
    FASTEST,
    TOLERANCE,
    Setup,
    assert_matches,
    compile_part,
    error,
    fp32_vae,
    in_prompt,
    load_unet,
    loaded,
    node,
    noise,
    vae_status,
)
from later import blocks as later
from transformer_setups import COMPILED, compiled, plain_setup, prepare
from transformer_setups import TOLERANCE as BLOCK_TOLERANCE


@pytest.fixture(scope="module", autouse=True)
def _files_and_compiler(models):
    prepare(models)


@pytest.fixture
def unet(monkeypatch):
    """A setup, with its result before any change."""
    plain = Setup.of(load_unet(), steps=2)
    before = plain.sample()
    monkeypatch.setattr(attention.CrossAttention, "forward", later.cross_attention)
    monkeypatch.setattr(loaded("compile.comfyui.models.unet.options"), "_asked", set())
    return plain, before


def modules_of(setup, kind):
    return [each for each in setup.model.model.diffusion_model.modules() if type(each) is kind]


def blocks_of_ours(setup):
    (runner,) = loaded("compile.comfyui.host")._runners[setup.model.model.diffusion_model].values()
    return len(runner._regions[""].path.kit.blocks)


def all_blocks(setup):
    return len(modules_of(setup, attention.BasicTransformerBlock) + modules_of(setup, openaimodel.ResBlock))


def test_a_child_that_does_nothing_costs_nothing(unet):
    plain, _ = unet
    for each in modules_of(plain, attention.CrossAttention):
        each.choice = later.AttentionChoice()
    fast = plain.compiled()
    assert_matches(fast, plain)
    assert blocks_of_ours(fast) == all_blocks(plain) and not fast.status.notes


def with_a_weight(layer):
    layer.weight = torch.nn.Parameter(noise(320), requires_grad=False)
    return layer


@pytest.mark.parametrize(
    ("name", "child", "replays"),
    [
        ("choice", lambda: later.AttentionChoice(later.lossy_attention), True),
        ("gate", later.Gate, True),
        ("gate", lambda: later.Gate(norm=with_a_weight(comfy.ops.manual_cast.RMSNorm(320))), True),
        ("gate", lambda: later.Gate(gain=torch.nn.Parameter(9 * noise(320))), False),
    ],
    ids=["an attention that the file names", "a module", "a kind of layer", "a module with weights"],
)
def test_a_child_that_does_something_costs_its_block(unet, preparations, name, child, replays):
    plain, before = unet
    in_prompt(lambda: setattr(modules_of(plain, attention.CrossAttention)[-1], name, child()))
    in_prompt(comfy.model_management.unload_all_models)
    fast = plain.compiled()
    assert error(assert_matches(fast, plain, ["fused+graph" if replays else "fused"]), before) > 10 * TOLERANCE
    assert blocks_of_ours(fast) == all_blocks(plain) - 1
    assert "an unusual BasicTransformerBlock runs ComfyUI's own code" in fast.status.notes


def test_a_new_option_is_read_by_the_hosts_own_blocks(unet):
    plain, before = unet
    plain.model.model_options["transformer_options"]["attention_gain"] = -3.0
    assert error(assert_matches(plain.compiled(), plain, ["fused"]), before) > 10 * TOLERANCE


@pytest.mark.parametrize("gain", [None, -2.0])
def test_a_new_keyword_costs_only_the_block_that_is_given_a_value(unet, monkeypatch, gain):
    plain, before = unet
    monkeypatch.setattr(openaimodel.ResBlock, "forward", later.residual)
    monkeypatch.setattr(openaimodel, "forward_timestep_embed", later.stage)
    modules_of(plain, openaimodel.ResBlock)[-1].gain = gain
    fast = plain.compiled()
    assert (error(assert_matches(fast, plain, [FASTEST]), before) > 10 * TOLERANCE) == (gain is not None)
    assert fast.status.notes == ["an unusual ResBlock runs ComfyUI's own code"] * (gain is not None)


def test_a_vae_with_a_fast_path_of_its_own_gets_ours(models, monkeypatch):
    monkeypatch.setattr(autoencoder.ResnetBlock, "forward", later.vae_block)
    monkeypatch.setattr(autoencoder.Decoder, "forward", later.vae_decoder)
    plain = fp32_vae(models)
    for each in plain.first_stage_model.decoder.modules():
        each.fused_norm = True
    fast = compile_part("VAE", vae=plain)
    actual, expected = (node("VAEDecode", vae=each, samples={"samples": noise(1, 4, 4, 4)}) for each in (fast, plain))
    assert set(vae_status(fast).calls) == {"fused"} and not vae_status(fast).notes
    assert error(actual, expected) < 5e-3


@pytest.fixture
def flux(monkeypatch):
    monkeypatch.setattr(SingleStreamBlock, "forward", later.single_block)
    plain = plain_setup("flux").but(steps=3)
    for block in modules_of(plain, SingleStreamBlock):
        block.choice, block.modulate = later.AttentionChoice(), "adaln"
    return plain


@pytest.mark.usefixtures("own_traces")
@pytest.mark.parametrize("modulate", ["adaln", "rms_adaln"])
def test_kitchens_norms_are_spelled_out_for_the_compiler(flux, monkeypatch, modulate):
    def noted(traced_node):
        graphs.add(traced_node.graph)
        return spelling(traced_node)

    edits, graphs = loaded("compile.comfyui.models.transformer.graph_edits"), set()
    spelling = edits.kitchen_decomposition
    monkeypatch.setattr(edits, "kitchen_decomposition", noted)
    for block in modules_of(flux, SingleStreamBlock):
        block.modulate = modulate
    assert_matches(compiled(flux, backend="inductor"), flux, ["inductor"], BLOCK_TOLERANCE)
    assert graphs and not any("comfy_kitchen" in str(graph) for graph in graphs)


def test_an_attention_that_a_transformers_file_names_is_kept(flux):
    before = flux.sample()
    modules_of(flux, SingleStreamBlock)[1].choice.function = later.lossy_attention
    assert error(assert_matches(compiled(flux), flux, [COMPILED], BLOCK_TOLERANCE), before) > 10 * BLOCK_TOLERANCE


def test_a_closure_for_each_block_that_keeps_values_from_step_to_step(flux):
    def with_closures(setup):
        def around(executor, *args, **kwargs):
            blocks[:] = executor.class_obj.single_blocks
            return executor(*args, **kwargs)

        model, cache, blocks = setup.model.clone(), {}, []
        model.add_wrapper_with_key("diffusion_model", "test", around)
        for number in range(2):
            model.set_model_patch_replace(
                lambda inputs, _, n=number: {"img": later.call_with_a_closure(blocks[n], inputs, cache, n)},
                *("dit", "single_block", number),
            )
        return setup.but(model=model)

    fast = with_closures(compiled(flux))
    assert (
        error(assert_matches(fast, with_closures(flux), [COMPILED], BLOCK_TOLERANCE), flux.sample())
        > 10 * BLOCK_TOLERANCE
    )
    assert fast.status.checks == 2 and fast.status.builds + fast.status.cache_loads <= 3, (
        "two are the single block's pieces"
    )


def test_an_override_that_calls_a_later_hosts_attention_keeps_the_compiled_blocks(flux):
    def override(_, *args, **kwargs):
        return later.lossy_attention(*args, **kwargs)

    before = flux.sample()
    flux.model.model_options["transformer_options"]["optimized_attention_override"] = override
    assert error(assert_matches(compiled(flux), flux, [COMPILED], BLOCK_TOLERANCE), before) > 10 * BLOCK_TOLERANCE


def test_a_unet_of_unknown_blocks_is_still_right():
    shape = {"model_channels": 64, "num_res_blocks": [1, 1], "channel_mult": [1, 2], "transformer_depth": [1, 1]}
    shape |= {"transformer_depth_output": [1] * 4, "transformer_depth_middle": 1, "out_channels": 4, "image_size": 32}
    video = {"extra_ff_mix_layer": True, "use_spatial_context": True, "video_kernel_size": [3, 1, 1]}
    video |= {"merge_strategy": "learned_with_images", "merge_factor": 0.0, "num_classes": "sequential"}
    model = random_model(
        comfy.supported_models.SVD_img2vid, {**shape, **video, "use_spatial_transformer": True, "legacy": False}
    )
    text = [[noise(1, 1, 1024), {"concat_latent_image": noise(1, 4, 8, 8)}]]
    plain = Setup(model, text, text, {"samples": torch.zeros(3, 4, 8, 8)}, steps=2)
    assert_matches(plain.compiled(), plain, ["fused"], BLOCK_TOLERANCE)
