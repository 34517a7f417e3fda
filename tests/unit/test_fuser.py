"""The fuser's kernels give torch's results, in as few passes as the graph allows, from one build for all sizes."""

import comfy_kitchen
import pytest
import torch
import torch.nn.functional as F
from comfyui_quickstep.compile.backends.fuser import chunking
from comfyui_quickstep.compile.backends.fuser.codegen import Launch
from comfyui_quickstep.compile.backends.fuser.kitchen_rules import KITCHEN_RULES
from comfyui_quickstep.compile.backends.fuser.rules import RULES
from comfyui_quickstep.compile.comfyui.int8 import convrot, hadamard_matrix
from fuser.blocks import int8_layer, int8_layer_inputs, packed_block, packed_inputs, rotations
from fuser.graphs import DEVICE, Fused, noise

aten, kitchen = torch.ops.aten, torch.ops.comfy_kitchen
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FP8 = torch.float8_e4m3fn

EXAMPLES = {
    "aten.clone": lambda x, y: x.transpose(0, 1).clone(),
    "aten._to_copy": lambda x, y: x.half().float(),
    "aten.copy": lambda x, y: x.copy_(y),
    "aten.cat": lambda x, y: torch.cat((x, y[:, :0], y), 1),
    "aten.stack": lambda x, y: torch.stack((x, y), -1).flatten(2) + torch.stack((y, x), 2).flatten(2),
    "aten.repeat": lambda x, y: x.repeat(2, 1, 2),
    "aten.zeros": lambda x, y: x + torch.zeros(64, device=DEVICE, dtype=x.dtype),
    "aten.zeros_like": lambda x, y: x + torch.zeros_like(y),
    "aten.new_zeros": lambda x, y: x + y.new_zeros(64),
    "aten.zero": lambda x, y: x + y.zero_(),
    "aten.empty": lambda x, y: torch.empty(x.shape, device=DEVICE, dtype=x.dtype).copy_(y),
    "aten.empty_like": lambda x, y: torch.empty_like(x).copy_(y),
    "aten.new_empty": lambda x, y: x.new_empty(x.shape).copy_(y),
    "aten.ones": lambda x, y: x + torch.ones(64, device=DEVICE, dtype=x.dtype),
    "aten.ones_like": lambda x, y: x + torch.ones_like(y),
    "aten.new_ones": lambda x, y: x + y.new_ones(64),
    "aten.add": lambda x, y: torch.add(x, y, alpha=3) + 2,
    "aten.sub": lambda x, y: torch.sub(x, y, alpha=3),
    "aten.rsub": lambda x, y: torch.rsub(x, 2, alpha=3),
    "aten.mul": lambda x, y: x * y * -2,
    "aten.div": lambda x, y: x / (y.abs() + 1),
    "aten.addcmul": lambda x, y: torch.addcmul(x, y, x, value=3),
    "aten.pow": lambda x, y: x**2 + y**3,
    "aten.clamp": lambda x, y: x.clamp(-0.5, 1) + y.clamp(max=0.25),
    "aten.nan_to_num": lambda x, y: torch.nan_to_num(x.relu() / y.relu() * x, 3.0, 5.0, -7.0).clamp(max=9),
    "aten.neg": lambda x, y: -x,
    "aten.abs": lambda x, y: x.abs(),
    "aten.round": lambda x, y: (x * 4).round(),
    "aten.reciprocal": lambda x, y: (x.abs() + 1).reciprocal(),
    "aten.sqrt": lambda x, y: x.abs().sqrt(),
    "aten.rsqrt": lambda x, y: (x.abs() + 1).rsqrt(),
    "aten.exp": lambda x, y: x.exp(),
    "aten.tanh": lambda x, y: x.tanh(),
    "aten.sigmoid": lambda x, y: (x * 60).sigmoid(),
    "aten.silu": lambda x, y: F.silu(x * 60) + F.silu(y),
    "aten.relu": lambda x, y: x.relu(),
    "aten.gelu": lambda x, y: F.gelu(x) + F.gelu(y, approximate="tanh"),
    "aten.sum": lambda x, y: x.sum(-1)[..., None] * y,
    "aten.mean": lambda x, y: x.unflatten(2, (2, 32)).mean(-1, keepdim=True) * y.unflatten(2, (2, 32)),
    "aten.amax": lambda x, y: (x - 9).amax(2, keepdim=True) * y,
    "aten._fused_rms_norm": lambda x, y: F.rms_norm(x, (64,), y[0, 0]),  # A CPU takes the norm apart.
    "aten.native_layer_norm": lambda x, y: F.layer_norm(x + 9, (64,), y[0, 0], y[0, 1]),
}


