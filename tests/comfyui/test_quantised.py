"""The quantised files that people download run through compiled blocks, with the host's arithmetic."""

import json
from collections import Counter
from types import SimpleNamespace

import comfy.model_management as management
import comfy.ops
import comfy.sd
import pytest
import torch
from comfyui_quickstep.bench.random_weights import models_folder
from hosting import ON_GPU, assert_matches, error, in_prompt, load_unet, loaded, noise
from safetensors.torch import load_file
from transformer_setups import COMPILED, compiled, plain_setup, prepare, with_lora

quant_ops = pytest.importorskip("comfy.quant_ops")
if "int8_tensorwise" not in quant_ops.QUANT_ALGOS:
    pytest.skip("this ComfyUI has no int8 layers", allow_module_level=True)

# Rounding a layer's input turns the least difference before it into a whole step of that input, so two right latents
# differ by this much. Single layers are held to far less.
TOLERANCE = 8e-2 if ON_GPU else 5e-2
FP8, INT8 = {"format": "float8_e4m3fn"}, {"format": "int8_tensorwise"}
DESCRIPTIONS = {
    "bf16": None,
    "fp8": FP8,
    "int8": {**INT8, "convrot": True},
    "int8-unrotated": INT8,
    "nvfp4": {"format": "nvfp4"},
    "w4a4": {"format": "convrot_w4a4"},
}


@pytest.fixture(scope="module", autouse=True)
def _files_and_compiler(models):
    prepare(models)


@pytest.fixture(autouse=True)
def _a_card_that_multiplies_in_fp8(monkeypatch, fp8_matmuls):
    monkeypatch.setattr(loaded("compile.comfyui.weights.formats.int8").Int8, "pays", lambda _: True)


def linear_layers(setup):
    """Those of the twins."""
    (runner,) = loaded("compile.comfyui.host")._runners[setup.model.model.diffusion_model].values()
    return [layer for region in runner._regions.values() for layer in region.path.twin.model._weights]


def formats_in(setup):
    """How many of them have each format."""
    return Counter(type(layer).__name__ for layer in linear_layers(setup))


def assert_fast(fast, plain, tolerance=TOLERANCE):
    plain.sample()  # Dynamic VRAM rounds a LoRA into the weights only after their first use.
    result = assert_matches(fast, plain, [COMPILED], tolerance)
    assert not fast.status.notes, fast.status.line()
    return result


def is_in_a_block(key, weight):
    return "blocks." in key and key.endswith(".weight") and weight.ndim == 2


def quantised_flux(describe, reshape=lambda key, weight: weight, extras=(), dtype=None):
    """A file that the host's own quantiser has made. `describe` says what each layer is to be."""

    def load():
        file = {}
        for key, weight in load_file(models_folder() / "diffusion_models/small-flux.safetensors").items():
            weight, layer = reshape(key, weight.float()).bfloat16(), key.removesuffix("weight")
            if not is_in_a_block(key, weight) or (description := describe(key)) is None:
                file[key] = weight
                continue
            is_int8 = description["format"] == INT8["format"]
            options = {"per_channel": True, "convrot": "convrot" in description} if is_int8 else {}
            layout = quant_ops.QUANT_ALGOS[description["format"]]["comfy_tensor_layout"]
            options |= {"scale": "recalculate"} if description == FP8 else {}
            file |= quant_ops.QuantizedTensor.from_float(weight, layout, **options).state_dict(key)
            file[layer + "comfy_quant"] = torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)
            file |= {layer + name: value.clone() for name, value in dict(extras).items()}
        with pytest.MonkeyPatch.context() as patch:
            if dtype is not None:
                patch.setattr(management, "unet_manual_cast", lambda *_, **__: dtype)
            return comfy.sd.load_diffusion_model_state_dict(file, {"dtype": dtype})

    return plain_setup("flux", in_prompt(load))


