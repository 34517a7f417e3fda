"""Compile UNet gives plain ComfyUI's picture, on the path that it claims."""

import json

import comfy.ops
import pytest
import torch
from changes import lora
from comfyui_quickstep.compile.config.settings import FUSION_NAMES
from hosting import (
    FASTEST,
    ON_GPU,
    QUICK,
    REPLAYED,
    TOLERANCE,
    Setup,
    assert_matches,
    compile_unet,
    error,
    load_unet,
    loaded,
    node,
)
from safetensors.torch import load_file


def brief(setup):
    """As little work as will do, where Triton's interpreter has to do it."""
    return setup if ON_GPU else setup.but(steps=1, cfg=1.0, latent_image={"samples": torch.zeros(1, 4, 4, 4)})


@pytest.fixture
def plain():
    return Setup.of(load_unet())


@pytest.mark.parametrize(
    ("name", "width"),
    [
        ("small-sd15", 768),
        pytest.param("small-sd21", 1024, marks=pytest.mark.slow),
        pytest.param("small-sdxl", 2048, marks=pytest.mark.slow),
        pytest.param("small-refiner", 1280, marks=pytest.mark.slow),
    ],
)
def test_each_family_runs_on_our_kernels(name, width):
    plain = brief(Setup.of(load_unet(name), width))
    fast = plain.compiled(config="")
    assert_matches(fast, plain)
    assert (fast.status.checks, fast.status.notes) == (1, [])


