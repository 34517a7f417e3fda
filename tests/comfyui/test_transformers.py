"""Transformers run through compiled blocks, and give plain ComfyUI's latent."""

import itertools

import comfy.ops
import pytest
from families import family_setup, resized, streams_of
from hosting import ON_GPU, assert_matches, error, fail_after_piece, load_unet, node, unload_models
from transformer_setups import COMPILED, FUSES, MODELS, TOLERANCE, compiled, plain_setup, prepare, sized, with_lora


@pytest.fixture(scope="module", autouse=True)
def _files_and_compiler(models):
    prepare(models)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "flux" else pytest.mark.slow) for name in MODELS]
)
def test_compiled_blocks_match_with_and_without_a_lora(name):
    plain = plain_setup(name)
    fast = compiled(plain, build=True)
    bare = assert_matches(fast, plain, [COMPILED], TOLERANCE)
    assert fast.status.checks == (2 if name in ("flux", "z-image") else 1) and not fast.status.notes
    patched = assert_matches(with_lora(fast), with_lora(plain), [COMPILED], TOLERANCE)
    assert (fast.status.builds, fast.status.cache_loads) == (0, 0)
    assert error(patched, bare) > 2 * TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_no_change_of_size_compiles(name):
    plain = plain_setup(name)
    fast = compiled(plain, build=True)
    fast.sample()
    for size in ({"height": 10, "width": 14}, {"tokens": 37}, {"height": 16, "width": 6, "tokens": 70}, {}):
        assert_matches(sized(fast, name, **size), sized(plain, name, **size), [COMPILED], TOLERANCE)
        assert (fast.status.builds, fast.status.cache_loads) == (0, 0), size


@pytest.mark.parametrize(
    "name",
    [
        "MiniMax H3",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in (
                "MiniMax H3 with a keyframe",
                "LTX-2",
                "LTX-2.3 image-to-video",
                "HunyuanVideo image-to-video",
                "Anima",
            )
        ),
    ],
)
@pytest.mark.usefixtures("traceable_cpu_attention")
def test_the_numbers_that_a_block_is_given_are_sizes_too(name):
    """H3's blocks are told where each kind of token ends, and LTX-2's how many tokens a frame has."""
    plain = family_setup(name).but(steps=3)
    fast = compiled(plain, build=name != "MiniMax H3" or ON_GPU)
    fast.sample()
    for size in ({"tokens": 23}, {"frames": 4, "height": 10, "width": 14}, {"tokens": 41, "frames": 2}):
        actual, expected = (streams_of(resized(each, name, **size).sample())[0] for each in (fast, plain))
        assert fast.paths == {COMPILED} and error(actual, expected) < TOLERANCE
        assert (fast.status.builds, fast.status.cache_loads) == (0, 0), size


def test_a_patch_around_a_block_runs_with_compiled_blocks():
    def patched(setup):
        model = setup.model.clone()
        model.set_model_patch_replace(lambda inputs, _: inputs, "dit", "single_block", 1)
        return setup.but(model=model)

    plain = plain_setup("flux")
    assert_matches(patched(compiled(plain)), patched(plain), [COMPILED], TOLERANCE)


@pytest.mark.parametrize("with_a_patch", [True, False])
@pytest.mark.parametrize("failing_call", [1, 6])
def test_a_block_that_fails_half_way_spoils_nothing_and_runs_no_patch_twice(monkeypatch, with_a_patch, failing_call):
    def patched(setup):
        def counting(inputs, host):
            return {**host["original_block"](inputs), "txt": inputs["txt"] * next(counted)}

        model, counted = setup.model.clone(), itertools.count(1)
        if with_a_patch:
            model.set_model_patch_replace(counting, "dit", "double_block", 0)
        return setup.but(model=model)

    plain = plain_setup("flux")
    compiled(plain).sample()  # After another test's rebound global, the first call of a block may still be in pieces.
    fail_after_piece(monkeypatch, failing_call)
    fast = patched(compiled(plain))
    assert_matches(fast, patched(plain), ["host"] if failing_call == 1 else [COMPILED, "host"], TOLERANCE)
    assert "memory ran out" in fast.status.line()
    assert_matches(patched(compiled(plain)), patched(plain), [COMPILED], TOLERANCE)


@pytest.mark.usefixtures("dynamic_vram")
def test_blocks_follow_weights_that_are_evicted_or_do_not_fit():
    plain = with_lora(plain_setup("flux")).but(steps=4)
    fast, steps = compiled(plain), []

    def evict(arguments):
        steps.append(arguments["sigma"])
        if len(steps) > 1:
            fast.model._vbar_get().free_memory(2**40)
        if len(steps) == 2:
            fast.model._vbar_get().prioritize()  # After step 3 it has no room at all.
        return arguments["denoised"]

    fast.model.set_model_sampler_post_cfg_function(evict)
    assert_matches(fast, plain, [COMPILED], TOLERANCE)


def test_fp8_storage():
    plain = plain_setup("flux").but(model=load_unet("small-flux", "fp8_e4m3fn"))
    assert_matches(compiled(plain), plain, [COMPILED], TOLERANCE)


def test_the_layers_that_the_fast_flag_picks(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(comfy.ops, "pick_operations", lambda *_, **__: comfy.ops.fp8_ops)
        plain = plain_setup("flux")
    assert_matches(compiled(plain), plain, [COMPILED], TOLERANCE)


@pytest.mark.skipif(FUSES, reason="the fuser runs here")
def test_the_fused_back_end_says_that_it_needs_an_nvidia_card():
    plain = plain_setup("flux")
    fast = plain.but(model=node("QuickstepCompileUNet", model=plain.model, backend="fused"))
    assert_matches(fast, plain, ["host"], 1e-6)
    assert "needs an NVIDIA card; set backend to inductor" in fast.status.line()


@pytest.mark.parametrize(("name", "kinds"), [("wan", 1), ("krea2", 1), ("flux", 2)])
def test_each_kind_of_block_is_built_once(name, kinds):
    """Wan's first block is given other strides, and Krea 2's are told their number."""
    plain = plain_setup(name)
    fast = compiled(plain, dynamic="off", channels_last=False)  # Settings that no other test has built for.
    assert_matches(fast, plain, [COMPILED], TOLERANCE)
    assert fast.status.builds + fast.status.cache_loads == kinds


@pytest.mark.usefixtures("lagging_card", "fp8_matmuls")
@pytest.mark.parametrize("file", ["wan", "wan.fp8"])
def test_blocks_stay_compiled_when_the_static_loader_offloads_a_third_with_a_lora(file, monkeypatch):
    def offloading(setup):
        def unload(executor, *args, **kwargs):
            model.partially_unload(model.offload_device, model.model_size() * 3 // 4)
            blocks = model.model.diffusion_model.blocks
            patched.append(sum(bool(getattr(each, "weight_function", None)) for each in blocks.modules()))
            return executor(*args, **kwargs)

        model = setup.model.clone()
        model.add_wrapper_with_key("sampler_sample", "test", unload)
        return setup.but(model=model)

    monkeypatch.setattr(comfy.model_patcher, "CoreModelPatcher", comfy.model_patcher.ModelPatcher)
    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", False)
    bare, patched, tolerance = plain_setup("wan", load_unet(f"small-{file}")), [], 0.08 if "." in file else TOLERANCE
    plain = with_lora(bare, 2.0)
    fast = compiled(plain)
    result = assert_matches(offloading(fast), offloading(plain), [COMPILED], tolerance)
    assert min(patched) > 0 and error(result, bare.sample()) > 5 * tolerance
    unload_models()
    assert_matches(fast, plain, [COMPILED], tolerance)