def test_each_rule_has_an_example():
    assert RULES.keys() - EXAMPLES.keys() == {"quickstep.convrot"}, "it has a test of its own"


def test_each_rule_matches_torch():
    """They are joined into a few kernels, since a build takes longer than a run."""

    def graph(x, y):
        results = [example(x.clone(), y.clone()).flatten(0, 1).flatten(1)[:6, :64] for example in EXAMPLES.values()]
        results = [each.reshape(6, 1, 64) for each in results if each.shape == (6, 64)]
        assert len(results) == len(EXAMPLES)
        return [torch.cat(results[start : start + 13], 2).view(-1, 64) for start in range(0, len(results), 13)]

    assert not Fused(graph).check(noise(2, 3, 64), noise(2, 3, 64, seed=1)).calls


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_value_is_rounded_where_torch_stores_it(dtype):
    fused = Fused(lambda x, y: [((x + 300) - 300) * y]).check(
        noise(5, 64, dtype=dtype), noise(64, dtype=dtype), tolerance=0
    )
    assert fused.launches == 1


def test_fp8_has_the_bits_that_torch_gives():
    steps = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    halfway = (steps[1:] + steps[:-1]) / 2
    values = torch.cat((steps, halfway, halfway * 1.001, halfway * 0.999, torch.tensor([500.0] * 7)))
    fused = Fused(lambda x: [x.clamp(-448, 448).to(FP8)]).check(torch.stack((values, -values)).to(DEVICE))
    assert fused.launches == 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_int8_layers_input_is_activated_rotated_and_rounded_in_one_pass(dtype):
    fused = Fused(int8_layer).check(*int8_layer_inputs(dtype), tolerance=1.5e-2)
    assert (fused.launches, fused.calls) == (1, {"quickstep.int8_matmul": 1})


def test_the_rotation_is_convrots():
    rows, matrix = noise(3, 1280), hadamard_matrix(256, torch.float32, DEVICE)
    assert not Fused(lambda x, matrix: [convrot(x, matrix)]).check(rows, matrix).calls


def test_a_nan_is_not_lost_in_a_maximum():
    x = noise(3, 512)
    x[1, 300] = torch.nan
    fused = Fused(lambda x: [x.amax(-1, keepdim=True).clamp(min=0) * torch.ones_like(x)])
    assert fused.graph(x)[0].isnan().all(1).tolist() == [False, True, False] and fused.launches == 1


@pytest.mark.parametrize("width", [8, 264, 1280, 3840, 8200])
def test_a_norm_of_any_width(width):
    def graph(x, weight):
        return [F.rms_norm(F.layer_norm(x, (width,)) + 1, (width,), weight, 1e-6)]

    fused = Fused(graph).check(noise(3, width, dtype=torch.bfloat16) + 2, noise(width, dtype=torch.bfloat16))
    assert (fused.launches, fused.calls) == (1, {})


@pytest.mark.parametrize("name", KITCHEN_RULES)
def test_each_of_kitchens_operators_is_fused(name):
    name = name.partition(".")[2]

    def graph(both, table, scale):
        query, key = both.unflatten(2, (2, 3, 64)).unbind(2)
        if "adaln" in name:
            return [getattr(comfy_kitchen, name)(both, both[:, :1], both[:, 1:2], 1e-6)]
        tensors = [query] if name.endswith("1") else [query, key]
        scales = [scale, 2 * scale][: len(tensors)] if "rms" in name else []
        results = getattr(comfy_kitchen, name)(*tensors, table, *scales)
        return [each.contiguous() for each in (results if len(tensors) == 2 else [results])]

    assert not Fused(graph).check(noise(2, 5, 384), rotations(5, 32), noise(64)).calls


