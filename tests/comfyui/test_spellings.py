"""Norms and activations mean the same after they are respelled for Inductor."""

import pytest
import torch
import torch.nn.functional as F
from hosting import loaded, noise

GAIN = noise(128, seed=1)


def respelled(function, tokens, dynamic=False):
    """The result, and whether the graph still calls one of torch's own."""
    torchs_own, left = (F.gelu, F.silu, F.layer_norm, torch.layer_norm, F.rms_norm, torch.rms_norm), []

    def backend(graph, inputs):
        loaded("compile.comfyui.models.transformer.graph_edits").decompose_for_inductor(graph)
        left.extend(node for node in graph.graph.nodes if node.target in torchs_own)
        return graph.forward

    return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)(tokens), bool(left)


@pytest.mark.parametrize(
    ("function", "is_left"),
    [
        (lambda x: F.gelu(x, approximate="tanh"), False),
        (lambda x: F.gelu(x), True),
        (lambda x: F.silu(x), False),
        (lambda x: F.silu(x.clone(), inplace=True), True),
        (lambda x: F.layer_norm(x + 100, (128,), GAIN, GAIN), False),
        (lambda x: F.layer_norm(x.transpose(1, 2), (128,)).view(-1), False),
        (lambda x: F.rms_norm(x, (128,), GAIN, 1e-6), False),
    ],
)
def test_the_result_is_torchs(function, is_left):
    tokens = noise(2, 3, 5, 128) * 4
    actual, was_left = respelled(function, tokens)
    torch.testing.assert_close(actual, function(tokens), atol=1e-4, rtol=1e-4)
    assert was_left == is_left


@pytest.mark.parametrize("function", [lambda x: F.layer_norm(x, x.shape[-1:]), lambda x: F.rms_norm(x, (x.shape[-1],))])
def test_a_norm_of_a_width_that_may_change_is_left_alone(function):
    tokens = noise(2, 3, 5, 128)
    actual, was_left = respelled(function, tokens, dynamic=True)
    assert was_left and torch.equal(actual, function(tokens))
