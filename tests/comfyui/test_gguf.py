"""GGUF models run fast and follow their LoRAs. QUICKSTEP_TEST_PACKS puts the real pack in the stand-in's place."""

from collections import Counter
from unittest import mock

import comfy.sd
import pytest
import torch
from changes import lora
from hosting import ON_GPU, TOLERANCE, Setup, assert_matches, error, in_prompt, loaded, model_file, node, noise
from transformer_setups import COMPILED, compiled, plain_setup, prepare, with_lora
from transformer_setups import TOLERANCE as BLOCK_TOLERANCE

pytest.importorskip("gguf")
# The pack unpacks in fp16, and the kernel in fp32.
ROUNDING = 2e-3


@pytest.fixture(scope="module", autouse=True)
def _files_and_compiler(models):
    prepare(models)


@pytest.fixture
def unpacked(monkeypatch):
    """Counts the types that our kernel unpacks."""
    kernel, counts = loaded("compile.ops.kernels.gguf"), Counter()
    usual = kernel.unpack
    monkeypatch.setattr(kernel, "unpack", lambda *inputs: counts.update(inputs[1:2]) or usual(*inputs))
    if not ON_GPU:  # The interpreter is slow to start a program.
        monkeypatch.setattr(kernel, "_GROUPS_OF_A_PROGRAM", 2**14)
        monkeypatch.setattr(kernel, "TILE_ROWS", 256)
    return counts


def load(name):
    return node("UnetLoaderGGUF", unet_name=model_file(f"diffusion_models/{name}"))


def assert_fast(fast, plain):
    return assert_matches(fast, plain, [COMPILED], max(BLOCK_TOLERANCE, ROUNDING))


def test_a_transformer_of_mixed_types_follows_its_loras_with_one_build(unpacked, monkeypatch):
    kernel = loaded("compile.ops.kernels.gguf")
    monkeypatch.setattr(kernel, "unpack_with_lora", with_a_lora := mock.Mock(wraps=kernel.unpack_with_lora))
    plain = plain_setup("flux", load("small-flux.gguf"))
    fast = compiled(plain)
    bare = assert_fast(fast, plain)
    assert unpacked.keys() == {"Q4_0", "Q4_K", "Q5_K", "Q6_K", "Q8_0"} and not fast.status.notes
    assert fast.status.checks == 2
    for strength in (1.5, -1.5):
        assert error(assert_fast(with_lora(fast, strength), with_lora(plain, strength)), bare) > 0.3
        assert (fast.status.builds, fast.status.cache_loads, fast.status.checks) == (0, 0, 0)
    assert with_a_lora.called and error(assert_fast(fast, plain), bare) < ROUNDING


@pytest.mark.thorough
def test_stacked_loras_of_other_kinds_follow_the_hosts_arithmetic(unpacked):
    def patched(setup):
        key = "diffusion_model.single_blocks.1.linear2"
        rows, columns = setup.model.get_model_object(f"{key}.weight").shape
        up, down = noise(rows, 4), noise(4, columns) / columns**0.5
        plain_lora = {f"{key}.lora_up.weight": up, f"{key}.lora_down.weight": down, f"{key}.alpha": torch.tensor(2.0)}
        for weights in (plain_lora, {**plain_lora, f"{key}.dora_scale": up[:, :1].abs()}, {f"{key}.diff": up @ down}):
            model = in_prompt(
                lambda each=weights, base=setup.model: comfy.sd.load_lora_for_models(base, None, each, 0.7, 0)
            )
            setup = setup.but(model=model[0])
        return setup

    plain = plain_setup("flux", load("small-flux.q4k"))
    assert error(assert_fast(patched(compiled(plain)), patched(plain)), plain.sample()) > 10 * BLOCK_TOLERANCE
    assert unpacked.keys() == {"Q4_K"}


@pytest.mark.slow
def test_inductor_builds_it(unpacked):
    plain = plain_setup("flux", load("small-flux.gguf"))
    assert_fast(with_lora(compiled(plain, build=True)), with_lora(plain))
    assert unpacked


@pytest.mark.thorough
def test_a_unet_follows_its_loras(unpacked):
    plain, tolerance = Setup.of(load("small-sd15.gguf"), steps=2), max(TOLERANCE, ROUNDING)
    fast = plain.compiled()
    bare = assert_matches(fast, plain, ["fused"], tolerance)
    assert unpacked.keys() >= {"Q4_0", "Q8_0"}
    assert error(assert_matches(lora(fast, 3.0), lora(plain, 3.0), ["fused"], tolerance), bare) > 10 * tolerance
    assert error(assert_matches(fast, plain, ["fused"], tolerance), bare) < tolerance


@pytest.mark.thorough
def test_a_unet_replays_only_without_a_lora(unpacked, preparations):
    plain, tolerance = Setup.of(load("small-sd15.q4k"), steps=2), max(TOLERANCE, ROUNDING)
    fast = plain.compiled()
    assert_matches(fast, plain, ["fused+graph"], tolerance)
    assert_matches(lora(fast, 3.0), lora(plain, 3.0), ["fused"], tolerance)
    assert "no CUDA graph: a LoRA is added to GGUF weights" in fast.status.line()
    assert_matches(fast, plain, ["fused+graph"], tolerance)


@pytest.mark.gpu
@pytest.mark.usefixtures("lagging_card")
def test_blocks_stay_compiled_when_the_weights_are_offloaded(unpacked):
    def offloading(setup):
        def unload(arguments):
            model.partially_unload(model.offload_device, model.model_size() // 2)
            return arguments["denoised"]

        model = setup.model.clone()
        model.set_model_sampler_post_cfg_function(unload)
        return setup.but(model=model)

    plain = with_lora(plain_setup("flux", load("small-flux.q4k"))).but(steps=4)
    assert_fast(offloading(compiled(plain)), offloading(plain))