def test_layers_made_lazily_as_under_dynamic_vram(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("comfy.memory_management.aimdo_enabled", True)
        patch.setattr("comfy.utils.load_torch_file", lambda file, **_: (load_file(file), {}))
        plain = Setup.of(load_unet()).patched("ModelComputeDtype", dtype="default" if ON_GPU else "fp32")
    layer = plain.model.get_model_object("diffusion_model.middle_block.1.transformer_blocks.0.attn1.to_q")
    assert "bias" not in layer._parameters, "the host did not make the layer lazily"
    assert_matches(plain.compiled(), plain)


def test_an_inpainting_model_takes_its_extra_channels():
    plain = Setup.of(load_unet("small-sd15-inpaint"))
    assert_matches(plain.compiled(), plain)


def test_the_input_model_stays_bit_identical(plain):
    before = plain.sample_repeatably()
    weights = {name: tensor.cpu().clone() for name, tensor in plain.model.model.state_dict().items()}
    assert_matches(lora(plain.compiled()), lora(plain))
    assert torch.equal(plain.sample(), before)
    for name, tensor in plain.model.model.state_dict().items():
        assert torch.equal(tensor.cpu(), weights[name]) and tensor.stride() == weights[name].stride()
    assert not any(plain.model.wrappers.values())
    assert not any("forward" in vars(module) for module in plain.model.model.modules())


@pytest.mark.parametrize("fusion", FUSION_NAMES)
def test_each_fusion_has_an_off_switch(plain, fusion):
    switches = {**json.loads(QUICK or "{}").get("fusions", {}), fusion: False}
    assert_matches(plain.compiled(config=json.dumps({"fusions": switches})), plain)


def test_without_channels_last_or_graphs(plain, preparations):
    plain = brief(plain)
    assert_matches(plain.compiled(config="", channels_last=False, cuda_graphs=False), plain, ["fused"])


def test_a_second_run_prepares_nothing(plain, preparations):
    fast = plain.compiled()
    fast.sample()
    assert (len(preparations), fast.status.captures, fast.status.checks) == (1, 1, 1)
    second = fast.sample()
    status = fast.status
    assert (status.builds, status.captures, status.checks, status.calls) == (0, 0, 0, {REPLAYED: 3})
    assert len(preparations) == 1
    assert torch.equal(fast.sample(), second)


@pytest.mark.usefixtures("dynamic_vram")
def test_no_page_stays_pinned_between_steps_and_evicted_weights_come_back(graphs_on_any_device):
    plain = Setup.of(load_unet())
    fast, pinned = lora(plain.compiled()), []

    def evict(arguments):
        pages = fast.model._vbar_get()
        pinned.extend(page for page in pages.get_residency() if page & 2)
        pages.free_memory(2**40)
        pages.prioritize()
        return arguments["denoised"]

    fast.model.set_model_sampler_post_cfg_function(evict)
    assert_matches(fast, lora(plain), [REPLAYED])
    assert not pinned and fast.status.captures == (1 if ON_GPU else 3), "only the imitation moves its pages"


def test_running_the_node_again_keeps_what_was_prepared(plain, preparations):
    plain.compiled().sample()
    again = plain.compiled()
    assert_matches(again, plain, [REPLAYED])
    assert (len(preparations), again.status.captures, again.status.checks) == (1, 0, 0)


def test_a_new_size_builds_nothing(plain, preparations):
    fast = plain.compiled()
    fast.sample()
    latent = {"samples": torch.zeros(3, 4, 9, 13)}
    assert_matches(fast.but(latent_image=latent), plain.but(latent_image=latent), [REPLAYED])
    assert (fast.status.builds, fast.status.cache_loads, fast.status.captures, len(preparations)) == (0, 0, 1, 1)


def test_lora_changes_need_no_rebuild(plain, preparations):
    fast = plain.compiled()
    fast.sample()
    results = []
    for strength in (1.0, 0.5, 0.0, 1.0):
        results.append(lora(fast, strength).sample())
        assert (fast.paths, fast.status.builds, fast.status.checks, len(preparations)) == ({REPLAYED}, 0, 0, 1)
    for result, strength in zip(results, (1.0, 0.5, 0.0, 1.0), strict=True):
        assert_matches(lora(fast, strength), lora(plain, strength), [REPLAYED])
        assert error(result, lora(plain, strength).sample()) < 0.1 * error(results[0], results[1])


def test_the_later_of_two_nodes_is_in_charge(plain):
    first = plain.compiled(cuda_graphs=False)
    assert_matches(first.compiled(), plain)
    assert not first.status.calls


def test_fused_names_the_settings_that_it_ignores(plain):
    config = json.dumps({**json.loads(QUICK or "{}"), "options": {"max_autotune": True}})
    fast = plain.compiled(backend="fused", mode="max-autotune", config=config)
    fast.sample()
    assert fast.paths == {FASTEST}
    assert "mode, max_autotune" in fast.status.line()


def test_a_bad_config_is_refused_by_the_node(plain):
    with pytest.raises(loaded("compile.config.text").SettingsError, match='Did you mean "fusions"'):
        compile_unet(plain.model, config='{"fusion": {}}')


@pytest.mark.parametrize("storage", ["fp8_e4m3fn", "fp8_e5m2"])
def test_fp8_storage_with_a_lora(storage):
    plain = lora(Setup.of(load_unet(weight_dtype=storage)))
    plain.sample()  # Dynamic VRAM rounds a LoRA into the weights only after their first use.
    assert_matches(plain.compiled(), plain)


@pytest.mark.parametrize("storage", ["default", "fp8_e4m3fn"])
@pytest.mark.usefixtures("fp8_matmuls")
def test_the_layers_that_the_fast_flag_picks(monkeypatch, storage):
    with monkeypatch.context() as patch:
        patch.setattr(comfy.ops, "pick_operations", lambda *_, **__: comfy.ops.fp8_ops)
        plain = Setup.of(load_unet(weight_dtype=storage), steps=1)
    assert_matches(plain.compiled(), plain, tolerance=TOLERANCE if storage == "default" else 5e-2)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bf16", 6e-2), ("fp32", 3e-3)])
def test_other_compute_types(plain, dtype, tolerance):
    plain = plain.patched("ModelComputeDtype", dtype=dtype).but(steps=2)
    assert_matches(plain.compiled(), plain, tolerance=tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("outliers", [False, True])
def test_our_error_is_no_worse_than_plain_half_precision(outliers, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = load_unet().clone()
    if outliers:
        # Real checkpoints have channels with large means.
        keys = [key for key in model.model.state_dict() if key.endswith(("in_layers.2.bias", "proj_in.bias"))]
        model.add_patches({key: ("diff", (torch.arange(320).remainder(37).eq(0) * 40.0 + 20,)) for key in keys})
    plain = Setup.of(model)
    fast = plain.compiled()
    ours, theirs = fast.sample(), plain.sample()
    exact = plain.but(model=node("ModelComputeDtype", model=model, dtype="fp32")).sample()
    assert fast.paths == {FASTEST}
    assert error(ours, exact) <= 1.25 * error(theirs, exact)
