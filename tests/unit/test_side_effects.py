"""What a traced graph writes to, and whether the graph may run another pack's code."""

import einops
import pytest
import torch
from comfyui_quickstep.compile.backends.dynamo import side_effects

_LIBRARY = torch.library.Library("another_pack", "FRAGMENT")
_LIBRARY.define("add_to(Tensor source, Tensor(a!) target) -> ()")
_LIBRARY.impl("add_to", lambda source, target: [target.add_(source), None][1], "CPU")
_LIBRARY.impl("add_to", lambda source, target: None, "Meta")


def only_reads(first, second):
    return first.data * torch.ops.aten.add(second, 1)


def writes_to_a_view(first, second):
    total = first + second
    second[1:].mul_(2)
    return total


def writes_through_data(first, second):
    total = first + second
    second.data[1:].mul_(2)
    return total


def calls_a_packs_operator(first, second):
    total = first + second
    torch.ops.another_pack.add_to(first[1:], second[1:])
    return total


def names_the_operators_arguments(first, second):
    total = first + second
    torch.ops.another_pack.add_to.default(target=first, source=second)
    return total


@torch.compiler.allow_in_graph
def halved(tensor):
    return tensor / 2


def calls_a_packs_function(first, second):
    return halved(first) + second


def calls_functions_of_torch_and_einops(first, second):
    return torch.nn.functional.silu(first) + einops.rearrange(second, "a -> a 1")


@pytest.mark.parametrize(
    ("function", "written", "is_foreign"),
    [
        (only_reads, (), False),
        (writes_to_a_view, (1,), False),
        (writes_through_data, (1,), False),
        (calls_a_packs_operator, (1,), True),
        (names_the_operators_arguments, (0,), True),
        (calls_a_packs_function, (), True),
        (calls_functions_of_torch_and_einops, (), False),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_and_foreign_operators_are_found(function, written, is_foreign, mode):
    def inspect(module, _):
        found.append((side_effects.written_inputs(module), side_effects.may_run_foreign_code(module)))
        return module.forward

    found = []
    with mode(), side_effects.noting_versions():
        torch.compile(function, backend=inspect, fullgraph=True)(torch.ones(3), torch.ones(3))
    assert found == [(written, is_foreign)]
