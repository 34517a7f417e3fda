"""A block that uses ComfyUI's int8 attention is one graph."""

from types import FunctionType

import comfy.model_patcher
import comfy_kitchen
import pytest
import torch
import torch.nn.functional as F
from comfy.ldm.modules import attention
from comfy.ldm.wan.model import WanSelfAttention
from comfy_kitchen import sage_attention
from families import family_setup, streams_of
from hosting import ON_GPU, assert_matches, error, loaded, noise, not_foreign
from later import int8_attention as later
from transformer_setups import COMPILED, TOLERANCE, compiled, plain_setup, prepare, sized

pytestmark = pytest.mark.usefixtures("own_traces")
NAME = "attention_comfy_kitchen_int8"


@pytest.fixture(scope="module", autouse=True)
def _files_and_compiler(models):
    prepare(models)


@pytest.fixture(autouse=True)
def _loud_int8_attention(monkeypatch):
    """Its result is far from the exact attention's. As the real kernel does, the CPU's pads its heads."""
    ours, kernel = loaded("compile.comfyui.models.transformer.int8_attention"), sage_attention._int8_attention_cuda

    def on_the_cpu(*inputs, **options):
        return F.pad(F.scaled_dot_product_attention(*inputs, **options), (0, 8))[..., :-8]

    def loud(query, key, value, **options):
        return (kernel if ON_GPU else on_the_cpu)(query, key, -9 * value, **options)

    def first_stage(*inputs, **options):
        return inputs, options

    def second_stage(rounded):
        return loud(*rounded[0], **rounded[1])

    if not hasattr(attention, NAME):
        monkeypatch.setattr(attention, NAME, later.attention_comfy_kitchen_int8, raising=False)
    monkeypatch.setattr(sage_attention, "_int8_attention_cuda", loud)
    monkeypatch.setattr(comfy_kitchen, "prequantize_int8_attention", not_foreign(first_stage))
    monkeypatch.setattr(comfy_kitchen, "int8_attention_from_prequantized", not_foreign(second_stage))
    monkeypatch.setattr(ours, "_STOCK_FUNCTIONS", ours._kitchens_functions())


@pytest.fixture
def calls_in_pieces(monkeypatch):
    attempt, calls = loaded("compile.runtime.attempt").Attempt, []
    usual = attempt.before_foreign_code
    monkeypatch.setattr(attempt, "before_foreign_code", lambda self: calls.append(None) or usual(self))
    return calls


def choose_int8_attention(model):
    """As the Model Attention Backend node does."""
    chosen = getattr(attention, NAME)
    if hasattr(model, "set_model_optimized_attention"):
        model.set_model_optimized_attention(chosen)
        return

    def override(_, *args, **kwargs):
        return chosen(*args, **kwargs)

    as_the_hosts = FunctionType(override.__code__, vars(comfy.model_patcher), closure=override.__closure__)
    model.model_options["transformer_options"]["optimized_attention_override"] = as_the_hosts


def assert_same(fast, plain, before):
    actual, expected = (streams_of(each.sample())[0] for each in (fast, plain))
    assert fast.paths == {COMPILED} and error(actual, expected) < 2 * TOLERANCE, fast.status.line()
    assert error(expected, before) > 10 * TOLERANCE
    return expected


@pytest.mark.parametrize("name", ["qwen-image", "flux", "wan", "MiniMax H3"])
def test_the_blocks_are_whole_and_replayed(name, calls_in_pieces, monkeypatch, graphs_on_any_device):
    monkeypatch.setattr(loaded("compile.runtime.cuda_graphs.cache"), "waits_for_python", lambda _: True)
    plain = (family_setup(name) if name == "MiniMax H3" else plain_setup(name)).but(steps=6)
    before = streams_of(plain.sample())[0]
    choose_int8_attention(plain.model)
    fast = compiled(plain)
    assert_same(fast, plain, before)
    assert fast.status.piece_replays and not calls_in_pieces


@pytest.mark.parametrize("in_containers", [False, True])
def test_other_sizes_and_prompts_build_nothing(in_containers, calls_in_pieces, monkeypatch):
    plain = plain_setup("wan")
    choose_int8_attention(plain.model)
    if in_containers:
        monkeypatch.setattr(WanSelfAttention, "forward", later.wan_attention)
    fast = compiled(plain)
    fast.sample()
    assert fast.status.builds + fast.status.cache_loads == 1
    for size in ((10, 14, 23), (12, 18, 31)):
        assert_matches(sized(fast, "wan", *size), sized(plain, "wan", *size), [COMPILED], 2 * TOLERANCE)
        assert fast.status.builds + fast.status.cache_loads == 0 and not calls_in_pieces


