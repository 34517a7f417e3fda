"""Compile ControlNet gives plain ComfyUI's result with a Control-LoRA, whose model is built anew for each run."""

import copy
import gc
import weakref

import comfy.controlnet
import pytest
import torch
from changes import apply_control, lora, lora_hook_with_keyframes
from comfy.controlnet import ControlLora, ControlLoraOps
from hosting import (
    FASTEST,
    ON_GPU,
    REPLAYED,
    Setup,
    compile_part,
    error,
    in_prompt,
    load_unet,
    loaded,
    model_file,
    noise,
    unload_models,
)
from safetensors.torch import load_file


@pytest.fixture
def control(models):
    """As the real files do, it has the whole of its own layers and of the norms, and low-rank parts for the rest."""
    weights = {"lora_controlnet": torch.zeros(0)}
    file = models("controlnet/small-sd15") / "controlnet" / model_file("controlnet/small-sd15")
    for seed, (name, weight) in enumerate(load_file(file).items()):
        name = name.removeprefix("control_model.")
        if weight.ndim == 1 or name.startswith(("input_hint_block", "zero_convs", "middle_block_out")):
            weights[name] = weight
        else:
            layer, ones = name.removesuffix("weight"), [1] * (weight.ndim - 2)
            weights[f"{layer}up"] = noise(len(weight), 4, *ones, seed=seed) / 4
            weights[f"{layer}down"] = noise(4, *weight.shape[1:], seed=seed) * weight[0].numel() ** -0.5
    return in_prompt(lambda: comfy.controlnet.load_controlnet_state_dict(weights))


@pytest.fixture
def fast(control):
    return compile_part("ControlNet", control_net=control)


def status_of(control):
    return control.quickstep.node.status


def assert_same(setup, fast, control, other, path=FASTEST, apply=apply_control):
    """`other` is what a wrong result would look like."""
    actual = apply(setup, fast).sample()
    assert set(status_of(fast).calls) == {path}, status_of(fast).line()
    expected = apply(setup, control).sample()
    assert error(actual, expected) < 0.05 * error(other, expected)
    return expected


def plain_setup(name="small-sd15"):
    return Setup.of(load_unet(name), steps=2)


def settled(setup):
    """Dynamic VRAM rounds a LoRA into the weights only after their first use."""
    setup.sample()
    return setup


@pytest.mark.parametrize("compile_the_unet", [True, False])
def test_it_follows_the_unets_weights_with_one_twin_and_one_graph(control, fast, preparations, compile_the_unet):
    def prepared(setup):
        return settled(setup.compiled() if compile_the_unet else setup)

    plain = prepared(plain_setup())
    first = assert_same(plain, fast, control, plain.sample(), REPLAYED)
    assert (status_of(fast).checks, status_of(fast).captures) == (1, 1)
    for setup in (prepared(lora(plain)), prepared(plain_setup("small-sd15@2")), plain):
        twins = len(preparations)
        assert_same(setup, fast, control, setup.sample(), REPLAYED)
        assert (status_of(fast).checks, status_of(fast).captures, len(preparations)) == (0, 0, twins)
    assert error(apply_control(plain, control).sample(), first) < 1e-6
    assert type(fast.copy()) is ControlLora and not hasattr(control.copy(), "control_model")


def test_a_new_node_on_the_same_loader_is_ready(control, fast):
    plain = plain_setup()
    apply_control(plain, fast).sample()
    again = compile_part("ControlNet", control_net=fast)
    assert status_of(again).line().startswith("Ready")
    assert_same(plain, again, control, plain.sample())
    assert status_of(again).checks == 0


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
def test_another_pack_may_copy_it(control, fast, copied):
    def sample(link):
        positive = [[text, {**extras, "control": link}] for text, extras in plain.positive]
        return plain.but(positive=positive).sample()

    plain, hint = plain_setup(), noise(1, 3, 64, 64).sigmoid()
    actual = sample(copied(fast.copy().set_cond_hint(hint)))
    assert set(status_of(fast).calls) == {FASTEST}
    expected = sample(control.copy().set_cond_hint(hint))
    assert error(actual, expected) < 0.05 * error(plain.sample(), expected)


def test_one_that_is_never_cleaned_up_does_not_keep_the_unets_patcher(fast):
    """As after a cancel."""
    patcher = plain_setup().model.clone()
    patcher.pre_run()
    in_prompt(lambda model=patcher.model: fast.pre_run(model, lambda percent: percent))
    patcher.cleanup()
    patcher = weakref.ref(patcher)
    in_prompt(gc.collect)
    assert patcher() is None