def test_one_build_serves_all_sizes_and_numbers_of_segments():
    fused = Fused(packed_block).check(*packed_inputs(0, 4, 9, 21))
    kernels = set(fused.kernels)
    assert fused.calls == {"aten.mm": 4, "quickstep.attention": 1}
    assert fused.launches == 3 * 3 + 2 + 1, "three passes over the stream, the queries and keys, and the activation"
    fused.check(*packed_inputs(0, 7, 7, 8, 20, 33, 50))
    assert fused.kernels == kernels and len(kernels) == 5


def test_the_queries_and_keys_are_written_in_place_and_the_values_are_not_copied():
    steps = Fused(packed_block).check(*packed_inputs(0, 4, 21)).steps
    (attention,) = (each for each in steps if getattr(each, "name", "") == "quickstep.attention")
    assert len({view.buffer for view in attention.views}) == 1


def test_a_result_that_another_is_computed_from_is_not_copied():
    def graph(x, weight):
        keys, values = F.linear(x, weight).chunk(2, -1)
        return [keys.mul_(2), values.clone()]

    fused = Fused(graph).check(noise(5, 64), noise(128, 64))
    assert (fused.launches, fused.calls) == (2, {"aten.mm": 1})


def feed_forward(x, gate, up, down):
    return [x + gate * F.linear(F.gelu(F.linear(F.layer_norm(x, (64,)), up, down[0])), down)]


@pytest.mark.parametrize("block", ["packed", "batch"])
def test_the_wide_middle_runs_in_chunks_of_rows(block, monkeypatch):
    monkeypatch.setattr(chunking, "FEWEST_ROWS", 10)
    if block == "packed":
        fused, width = Fused(packed_block).check(*packed_inputs(0, 4, 19, 42)), 1024
    else:
        inputs = (noise(2, 21, 64), noise(2, 1, 64), noise(256, 64) / 8, noise(64, 256) / 16)
        fused, width = Fused(feed_forward).check(*inputs), 256
    results = [step.results[0].layout.shape for step in fused.steps if not isinstance(step, Launch)]
    assert [shape[0] for shape in results if shape[-1] == width] == [11, 11, 11, 9]


def test_joined_streams_are_normed_and_rotated_in_one_pass():
    def graph(text, image, scale, table):
        streams = (each.unflatten(2, (-1, 128)).transpose(1, 2).contiguous() for each in (text, image))
        joint = torch.cat([F.rms_norm(each, (128,), scale, 1e-6) for each in streams], 2)
        return [comfy_kitchen.apply_rope1(joint, table.transpose(1, 2))]

    fused = Fused(graph)
    for text, image in ((5, 11), (9, 30)):
        fused.check(noise(2, text, 384), noise(2, image, 384), noise(128), rotations(text + image, 64))
        assert (fused.launches, fused.calls, len(fused.kernels)) == (2, {}, 1)


def test_an_unknown_operator_and_an_odd_width_are_left_to_torch():
    fused = Fused(lambda x: [F.silu(F.silu(x).cumsum(1)), F.silu(x[:, :30])]).check(noise(4, 64))
    assert (fused.launches, fused.calls) == (2, {"aten.cumsum": 1, "aten.silu": 1})


def test_a_misaligned_input_gets_narrower_loads():
    fused = Fused(lambda x: [F.silu(x)]).check(noise(4, 72, dtype=torch.float16)[:, :64])
    assert fused.check(noise(4, 72, dtype=torch.float16)[:, 1:65]).launches == 1 and len(fused.kernels) == 2


def test_a_write_does_not_overtake_a_read_of_other_rows():
    def graph(x):
        earlier = x[:-1] * 2
        x[1:].add_(earlier)
        return [x]

    assert Fused(graph).check(noise(9, 64)).calls == {"aten.copy_": 1}


@pytest.mark.parametrize("case", ["shared inputs", "a value is read"])
def test_a_graph_that_cannot_be_fused_runs_as_it_was_traced(case):
    def graph(x, y):
        return [x.add_(1) * y * (y.sum().item() if case == "a value is read" else 1)]

    x, fused = noise(4, 64), Fused(graph, written=[0])
    y, copy = x if case == "shared inputs" else x + 1, x.clone()
    expected = graph(copy, copy if y is x else y)[0]
    assert torch.equal(fused.graph(x, y)[0], expected) and fused.was_unfused