@pytest.mark.parametrize(
    ("file", "formats"),
    [
        ("flux.fp8", {"ScaledFp8"}),
        ("flux.fp8-unpacked", {"Opaque"}),
        ("flux.int8", {"Int8"}),
        ("flux.int8-unrotated", {"Int8"}),
        ("flux.mixed", {"Int8", "ScaledFp8", "Dense"}),
        ("wan.fp8", {"ScaledFp8"}),
        ("krea2.fp8", {"ScaledFp8"}),
    ],
)
def test_a_file_matches_with_loras_before_and_after_the_node(file, formats):
    plain = plain_setup(file.partition(".")[0], load_unet(f"small-{file}"))
    fast = compiled(plain)
    bare = assert_fast(fast, plain)
    assert formats_in(fast).keys() == formats and fast.status.checks > 0
    for ours, strength in ((with_lora(fast, 1.5), 1.5), (compiled(with_lora(plain, -1.5)), -1.5)):
        patched = assert_fast(ours, with_lora(plain, strength))
        assert (ours.status.builds, ours.status.cache_loads, ours.status.checks) == (0, 0, 0)
        assert error(patched, bare) > 0.5
    assert all(hasattr(each, "_qdata") for each in block_weights(plain)) or "Dense" in formats


@pytest.mark.parametrize("name", [*DESCRIPTIONS, "fp8 with an input scale"])
def test_each_layer_does_the_hosts_arithmetic(name):
    """On one input. Unpacking the weight instead, or leaving the input as it is, would be several times as far off."""

    def compare(executor, *args, **kwargs):
        (runner,) = loaded("compile.comfyui.host")._runners[fast.model.model.diffusion_model].values()
        path = runner._regions["single_blocks.0"].path
        result = executor(*args, **kwargs)
        dtype, device = path.backend.target.dtype, path.backend.target.device
        with path.backend.running(fast.status):
            path.twin.binder.bind(SimpleNamespace(dtype=dtype, device=device, patcher=fast.model))
            for host, ours in path.twin.model._pairs:
                if hasattr(ours, "tolerance"):
                    tokens = noise(2, 35, ours.in_features).pow(3).to(device, dtype)
                    errors.append(error(ours(tokens), host(tokens)))
            path.twin.binder.unbind()
        return result

    extras = {"input_scale": torch.tensor(2.0**-6)} if " " in name else {}
    fast, errors = compiled(quantised_flux(lambda _: DESCRIPTIONS[name.split()[0]], extras=extras), build=False), []
    fast.sample()
    fast.model.add_wrapper_with_key("sampler_sample", "test", compare)
    fast.sample()
    assert len(errors) == 3 and max(errors) < (1.2e-2 if ON_GPU else 2e-4), errors


def block_weights(setup):
    return [
        each for key, each in setup.model.model.named_parameters() if is_in_a_block(key, each) and "txtf" not in key
    ]


@pytest.mark.parametrize("file", ["mixed", pytest.param("fp8-unpacked", marks=pytest.mark.slow)])
@pytest.mark.thorough
def test_inductor_builds_it(file):
    plain = plain_setup("flux", load_unet(f"small-flux.{file}"))
    assert_fast(compiled(plain, build=True), plain)


@pytest.mark.skipif(ON_GPU, reason="in bf16 the modes differ by little more than two right results do")
def test_a_card_before_ada_unpacks_the_same_file(monkeypatch):
    multiplied = plain_setup("flux", load_unet("small-flux.fp8")).sample()
    monkeypatch.setattr(management, "SUPPORT_FP8_OPS", False)
    plain = plain_setup("flux", load_unet("small-flux.fp8"))
    fast = compiled(plain)
    assert error(assert_fast(fast, plain, 1e-4), multiplied) > 1e-3
    assert formats_in(fast).keys() == {"Opaque"}


def test_forcing_a_compute_type_switches_to_unpacking_as_in_the_host():
    plain = plain_setup("flux", load_unet("small-flux.fp8"))
    assert_fast(compiled(plain), plain)
    forced = plain.patched("ModelComputeDtype", dtype="bf16" if ON_GPU else "fp32")
    assert_matches(compiled(forced), forced, [COMPILED], TOLERANCE if ON_GPU else 1e-4)
    assert formats_in(forced).keys() == {"ScaledFp8" if forced.model.is_dynamic() else "Opaque"}


def test_an_input_scale_is_followed():
    plain = quantised_flux(lambda _: FP8, extras={"input_scale": torch.tensor(2.0**-10)})
    fast = compiled(plain)
    assert error(assert_fast(fast, plain), quantised_flux(lambda _: FP8).sample()) > 2 * TOLERANCE
    assert formats_in(fast).keys() == {"ScaledFp8"}


