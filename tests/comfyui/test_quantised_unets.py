"""A UNet from an int8 or fp8 file keeps our kernels and its CUDA graph, with the host's own linear layers."""

import json

import comfy.sd
import pytest
import torch
from changes import image_adapter, lora
from comfy import quant_ops
from comfyui_quickstep.bench.random_weights import models_folder
from hosting import FASTEST, ON_GPU, REPLAYED, Setup, assert_matches, error, in_prompt, loaded, model_file
from safetensors.torch import load_file
from transformer_setups import without_room

pytestmark = pytest.mark.usefixtures("fp8_matmuls")
# Rounding a layer's input turns the least difference before it into a whole step of that input.
TOLERANCE = 8e-2 if ON_GPU else 3e-2
FP8, INT8 = {"format": "float8_e4m3fn"}, {"format": "int8_tensorwise"}
FILES = {
    "fp8": (FP8, {"scale": "recalculate"}),
    "fp8 with an input scale": (FP8, {"scale": "recalculate"}),
    "unpacked fp8": ({**FP8, "full_precision_matrix_mult": True}, {"scale": "recalculate"}),
    "int8": (INT8, {"per_channel": True}),
    "rotated int8": (
        {**INT8, "convrot": True, "convrot_groupsize": 16},
        {"per_channel": True, "convrot": True, "convrot_groupsize": 16},
    ),
    "nvfp4": ({"format": "nvfp4"}, {}),
}


def quantised(name, architecture="small-sd15", **more):
    """All linear layers but each cross-attention's key are quantised."""

    def load():
        file, (description, options) = {}, FILES[name]
        for key, weight in load_file(models_folder() / "diffusion_models" / file_name).items():
            if weight.ndim != 2 or "attn2.to_k" in key:
                file[key] = weight
                continue
            layout, layer = quant_ops.QUANT_ALGOS[description["format"]]["comfy_tensor_layout"], key[: -len("weight")]
            file |= quant_ops.QuantizedTensor.from_float(weight, layout, **options).state_dict(key)
            file[layer + "comfy_quant"] = torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)
            if "input scale" in name:  # So large that most inputs round to 0, if the layer heeds it.
                file[layer + "input_scale"] = torch.tensor(2.0**9 if "attn1.to_v" in key else 2.0**-4)
        return comfy.sd.load_diffusion_model_state_dict(file)

    file_name = model_file(f"diffusion_models/{architecture}")
    return Setup.of(in_prompt(load), **{"steps": 2, "cfg": 1.0, **more})


@pytest.mark.parametrize("name", [name for name in FILES if name != "nvfp4"])
@pytest.mark.usefixtures("graphs_on_any_device")
def test_a_file_replays_with_and_without_a_lora(name):
    plain = quantised(name)
    fast = plain.compiled()
    bare = assert_matches(fast, plain, [REPLAYED], TOLERANCE)
    assert fast.status.checks == 1 and not fast.status.notes
    assert_matches(fast, plain, [REPLAYED], TOLERANCE)
    assert fast.status.captures == 0
    patched = assert_matches(lora(fast, 4.0), lora(plain, 4.0), [REPLAYED], TOLERANCE)
    assert error(patched, bare) > 5 * TOLERANCE and fast.status.checks == 0


@pytest.mark.thorough
def test_sdxl_with_linear_projections_on_our_kernels_and_with_a_patch():
    plain = quantised("int8", "small-sdxl", width=2048, size=256 if ON_GPU else 32, steps=1)
    fast = plain.compiled(config="")
    assert_matches(fast, plain, [FASTEST], TOLERANCE)
    assert_matches(image_adapter(fast, 1.0), image_adapter(plain, 1.0), ["fused"], TOLERANCE)


@pytest.mark.usefixtures("dynamic_vram")
@pytest.mark.parametrize("name", ["int8", "fp8 with an input scale"])
@pytest.mark.thorough
def test_paged_weights_that_fit_and_that_do_not(name):
    plain = lora(quantised(name), 4.0)
    fast = plain.compiled()
    assert_matches(fast, plain, [FASTEST], TOLERANCE)
    with pytest.MonkeyPatch.context() as patch:
        memory = loaded("compile.runtime.memory")
        patch.setattr(memory, "best_tier", lambda *_: memory.Tier.PLAIN)
        assert_matches(without_room(fast), without_room(plain), ["fused"], TOLERANCE)
        assert "loaded as they run" in fast.status.line()
    assert_matches(fast, plain, [FASTEST], TOLERANCE)


def test_a_compiler_gives_way_to_our_kernels():
    plain = quantised("int8", steps=1)
    fast = plain.compiled(backend="inductor")
    assert_matches(fast, plain, [FASTEST], TOLERANCE)
    assert "cannot run a quantised UNet, so auto runs" in fast.status.line()


def test_four_bits_stay_plain():
    plain = quantised("nvfp4", steps=1)
    fast = plain.compiled()
    assert not fast.status.forecast.is_fast
    assert_matches(fast, plain, ["host"], 1e-6)
    assert "in a format that has no fast path" in fast.status.line()
