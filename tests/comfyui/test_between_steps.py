"""What another pack does to the model between two steps counts from the next one."""

from collections import OrderedDict

import nodes
import pytest
import torch
from comfy.ldm.modules.diffusionmodules import openaimodel
from hosting import FASTEST, ON_GPU, TOLERANCE, Setup, assert_matches, error, in_prompt, load_unet


def negated(_, __, result):
    return result * -3


def hook(unet, patch):
    patch.setitem(unet.out[2]._forward_hooks, -1, negated)


def hook_in_a_new_table(unet, patch):
    patch.setitem(vars(unet.out[2]), "_forward_hooks", OrderedDict({-1: negated}))


def forward(unet, patch):
    usual = unet.out[2].forward
    patch.setitem(vars(unet.out[2]), "forward", lambda image: usual(image) * -3)


def forward_in_place_of_an_attribute(unet, patch):
    patch.delitem(vars(unet.out[2]), "_state_dict_pre_hooks")
    forward(unet, patch)


def weight_function(unet, patch):
    patch.setitem(vars(unet.out[2]), "weight_function", [lambda weight: weight * -3])


def function_of_the_host(_, patch):
    patch.setattr(openaimodel, "apply_control", lambda image, *_: -image)


def setting(unet, patch):
    patch.setattr(unet.out[0], "eps", 100.0)


def layer(unet, patch):
    patch.setitem(unet.out._modules, "1", torch.nn.Threshold(1e4, 30.0))


def changed_for_the_second_step(setup, change, patch):
    unet, model, steps = setup.model.get_model_object("diffusion_model"), setup.model.clone(), []

    def after_a_step(arguments):
        steps.append(None)
        patch.undo()
        if len(steps) % 4 == 1:
            change(unet, patch)
        return arguments["denoised"]

    model.set_model_sampler_post_cfg_function(after_a_step)
    return setup.but(model=model, steps=4)


@pytest.fixture(scope="module")
def plain():
    return Setup.of(load_unet(), size=256 if ON_GPU else 32, cfg=1.0)


@pytest.mark.parametrize(
    "change",
    [
        hook,
        hook_in_a_new_table,
        forward,
        forward_in_place_of_an_attribute,
        weight_function,
        function_of_the_host,
        setting,
        layer,
    ],
)
def test_a_change_for_one_step(plain, change):
    with pytest.MonkeyPatch.context() as patch:
        fast, expected = (changed_for_the_second_step(each, change, patch) for each in (plain.compiled(), plain))
        result = assert_matches(fast, expected, [FASTEST] if change in (setting, layer) else [FASTEST, "host"])
    assert fast.status.calls[FASTEST] == (4 if change in (setting, layer) else 3)
    assert error(result, plain.but(steps=4).sample()) > 0.02


@pytest.mark.gpu
def test_the_prompt_is_uploaded_once_and_the_users_stays_where_it_was(plain):
    fast, seen = plain.compiled(), []

    def look(apply_model, arguments):
        seen.append(arguments["c"]["c_crossattn"].device.type)
        return apply_model(arguments["input"], arguments["timestep"], **arguments["c"])

    fast.model.set_model_unet_function_wrapper(look)
    assert_matches(fast, plain)
    assert set(seen) == {"cuda"} and plain.positive[0][0].device.type == "cpu"


@pytest.mark.usefixtures("graphs_on_any_device")
def test_a_size_that_comes_once_captures_no_graph():
    """A job of a base picture, a hires pass and a detailer's crops. The next job has other crops."""

    def job(setup, crops):
        def run():
            latents = ({"samples": torch.zeros(1, 4, *size)} for size in ((8, 8), (12, 12), *crops))
            inputs = (
                vars(setup.but(latent_image=each)) | {"sampler_name": "euler", "scheduler": "normal"}
                for each in latents
            )
            return [nodes.KSampler().sample(**each)[0]["samples"] for each in inputs]

        return in_prompt(run)

    plain = Setup.of(load_unet(), steps=2, cfg=1.0)
    fast = plain.compiled()
    for crops, captures, replays in (([(4, 6), (6, 4), (6, 6)], 1, 2), ([(4, 8), (8, 4)], 1, 4), ([(10, 4)], 0, 4)):
        assert all(error(*pair) < TOLERANCE for pair in zip(job(fast, crops), job(plain, crops), strict=True))
        assert fast.paths == {"fused", "fused+graph"}
        assert (fast.status.captures, fast.status.replays) == (captures, replays)
