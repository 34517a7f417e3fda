"""A closure is taken apart only where putting it together again loses nothing."""

import pytest
import torch
from comfyui_quickstep.compile.modeling.closures import taken_apart, with_functions
from comfyui_quickstep.compile.utils.nested import map_tensors, tensors_in


def scaling(gain, options):
    def scale(value, offset=1):
        return value * gain * options["factor"] + offset

    return scale


def test_its_tensors_become_inputs_and_the_blocks_options_replace_those_that_it_captured():
    gain, options = torch.tensor(2.0), {"factor": 3, "model": object()}
    closure = taken_apart(scaling(gain, options), {"options": options})
    assert tensors_in(closure) == [gain]
    arguments = (), {"scale": map_tensors(lambda each: each + 3, closure)}
    assert with_functions(arguments, {"options": {"factor": 10}})[1]["scale"](7) == 7 * 5 * 10 + 1


def counting():
    calls = 0

    def count():
        def add():
            nonlocal calls
            calls += 1

        add()

    return count


def with_an_attribute():
    function = scaling(2, {"factor": 1})
    function.cache = {}
    return function


@pytest.mark.parametrize("function", [counting(), with_an_attribute(), scaling(torch.nn.Identity(), {})])
def test_one_that_can_keep_state_stays_whole(function):
    assert taken_apart(function, {}) is None
