"""A LoRA is merged once into the layers that get no page on the card, where RAM is free."""

from types import SimpleNamespace

import comfy.model_management as management
import comfy.model_patcher
import comfy.pinned_memory
import pytest
import torch
from families import family_setup
from hosting import ON_GPU, error, in_prompt, load_unet, loaded, not_foreign, unload_models
from transformer_setups import COMPILED, TOLERANCE, compiled, plain_setup, prepare, with_lora, without_room

GIB = 2**30
pytestmark = pytest.mark.usefixtures("dynamic_vram", "fp8_matmuls")


@pytest.fixture(scope="module", autouse=True)
def _files_and_compiler(models):
    prepare(models)


@pytest.fixture(autouse=True)
def ram(monkeypatch):
    """What Quickstep is told of the RAM, and what it has pinned. On a CPU the host's pins are imitated."""
    state = SimpleNamespace(total=64 * GIB, available=40 * GIB, pinned=set(), merges=[])
    pin, unpin = (management.pin_memory, management.unpin_memory) if ON_GPU else (lambda _: True,) * 2
    merge = comfy.model_patcher.LowVramPatch.__call__

    def counted(patch, weight):
        state.merges.append(patch.key)
        return merge(patch, weight)

    def pin_layer(module, subset="weights", size=None):
        vars(module).setdefault("_pins", {}).setdefault(subset, {"pin": torch.empty(0)})

    def drop_pins(patcher, *_, **__):
        for module in patcher.model.modules():
            vars(module).pop("_pins", None)
        return 0

    monkeypatch.setattr(
        loaded("compile.comfyui.weights.merged"), "psutil", SimpleNamespace(virtual_memory=lambda: state)
    )
    monkeypatch.setattr(comfy.model_patcher.LowVramPatch, "__call__", not_foreign(counted))
    monkeypatch.setattr(management, "pin_memory", lambda memory: state.pinned.add(memory.data_ptr()) or pin(memory))
    monkeypatch.setattr(management, "unpin_memory", lambda each: state.pinned.discard(each.data_ptr()) or unpin(each))
    if not ON_GPU:
        monkeypatch.setattr(management, "MAX_PINNED_MEMORY", 25 * GIB)
        monkeypatch.setattr(management, "ensure_pin_registerable", lambda *_, **__: True)
        monkeypatch.setattr(comfy.pinned_memory, "get_pin", lambda *_, **__: None)
        monkeypatch.setattr(comfy.pinned_memory, "pin_memory", pin_layer)
        monkeypatch.setattr(comfy.model_patcher.ModelPatcherDynamic, "partially_unload_ram", drop_pins)
    return state


def merges_in_blocks(setup, ram):
    """The latent, and how often the host has merged a LoRA into a layer of the second single block."""
    ram.merges.clear()
    latent = setup.sample()
    assert setup.paths == {COMPILED}, setup.status.line()
    return latent, ram.merges.count("diffusion_model.single_blocks.1.linear1.weight")


def paged(setup, *strengths):
    for strength in strengths:
        setup = with_lora(setup, strength)
    return without_room(setup)


@pytest.mark.parametrize("file", ["flux", "flux.int8", "flux.fp8"])
def test_each_set_of_loras_is_merged_once_and_gives_the_same_picture(file, ram):
    plain = plain_setup("flux", load_unet(f"small-{file}")).but(steps=4)
    fast, tolerance = compiled(plain), 8e-2 if "." in file else TOLERANCE
    ram.available = 15 * GIB
    paged(fast, 1.0).sample_repeatably()
    merged_at_each_step, count = merges_in_blocks(paged(fast, 1.0), ram)
    assert count == 4 and not ram.pinned
    ram.available, latents = 40 * GIB, []
    for strengths in ((1.0,), (-2.0,), (1.0, 2.0)):
        setup = paged(fast, *strengths)
        (first, count), (second, later_count) = (merges_in_blocks(setup, ram) for _ in range(2))
        assert (count, later_count) == (1, 0) and torch.equal(first, second)
        assert error(first, paged(plain, *strengths).sample()) < tolerance
        assert all(error(first, other) > 0.3 for other in latents)
        latents.append(first)
    assert torch.equal(latents[0], merged_at_each_step)


def test_the_ram_goes_back_when_the_host_asks_and_when_the_lora_is_gone(ram):
    fast = compiled(plain_setup("flux", load_unet("small-flux.int8")))
    setup = paged(fast, 1.0)
    expected = setup.sample_repeatably()
    for free in (lambda: in_prompt(lambda: management.free_pins(2**60, evict_active=True)), unload_models):
        assert ram.pinned
        free()
        assert not ram.pinned
        latent, count = merges_in_blocks(setup, ram)
        assert count == 1 and torch.equal(latent, expected)
    assert error(paged(fast).sample(), expected) > 0.1 and not ram.pinned


def test_a_layer_that_gets_a_page_again_moves_back_to_the_card(ram):
    setup = with_lora(compiled(plain_setup("flux", load_unet("small-flux.int8"))))
    expected = without_room(setup).sample_repeatably()
    latent, count = merges_in_blocks(setup, ram)
    layer = setup.model.model.diffusion_model.single_blocks[1].linear1
    assert count == 1 and layer._v_signature is not None and torch.equal(latent, expected)


@pytest.mark.usefixtures("traceable_cpu_attention")
def test_nothing_is_kept_for_a_model_that_fetches_its_own_blocks(ram):
    setup = paged(compiled(family_setup("MiniMax H3")), 0.5)
    setup.sample()
    assert setup.paths == {COMPILED} and ram.merges and not ram.pinned