def test_fp8_e4m3fn_fast():
    def load():
        file = load_file(models_folder() / "diffusion_models/small-flux.safetensors")
        file = {key: each.to(torch.float8_e4m3fn) for key, each in file.items()}
        return comfy.sd.load_diffusion_model_state_dict(file, {"dtype": torch.float8_e4m3fn, "fp8_optimizations": True})

    plain = plain_setup("flux", in_prompt(load))
    fast = compiled(plain)
    bare = assert_fast(fast, plain)
    assert formats_in(fast).keys() == {"FastFp8"}
    assert error(assert_fast(with_lora(fast, 1.5), with_lora(plain, 1.5)), bare) > 0.5


@pytest.mark.parametrize("name", ["nvfp4", "w4a4"])
def test_one_layer_in_four_bits_is_called_inside_a_compiled_block(name):
    plain = quantised_flux(lambda key: DESCRIPTIONS[name if key == "single_blocks.1.linear2.weight" else "int8"])
    fast = compiled(plain)
    assert_fast(fast, plain, 3 * TOLERANCE)
    assert (formats_in(fast)["Opaque"], fast.status.checks) == (1, 3)


@pytest.mark.parametrize(("form", "ours"), [("fp8", "Opaque"), ("int8", "Int8")])
def test_a_layer_that_is_narrower_than_the_host_declares(form, ours, models, monkeypatch):
    """The host works out Krea 2's feed-forward width, and does not hold a quantised file to it."""

    def load():
        file = load_file(models(name) / f"{name}.safetensors")
        for key, weight in file.items():
            if key.startswith("blocks.") and ".mlp." in key and weight.ndim == 2:
                file[key] = weight[:1024, :1024].contiguous()
        return comfy.sd.load_diffusion_model_state_dict(file)

    name = f"diffusion_models/small-krea2.{form}"
    monkeypatch.setattr(management, "supports_fp8_compute", lambda *_: False)  # Else the host fails on this file.
    plain = plain_setup("krea2", in_prompt(load))
    assert plain.model.model.diffusion_model.blocks[0].mlp.up.out_features > 1024
    fast = compiled(plain)
    assert_fast(fast, plain)
    assert formats_in(fast).keys() == {ours} and max(each.out_features for each in linear_layers(fast)) == 1024


def test_a_layout_with_an_unknown_field_set_is_left_to_the_host(monkeypatch):
    """On some cards comfy-kitchen stores an int8 weight in tiles."""
    formats = loaded("compile.comfyui.weights.formats")
    layer = plain_setup("flux", load_unet("small-flux.int8")).model.model.diffusion_model.single_blocks[0].linear1
    if not hasattr(layer.weight._params, "tiled"):
        pytest.skip("this comfy-kitchen has no tiled layout")
    assert any(each.reads(layer) for each in formats.FORMATS)
    object.__setattr__(layer.weight._params, "tiled", True)
    assert not any(each.reads(layer) for each in formats.FORMATS)


def test_two_models_of_one_kind_share_their_build():
    first, second = (plain_setup("flux", load_unet(name)) for name in ("small-flux.int8", "small-flux.int8@2"))
    one, fast = assert_fast(compiled(first), first), compiled(second)
    assert error(assert_fast(fast, second), one) > 0.5
    assert (fast.status.builds, fast.status.cache_loads, fast.status.checks) == (0, 0, 2)


def heavy_tailed(key, weight):
    """Student's t in the weights, sharp attention, and channels in the stream that are a hundred times the rest."""
    seed = len(key) + weight.numel()
    if key.startswith(("img_in", "txt_in")):
        gains = torch.where(torch.arange(len(weight)) % 97 == 5, 100.0, 1.0)
        return (weight.T * gains).T if weight.ndim == 2 else weight * gains
    if not is_in_a_block(key, weight):
        return weight * 2.5 if "query_norm" in key or "key_norm" in key else weight
    return weight * 0.6 / noise(3, *weight.shape, seed=seed).square().mean(0).sqrt()


