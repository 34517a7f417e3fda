"""Quantize to int8 gives an ordinary ComfyUI int8 model, and leaves its input as it was."""

import re
from types import MethodType

import comfy.sd
import folder_paths
import pytest
import torch
from families import FAMILIES, family_setup, streams_of
from hosting import assert_matches, error, in_prompt, load_unet, loaded, outputs
from hub import downloaded
from safetensors.torch import load_file
from transformer_setups import COMPILED, compiled, plain_setup, prepare, with_lora, without_room

CHANGE = 5e-2
"""How far int8 may move a latent, and how far two right int8 latents may be apart."""


@pytest.fixture(scope="module", autouse=True)
def _files_and_compiler(models):
    prepare(models)


def quantized(setup):
    model, report = outputs("QuickstepQuantizeInt8", model=setup.model)
    return setup.but(model=model), report


def int8_layers(setup):
    modules = setup.model.model.diffusion_model.named_modules()
    return {name for name, each in modules if getattr(each, "quant_format", None) == "int8_tensorwise"}


@pytest.mark.parametrize(
    ("file", "storage"), [("flux", "default"), ("flux", "fp8_e4m3fn"), ("flux.fp8-unpacked", "default")]
)
def test_the_blocks_become_int8_and_the_input_is_unchanged(file, storage):
    plain = plain_setup("flux", load_unet(f"small-{file}", storage))
    before = plain.sample()
    converted, report = quantized(plain)
    assert 1e-3 < error(converted.sample(), before) < CHANGE * (2 if "fp8" in storage else 1)
    assert torch.equal(plain.sample(), before) and not int8_layers(plain)
    errors = {name: float(each) for name, each in re.findall(r"\| `(\S+)` \| ([\d.]+)% \|  \|", report)}
    assert errors.keys() == int8_layers(converted) >= {"double_blocks.0.img_attn.qkv", "single_blocks.1.linear2"}
    assert all(0.2 < each < 1.2 for each in errors.values())
    assert "| `img_in` |  | it is outside the repeated blocks |" in report
    assert converted.model.model_size() < plain.model.model_size() or "fp8" in file + storage


def test_loras_before_and_after_the_node_while_another_is_in_the_weights():
    plain = plain_setup("flux")
    expected = with_lora(plain).sample()
    assert error(with_lora(plain, -2.0).sample(), expected) > 0.5
    merged, bare = quantized(with_lora(plain))[0], quantized(plain)[0]
    assert not merged.model.patches
    assert error(merged.sample(), expected) < CHANGE and error(with_lora(bare).sample(), expected) < 2 * CHANGE
    assert error(bare.sample(), plain.sample()) < CHANGE < error(expected, plain.sample()) / 5


@pytest.mark.thorough
def test_the_patches_of_earlier_nodes_are_kept_and_the_result_compiles():
    plain = plain_setup("flux")
    shifted = plain.patched("ModelSamplingFlux", max_shift=4.0, base_shift=3.0, width=64, height=64)
    shifted.model.set_model_attn1_output_patch(lambda output, _: output * -3)
    converted = quantized(shifted)[0]
    assert error(converted.sample(), shifted.sample()) < CHANGE < error(shifted.sample(), plain.sample()) / 2
    for fast in (compiled(converted), quantized(compiled(shifted))[0]):
        assert_matches(fast, converted, [COMPILED], CHANGE)