def test_a_chain_adds_the_low_rank_weights_once_in_a_run(control, fast, monkeypatch):
    def chain(setup, link):
        return apply_control(apply_control(setup, link, 0.9), link, 0.7, seed=6)

    module, filled = loaded("compile.comfyui.models.controlnet.control_lora"), []
    fill, plain = module._fill, plain_setup().compiled()
    if not ON_GPU:  # As under Dynamic VRAM.
        monkeypatch.setattr(module, "_lends_its_tensors", lambda _: False)
    monkeypatch.setattr(module, "_fill", lambda layer, host: filled.append(layer) or fill(layer, host))
    assert_same(plain, fast, control, apply_control(plain, control, 0.9).sample(), apply=chain)
    assert len(filled) == len(set(filled)) > 0


def test_two_that_share_some_tensors_keep_their_own_weights(control, fast):
    def chain(setup, links):
        return apply_control(apply_control(setup, links[0]), links[1], seed=6).sample()

    weights = {name: -each if name.endswith(".up") else each for name, each in control.control_weights.items()}
    plain, other = plain_setup().compiled(), ControlLora(weights)
    actual, expected = (
        chain(plain, (fast, compile_part("ControlNet", control_net=other))),
        chain(plain, (control, other)),
    )
    assert set(status_of(fast).calls) == {FASTEST}
    assert error(actual, expected) < 0.05 * error(chain(plain, (control, control)), expected)


@pytest.mark.skipif(ON_GPU, reason="under Dynamic VRAM a Control-LoRA does not see the UNet's patches")
def test_hooks_that_rewrite_the_unet_between_calls(control, fast):
    plain = plain_setup()
    hooked = lora_hook_with_keyframes(plain)
    actual = apply_control(hooked, fast).sample()
    assert set(status_of(fast).calls) == {FASTEST}
    assert error(actual, apply_control(hooked, control).sample()) < 1e-4


def test_nothing_of_the_hosts_model_outlives_a_run_and_an_unload_frees_ours(control, fast, monkeypatch):
    def pre_run(self, *args):
        usual(self, *args)
        weights.extend(map(weakref.ref, self.control_model.parameters()))

    plain, usual, weights = plain_setup(), ControlLora.pre_run, []
    monkeypatch.setattr(ControlLora, "pre_run", pre_run)
    assert_same(plain, fast, control, plain.sample())
    in_prompt(gc.collect)
    assert weights and not any(each() is not None for each in weights)
    outline = loaded("compile.comfyui.models.controlnet.control_lora").ControlLoraRegion.of(control).outline
    (runner,) = loaded("compile.comfyui.host")._runners[outline].values()
    assert runner.held_bytes > 0
    unload_models()
    assert runner.held_bytes == 0
    assert_same(plain, fast, control, plain.sample())


def test_without_room_for_the_sums_the_host_runs(control, fast, monkeypatch):
    plain = plain_setup()
    monkeypatch.setattr(loaded("compile.comfyui.weights.resident").ResidentBinder, "spare_bytes", lambda *_: 0.0)
    assert_same(plain, fast, control, plain.sample(), "host")
    assert "memory" in status_of(fast).line()


def test_other_packs_changes_count(control, fast, monkeypatch):
    def hooked(self, *args):
        pre_run(self, *args)
        self.control_model.input_blocks[0][0].register_forward_hook(lambda _, __, image: -3 * image)

    plain, pre_run, forward = plain_setup(), ControlLora.pre_run, ControlLoraOps.Conv2d.forward
    usual = assert_same(plain, fast, control, plain.sample())
    for owner, name, change in (
        (ControlLora, "pre_run", hooked),
        (ControlLoraOps.Conv2d, "forward", lambda self, image: forward(self, image) / 2),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, change)
            assert_same(plain, fast, control, usual, "host")
    assert_same(plain, fast, control, plain.sample())


def test_plain_conditioning_drops_our_work(control, fast):
    plain = plain_setup()
    setup = apply_control(plain, fast)
    positive, negative = loaded("compile.comfyui.models.controlnet").plain_conditioning(setup.positive + setup.negative)
    result = setup.but(positive=[positive], negative=[negative]).sample()
    assert not status_of(fast).calls and torch.equal(result, apply_control(plain, control).sample())