@pytest.mark.parametrize(
    ("name", "build"),
    [("w4a4", False), ("fp8", False), *(pytest.param(name, True, marks=pytest.mark.slow) for name in DESCRIPTIONS)],
)
@pytest.mark.parametrize("is_patched", [False, True], ids=["whole", "in pieces"])
def test_with_outliers_in_bf16_a_right_block_passes_and_one_that_is_a_tenth_off_fails(
    name, build, is_patched, monkeypatch
):
    def override(usual, *args, **kwargs):
        return usual(*args, **kwargs)

    tracing = loaded("compile.comfyui.models.transformer.tracing")
    monkeypatch.setattr(tracing, "attention_is_replaceable", lambda _: True)
    for fault in (1.0, 1.1):
        plain = quantised_flux(lambda _: DESCRIPTIONS[name], heavy_tailed, dtype=torch.bfloat16)
        if is_patched:
            plain.model.model_options["transformer_options"]["optimized_attention_override"] = override
        with monkeypatch.context() as patch:
            (plant_in_the_builds if is_patched else plant_in_the_twins)(patch, fault)
            fast = compiled(plain, build=build or ON_GPU)
            fast.sample()
        assert (fast.paths == {COMPILED}) == (fault == 1), fast.status.line()
        assert ("off in its self-check" in fast.status.line()) == (fault != 1)
    torch._dynamo.reset()


def plant_in_the_twins(monkeypatch, fault):
    """Scales what each block adds to its streams by `fault`."""

    def faulty(compiled_block, block, call):
        names = [name for name in ("img", "txt") if name in call.kwargs]
        before = [call.kwargs[name].clone() for name in names] or [call.args[0].clone()]
        result = usual(compiled_block, block, call)
        after = result if isinstance(result, tuple) else (result,)
        scaled = [(old + (new.float() - old) * fault).to(new.dtype) for old, new in zip(before, after, strict=True)]
        return tuple(scaled) if isinstance(result, tuple) else scaled[0]

    kind = loaded("compile.backends.dynamo.blocks").CompiledWholeBlock
    usual = kind.__call__
    monkeypatch.setattr(kind, "__call__", faulty)


def plant_in_the_builds(monkeypatch, fault):
    """Scales by `fault` what each built piece adds to the streams that it writes to. Its traced graph stays right."""

    def with_the_fault(traced, built, written, is_repeatable):
        def faulty(*inputs):
            before = [inputs[place].clone() for place in written]
            result = built(*inputs)
            for place, old in zip(written, before, strict=True):
                inputs[place].copy_(old + (inputs[place].float() - old) * fault)
            return result

        return usual(traced, faulty, written, is_repeatable)

    builds = loaded("compile.backends.dynamo.blocks")
    usual = builds.TracedPiece
    torch._dynamo.reset()
    monkeypatch.setattr(builds, "TracedPiece", with_the_fault)


@pytest.mark.usefixtures("dynamic_vram", "traceable_cpu_attention")
def test_a_pieces_check_is_not_the_first_use_of_a_layer_with_a_lora(monkeypatch):
    """The host rounds a LoRA into a weight after that use. Other strides make a new piece in the LoRA's blocks."""

    def override(usual, *args, **kwargs):
        result = usual(*args, **kwargs)
        return result.mT.contiguous().mT if kwargs["transformer_options"]["block_index"] == 1 else result

    monkeypatch.setattr(loaded("compile.comfyui.weights.formats"), "FORMATS", ())
    plain = with_lora(plain_setup("flux", load_unet("small-flux.fp8-unpacked")), 1.5)
    plain.model.model_options["transformer_options"]["optimized_attention_override"] = override
    assert_matches(compiled(plain), plain, [COMPILED], TOLERANCE)


@pytest.mark.usefixtures("dynamic_vram")
@pytest.mark.parametrize("file", ["mixed", "fp8-unpacked"])
def test_a_lora_is_followed_through_evictions_and_without_any_room(file):
    def short_of_room(setup):
        def evict(arguments):
            steps.append(None)
            if len(steps) > 1:
                model._vbar_get().free_memory(2**40)
            if len(steps) == 2:
                model._vbar_get().prioritize()
            return arguments["denoised"]

        model, steps = setup.model.clone(), []
        model.set_model_sampler_post_cfg_function(evict)
        return setup.but(model=model, steps=4)

    plain = with_lora(plain_setup("flux", load_unet(f"small-flux.{file}")), 1.5)
    fast = compiled(plain)
    assert_matches(short_of_room(fast), short_of_room(plain), [COMPILED], TOLERANCE)
    assert not fast.status.notes
