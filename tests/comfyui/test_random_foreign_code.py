"""Any mix of foreign code gives plain ComfyUI's latent, and is called just as plain ComfyUI calls it.

QUICKSTEP_FOREIGN_SEEDS chooses how many mixes are tried for each model.
"""

import os
import random
from contextlib import ExitStack
from types import MethodType
from unittest import mock

import comfy.ldm.flux.layers
import comfy.ldm.flux.math
import comfy.ldm.modules.attention
import comfy.ldm.wan.model
import pytest
import torch
from hosting import ON_GPU, Setup, error, load_unet
from torch import nn
from transformer_setups import compiled, plain_setup, prepare

SEEDS = range(int(os.environ.get("QUICKSTEP_FOREIGN_SEEDS", "8")))
STEPS = 3
TOLERANCE = 4e-2 if ON_GPU else 1e-3
STACKS = {"wan": "blocks", "flux": "double_blocks", "unet": "input_blocks"}
GLOBALS = {
    "wan": [(comfy.ldm.wan.model, "optimized_attention"), (comfy.ldm.wan.model, "apply_rope1")],
    "flux": [(comfy.ldm.flux.math, "optimized_attention"), (comfy.ldm.flux.layers, "apply_mod")],
    "unet": [(comfy.ldm.modules.attention, "optimized_attention")],
}


class Effect:
    """What one piece of foreign code does to a tensor. It keeps state, so one call too many changes the picture."""

    def __init__(self, chooser, log):
        self._log, self._calls, self._kept = log, 0, None
        self._first_call = chooser.choice((0, 0, 1, 3))
        self._option = chooser.choice(("block_index", "cond_or_uncond", "sigmas", "total_blocks", "a note"))
        self._writes = chooser.choice(("a new tensor", "a new tensor", "in place", "to what it kept"))

    def __call__(self, tensor, options=None):
        assert not torch.compiler.is_compiling() and type(tensor) is torch.Tensor
        self._calls += 1
        read = repr((options or {}).get(self._option))
        self._log.append((self._calls, tuple(tensor.shape), read))
        if options is not None:
            options["a note"] = self._calls
        gain = tensor.new_ones(tensor.shape[-1])  # A norm would undo one gain for all channels.
        gain[::2] = 1 if self._calls <= self._first_call else 0.4 + (self._calls + len(read)) % 4 / 3
        if self._writes == "a new tensor":
            return tensor * gain
        if self._writes == "in place":
            return tensor.mul_(gain)
        # The block may still be using the tensor of the call before.
        earlier, self._kept = self._kept, tensor
        if earlier is not None and self._calls % 2 == 0:
            earlier[..., ::2] *= gain[0]
        return tensor * gain if self._calls % 2 == 0 else tensor


class Mix:
    """A few pieces of foreign code, each of which is there for some of the steps."""

    def __init__(self, name, seed):
        self.name, self.seed, self.log = name, seed, []

    def apply(self, setup):
        def wrapper(apply_model, call):
            options = call["c"]["transformer_options"] = {**call["c"]["transformer_options"]}
            with ExitStack() as scope:
                for steps, enter in parts:
                    if len(calls) in steps:
                        enter(scope, options)
                calls.append(None)
                return apply_model(call["input"], call["timestep"], **call["c"])

        chooser, calls, model = random.Random(f"{self.name} {self.seed}"), [], setup.model.clone()
        self.root = model.model.diffusion_model
        kinds = [self.patch, self.override, self.hook, self.method, self.rebound_global, self.swapped_block]
        self.kinds = chooser.sample(kinds, chooser.randint(1, 3))
        parts = [
            (range(chooser.choice((0, 0, 1)), STEPS), kind(chooser, Effect(chooser, self.log))) for kind in self.kinds
        ]
        model.set_model_unet_function_wrapper(wrapper)
        return setup.but(model=model)

    def _child(self, chooser):
        blocks = getattr(self.root, STACKS[self.name])
        return chooser.choice([each for block in blocks for each in block.modules() if hasattr(each, "in_features")])

    def patch(self, chooser, effect):
        def around_a_block(inputs, host):
            result = host["original_block"](inputs)
            return {**result, "img": effect(result["img"], inputs["transformer_options"])}

        tables = {"patches_replace": {"dit": {("double_block", chooser.randrange(2)): around_a_block}}}
        if self.name == "unet" or (self.name == "flux" and chooser.random() < 0.5):
            tables = {"patches": {"attn1_output_patch": [effect]}}
        return lambda _, options: options.update(tables)

    def override(self, chooser, effect):
        def override(usual, *args, **kwargs):
            return effect(usual(*args, **kwargs), kwargs["transformer_options"])

        return lambda _, options: options.update(optimized_attention_override=override)

    def hook(self, chooser, effect):
        child = self._child(chooser)
        return lambda scope, _: scope.enter_context(child.register_forward_hook(lambda _, __, result: effect(result)))

    def method(self, chooser, effect):
        child = self._child(chooser)
        forward = MethodType(lambda layer, *inputs: effect(type(layer).forward(layer, *inputs)), child)
        return lambda scope, _: scope.enter_context(mock.patch.object(child, "forward", forward))

    def rebound_global(self, chooser, effect):
        home, name = chooser.choice(GLOBALS[self.name])
        usual = getattr(home, name)

        def rebound(*args, **kwargs):
            return effect(usual(*args, **kwargs), kwargs.get("transformer_options"))

        return lambda scope, _: scope.enter_context(mock.patch.object(home, name, rebound))

    def swapped_block(self, chooser, effect):
        blocks = getattr(self.root, STACKS[self.name])
        blocks, place = (blocks[1], "0") if self.name == "unet" else (blocks, str(chooser.randrange(2)))
        outer = Around(blocks._modules[place], effect)
        if self.name == "unet":  # The UNet tells by a block's class what to hand it.
            outer.__class__ = type("Around", (Around, comfy.ldm.modules.diffusionmodules.openaimodel.TimestepBlock), {})
        return lambda scope, _: scope.enter_context(mock.patch.dict(blocks._modules, {place: outer}))


class Around(nn.Module):
    def __init__(self, block, effect):
        super().__init__()
        self.block, self.effect = block, effect

    def forward(self, *args, **kwargs):
        result = self.block(*args, **kwargs)
        return (self.effect(result[0]), *result[1:]) if isinstance(result, tuple) else self.effect(result)


@pytest.fixture(scope="module", params=STACKS)
def setups(request, models):
    prepare(models)
    if request.param == "unet":
        plain = Setup.of(load_unet(), size=128 if ON_GPU else 32, steps=STEPS, cfg=1.0)
        return request.param, plain.compiled(), plain, plain.sample_repeatably()
    plain = plain_setup(request.param).but(steps=STEPS)
    return request.param, compiled(plain), plain, plain.sample_repeatably()


@pytest.mark.usefixtures("timing_the_host")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_mix(setups, seed):
    name, fast, plain, bare = setups
    ours, theirs = Mix(name, seed), Mix(name, seed)
    actual, expected = ours.apply(fast).sample(), theirs.apply(plain).sample()
    kinds = {kind.__name__ for kind in ours.kinds}
    assert ours.log == theirs.log and ours.log, kinds
    assert error(actual, expected) < TOLERANCE, (kinds, fast.status.line())
    assert ON_GPU or error(actual, expected) < error(expected, bare) / 10 or torch.equal(expected, bare), kinds
    stays_fast = name != "unet" or kinds <= {"patch", "override"}
    assert ("host" not in fast.paths) == stays_fast, (kinds, fast.status.line())
    assert torch.equal(plain.sample(), bare)