@pytest.mark.parametrize("name", ["my flux", " my flux.safetensors\n"])
def test_a_saved_file_is_the_same_model_for_the_hosts_own_loader(name, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    plain = with_lora(plain_setup("flux"))
    converted = plain.patched("QuickstepQuantizeInt8", save_as=name)
    (file,) = (tmp_path / "diffusion_models").iterdir()
    assert file.name == "my flux_00001_.safetensors"
    again = converted.but(model=in_prompt(lambda: comfy.sd.load_diffusion_model(str(file))))
    assert int8_layers(again) == int8_layers(converted) and error(again.sample(), converted.sample()) < 1e-5


def test_the_host_can_load_the_result_a_second_time():
    converted = quantized(plain_setup("flux"))[0]
    again = converted.but(model=in_prompt(lambda: converted.model.clone(force_deepcopy=True)))
    assert again.model.model is not converted.model.model and torch.equal(again.sample(), converted.sample())


@pytest.mark.usefixtures("dynamic_vram")
def test_the_result_is_paged():
    plain = plain_setup("flux")
    converted = quantized(plain)[0]
    assert converted.model.is_dynamic()
    for change in (lambda setup: setup, lambda setup: without_room(with_lora(setup))):
        assert error(change(converted).sample(), change(plain).sample()) < 2 * CHANGE


def test_what_cannot_be_converted_is_named():
    flux = plain_setup("flux").model.clone()
    block = flux.model.diffusion_model.single_blocks[0]
    flux.add_object_patch("diffusion_model.single_blocks.0.forward", MethodType(type(block).forward, block))
    with pytest.raises(Exception, match="outside the output folder"):
        outputs("QuickstepQuantizeInt8", model=flux, save_as="../../elsewhere")
    for model, words in ((load_unet(), "Only a transformer"), (flux, "Put this node before that one")):
        with pytest.raises(ValueError, match=words):
            outputs("QuickstepQuantizeInt8", model=model)
    int8 = load_unet("small-flux.int8")
    assert outputs("QuickstepQuantizeInt8", model=int8)[0] is int8


@pytest.mark.parametrize("change", ["a forward", "a module", "a second card"])
def test_what_another_node_has_done_to_the_model_is_never_dropped(change):
    model = plain_setup("flux").model.clone()
    block = model.model.diffusion_model.single_blocks[0]
    if change == "a forward":
        block.forward = lambda *args, **kwargs: -type(block).forward(block, *args, **kwargs)
    elif change == "a module":
        block.extra = torch.nn.Linear(4, 4)
    else:
        model.set_additional_models("multigpu", [model.clone()])
    with pytest.raises(ValueError, match="Put this node before that one"):
        outputs("QuickstepQuantizeInt8", model=model)


def test_another_branchs_patches_do_not_reach_the_result():
    plain = plain_setup("flux")
    expected, other = quantized(plain)[0].sample(), plain.patched("ModelComputeDtype", dtype="bf16")
    # Dynamic VRAM would leave a patch's weight behind on the module that the patch had replaced.
    activation = torch.nn.Tanh() if plain.model.is_dynamic() else torch.nn.PReLU().bfloat16()
    other.model.add_object_patch("diffusion_model.single_blocks.0.mlp_act", activation.to(plain.model.load_device))
    patched = other.sample()
    assert torch.equal(quantized(plain)[0].sample(), expected) and torch.equal(other.sample(), patched)


QUICK = ("Z-Image", "MiniMax H3", "Wan text-to-video", "LTX-2", "Anima")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES]
)
def test_a_family_stays_close_or_is_refused(name):
    plain = family_setup(name)
    try:
        converted = quantized(plain)[0]
    except ValueError as refusal:
        assert name not in QUICK and "Remove this node" in str(refusal)
        return
    pairs = zip(streams_of(converted.sample()), streams_of(plain.sample()), strict=True)
    assert int8_layers(converted) and all(0 < error(*pair) < 2 * CHANGE for pair in pairs)


def test_the_errors_of_a_trained_t5():
    layers = loaded("compile.comfyui.quantize.layers")
    weights = load_file(*downloaded("google-t5/t5-small", "model.safetensors"))
    matrices = {
        name: each for name, each in weights.items() if re.search(r"encoder\.block.*\.(\w|wi|wo)\.weight", name)
    }
    errors = []
    for name, weight in matrices.items():
        path = name.removesuffix(".weight")
        entries, result = layers.int8_entries(layers.LayerResult(path, weight.numel(), None), weight)
        rotation = loaded("compile.comfyui.int8").hadamard_matrix(256, torch.float32, weight.device)
        restored = ((entries[name] * entries[f"{name}_scale"]).view(-1, 256) @ rotation.T).view_as(weight)
        assert result.error == pytest.approx(error(restored, weight), rel=1e-2)
        errors.append(result.error)
    assert len(errors) == 36 and max(errors) < 0.01
