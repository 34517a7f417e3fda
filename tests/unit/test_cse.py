"""Work that a block repeats is done once, and its results stay separate tensors."""

import pytest
import torch
from comfyui_quickstep.compile.backends.inductor.cse import CSEPass
from torch.fx.experimental.proxy_tensor import make_fx


def after_the_pass(function):
    module = make_fx(function, tracing_mode="fake")(torch.ones(4, 4))
    CSEPass()(module.graph)
    module.graph.lint()
    module.recompile()
    return module


def test_an_input_that_two_layers_round_is_rounded_once():
    def block(tokens):
        return (tokens * 3).round() @ tokens, (tokens * 3).round() @ tokens.T

    module, tokens = after_the_pass(block), torch.randn(4, 4)
    assert module.code.count("aten.round") == 1
    torch.testing.assert_close(module(tokens), block(tokens))


@pytest.mark.parametrize(
    "result",
    [torch.sin, lambda tokens: tokens.sin().view(-1), lambda tokens: tokens.sin().chunk(2)[0]],
    ids=["whole", "view", "chunk"],
)
def test_two_equal_results_share_no_memory(result):
    first, second = after_the_pass(lambda tokens: (result(tokens), result(tokens)))(torch.ones(4, 4))
    assert first.data_ptr() != second.data_ptr()
