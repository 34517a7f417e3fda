"""Linear layers that are packed where their weights lie."""

import pytest
import torch
import torch.nn.functional as F
from comfyui_quickstep.compile.modeling.buffers import Buffers
from comfyui_quickstep.compile.modeling.layers import Linear

SHAPE = torch.Size((6, 4))


@pytest.fixture
def memory():
    return torch.randn(5, *SHAPE, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def layers():
    return [Linear(SHAPE, False, torch.float32) for _ in range(3)]


@pytest.fixture
def buffers():
    buffers = Buffers(torch.float32, torch.device("cpu"))
    buffers.weights_are_neighbours = True
    return buffers


def lend(buffers, layers, weights):
    for layer, weight in zip(layers, weights, strict=True):
        layer.bind(weight, None)
    buffers.rejoin(layers)


def matmuls_of(pack):
    """It also checks each layer's product."""
    tokens, calls, linear = torch.arange(8.0).view(2, 4), [], F.linear
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(F, "linear", lambda *given: calls.append(given) or linear(*given))
        products = pack(tokens)
    for layer, product in zip(pack.layers, products, strict=True):
        torch.testing.assert_close(product, tokens @ layer.weight.T)
    return len(calls)


@pytest.mark.parametrize(("places", "matmuls"), [((0, 1, 2), 1), ((2, 0, 1), 1), ((4, 0, 1), 2), ((0, 2, 4), 3)])
def test_neighbours_share_a_matmul_in_any_order_and_take_no_memory(memory, layers, buffers, places, matmuls):
    pack = buffers.pack(layers, wanted=True)
    buffers.allocate(derived=True)
    lend(buffers, layers, [memory[place] for place in places])
    assert matmuls_of(pack) == matmuls and buffers.size(derived=True) == 0


def test_a_pack_follows_weights_that_change_or_move(memory, layers, buffers):
    pack = buffers.pack(layers, wanted=True)
    lend(buffers, layers, memory[:3])
    memory.neg_()
    assert matmuls_of(pack) == 1
    lend(buffers, layers[:1], [memory[4]])
    assert matmuls_of(pack) == 2
    buffers.free()
    assert matmuls_of(pack) == 3


def test_weights_that_must_be_cast_stay_apart(memory, layers, buffers):
    pack = buffers.pack(layers, wanted=True)
    lend(buffers, layers, memory.half()[:3])
    assert matmuls_of(pack) == 3