def test_the_launch_flag_leaves_a_blocks_graphs_on(monkeypatch):
    why_not = loaded("compile.comfyui.attention").why_attention_cannot_replay
    monkeypatch.setattr(attention, "optimized_attention", attention.attention_split)
    assert "attention_split" in why_not(in_a_block=True)
    monkeypatch.setattr(attention, "optimized_attention", getattr(attention, NAME))
    assert why_not(in_a_block=True) is None and NAME in why_not()


@pytest.mark.parametrize("chooser", ["nobody", "a node", "the file"])
def test_the_self_check_allows_for_its_rounding(chooser, monkeypatch):
    fast_path, tolerances = loaded("compile.runtime.fast_path"), set()
    usual = fast_path.compare
    monkeypatch.setattr(fast_path, "compare", lambda *check: tolerances.add(check[-2]) or usual(*check))
    plain = family_setup("Qwen-Image 2.1 without its cache")
    if chooser == "a node":
        choose_int8_attention(plain.model)
    for block in plain.model.model.diffusion_model.transformer_blocks if chooser == "the file" else ():
        block.choice.function = getattr(attention, NAME)
    fast = compiled(plain)
    fast.sample()
    assert fast.paths == {COMPILED} and tolerances == {0.0 if chooser == "nobody" else 0.08}


def test_an_override_of_another_pack_does_not_keep_later_blocks_in_pieces(calls_in_pieces):
    plain = plain_setup("qwen-image")
    before, options = plain.sample(), plain.model.model_options["transformer_options"]
    options["optimized_attention_override"] = lambda usual, *args, **kwargs: 9 * usual(*args, **kwargs)
    assert_same(compiled(plain), plain, before)
    assert calls_in_pieces
    calls_in_pieces.clear()
    choose_int8_attention(plain.model)
    assert_same(compiled(plain), plain, before)
    assert not calls_in_pieces


@pytest.mark.parametrize("replaced", ["int8_attention_from_prequantized", "int8_attention"])
def test_the_variant_that_frees_its_inputs_is_whole_until_a_pack_replaces_a_kernel(
    replaced, calls_in_pieces, monkeypatch
):
    plain = plain_setup("wan")
    before = plain.sample()
    monkeypatch.setattr(WanSelfAttention, "forward", later.wan_attention)
    fast = compiled(plain)
    first = assert_same(fast, plain, before)
    assert not calls_in_pieces
    usual = getattr(comfy_kitchen, replaced)
    monkeypatch.setattr(comfy_kitchen, replaced, lambda *args, **kwargs: -usual(*args, **kwargs))
    assert_same(fast, plain, before if replaced == "int8_attention" else first)
    assert calls_in_pieces


@pytest.mark.parametrize("is_masked", [False, True])
def test_inductor_gets_an_operator_with_true_strides(is_masked):
    device, dtype = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
    inputs = [noise(1, 2, 16, 24, seed=seed).to(device, dtype) for seed in range(3)]
    mask = noise(16, 16).to(device, dtype) if is_masked else None
    results = []

    def decomposed(graph, _):
        loaded("compile.comfyui.models.transformer.graph_edits").decompose_for_inductor(graph)
        return lambda *given: results.extend(graph(*given)) or results

    def attend(query, key, value):
        return comfy_kitchen.int8_attention(query, key, value, scale=0.3, attn_mask=mask)

    torch.compile(attend, backend=decomposed, fullgraph=True)(*inputs)
    expected = attend(*inputs)
    assert results[0].is_contiguous() and not expected.is_contiguous() and torch.equal(results[0], expected)


@pytest.mark.usefixtures("fuser_on_any_device")
def test_the_fuser_copies_no_values_for_it(monkeypatch):
    program, steps = loaded("compile.backends.fuser.program").Program, []
    usual = program.__init__
    monkeypatch.setattr(
        program, "__init__", lambda self, plan, built: steps.extend(plan.steps) or usual(self, plan, built)
    )
    plain = family_setup("MiniMax H3")
    choose_int8_attention(plain.model)
    compiled(plain, backend="fused").sample()
    calls = [each for each in steps if getattr(each, "name", "") == "comfy_kitchen.int8_attention"]
    assert calls and all(len({view.buffer for view in each.views}) == 1 for each in calls)
