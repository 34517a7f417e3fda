"""A block whose own code another pack has replaced. The result is plain ComfyUI's, and the block stays compiled."""

import functools
from types import MethodType, SimpleNamespace

import nodes
import pytest
import torch
from comfy.ldm.minimax.model import _mod_gate, _mod_scale_shift
from families import family_setup, resized, streams_of
from hosting import ON_GPU, error, fail_after_piece, loaded
from transformer_setups import COMPILED, TOLERANCE, compiled, plain_setup, prepare, with_lora, without_room

pytestmark = pytest.mark.usefixtures("traceable_cpu_attention")
H3, ONLY_PARTS = "MiniMax H3", "only their attention and feed-forward parts are compiled"
CALLS, CHOSEN = [], []


@pytest.fixture(scope="module", autouse=True)
def _files_and_compiler(models):
    prepare(models)


def louder(gain, in_a_list=False, noise=0.0):
    """Makes a forward for H3 that only computes. KJNodes' own hands the attention its input in a list."""

    def forward(self, x, t_emb, mod_segments, rope_freqs, transformer_options):
        shift, scale, gate, *later = self.adaln_proj(t_emb)
        boxed = [_mod_scale_shift(self.norm1(x), shift, scale, mod_segments)]
        given = boxed if in_a_list else boxed[0]
        attended = self.attn(given, rope_freqs=rope_freqs, transformer_options=transformer_options)
        x = _mod_gate(x, gate, attended * gain, mod_segments)
        if noise:
            x = x + noise * torch.randn_like(x)
        hidden = _mod_scale_shift(self.norm2(x), later[0], later[1], mod_segments)
        return _mod_gate(x, later[2], self.mlp(hidden), mod_segments)

    return forward


def unboxing(self, boxed, **options):
    assert not torch.compiler.is_compiling()
    CALLS.append(self)
    return type(self).forward(self, boxed.pop(), **options)


def singles_out_a_block(self, x, t_emb, mod_segments, rope_freqs, transformer_options):
    return x + self.mlp(x) * (-2 if self in CHOSEN else 1)


def looks_up_a_module(self, x, t_emb, mod_segments, rope_freqs, transformer_options):
    return x + self.mlp(x) * (1 - 3 * CHOSEN.count(self.mlp))


def reads_a_weight(self, x, t_emb, mod_segments, rope_freqs, transformer_options):
    return x + self.mlp(x) * self.mlp.fc2.weight.ndim


def lists_the_modules(self, x, t_emb, mod_segments, rope_freqs, transformer_options):
    return x + self.mlp(x) * (1 - 3 * CHOSEN.count(self.get_submodule("mlp")))


def keeps_state(self, *args, **kwargs):
    assert not torch.compiler.is_compiling()
    CALLS.append(self)
    self.gain = len(CALLS) % 3 - 2.5
    return type(self).forward(self, *args, **kwargs) * self.gain


def catches_an_error(self, x, t_emb, mod_segments, rope_freqs, transformer_options):
    try:
        return x[torch.tensor([10**6])]
    except IndexError:
        return x + self.mlp(x)


def replaced(setup, forward, attention=None):
    model = setup.model.clone()
    for number, block in enumerate(model.model.diffusion_model.blocks):
        model.add_object_patch(f"diffusion_model.blocks.{number}.forward", MethodType(forward, block))
        if attention is not None:
            model.add_object_patch(f"diffusion_model.blocks.{number}.attn.forward", MethodType(attention, block.attn))
    return setup.but(model=model)


def sample(setup):
    CALLS.clear()
    return streams_of(setup.sample())[0], list(CALLS)


def assert_same(fast, plain, *patch, paths=(COMPILED,)):
    (actual, our_calls), (expected, calls) = (sample(replaced(each, *patch)) for each in (fast, plain))
    assert fast.paths == set(paths), fast.status.line()
    assert error(actual, expected) < TOLERANCE and our_calls == calls
    assert error(expected, sample(plain)[0]) > 10 * TOLERANCE, "the patch does nothing"


def graphs_made(setup):
    return setup.status.builds + setup.status.cache_loads


@pytest.mark.parametrize("attention", [None, unboxing])
@pytest.mark.usefixtures("fuser_on_any_device")
def test_a_forward_that_only_computes_is_traced(attention):
    plain = family_setup(H3)
    fast = compiled(plain, backend="auto")
    assert_same(fast, plain, louder(-3.0, bool(attention)), attention, paths=["fused"])
    assert not fast.status.notes and graphs_made(fast)
    size = {"tokens": 23, "height": 6, "width": 10}
    assert_same(
        *(resized(each, H3, **size) for each in (fast, plain)),
        louder(-3.0, bool(attention)),
        attention,
        paths=["fused"],
    )
    assert not graphs_made(fast)
    assert_same(fast, plain, louder(5.0, bool(attention)), attention, paths=["fused"])
    assert error(sample(fast)[0], sample(plain)[0]) < TOLERANCE and fast.paths == {"fused"}


@pytest.mark.parametrize(("attention", "matmuls"), [(None, 5), (unboxing, 3)])
def test_the_graphs_of_a_traced_forward_hold_the_matmuls_of_the_hosts_modules(monkeypatch, attention, matmuls):
    blocks, counts = loaded("compile.backends.dynamo.blocks"), []
    usual = blocks.written_inputs
    linear = {"op": "call_function", "target": torch.nn.functional.linear}
    monkeypatch.setattr(
        blocks, "written_inputs", lambda each: counts.append(len(each.graph.find_nodes(**linear))) or usual(each)
    )
    torch._dynamo.reset()
    plain = family_setup(H3).but(steps=1)
    assert_same(compiled(plain), plain, louder(-3.0, bool(attention)), attention)
    assert len(counts) == 1 + bool(attention) and sum(counts) == matmuls


@pytest.mark.parametrize(
    "forward", [singles_out_a_block, looks_up_a_module, reads_a_weight, lists_the_modules, catches_an_error]
)
def test_a_forward_that_could_tell_a_twin_or_a_graph_from_the_block_is_not_traced(forward):
    if ON_GPU and forward is catches_an_error:
        pytest.skip("a GPU reports a bad index too late")
    plain = family_setup(H3)
    fast, blocks = compiled(plain), plain.model.model.diffusion_model.blocks
    for chosen in (blocks[1], blocks[3]):
        CHOSEN[:] = [chosen, chosen.mlp]
        assert_same(fast, plain, forward)
        assert ONLY_PARTS in fast.status.line()
    CHOSEN.clear()


@pytest.mark.parametrize("build", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_self_check_takes_no_noise_from_the_forward(build):
    plain = family_setup(H3)
    fast = compiled(plain, build=build)
    assert_same(fast, plain, louder(1.0, noise=1.0))
    assert ONLY_PARTS not in fast.status.line()


def test_a_forward_that_does_more_calls_compiled_parts():
    plain = family_setup(H3)
    fast = compiled(plain)
    assert_same(fast, plain, keeps_state)
    assert ONLY_PARTS in fast.status.line() and fast.status.compiled_blocks == 2 * 5
    assert_same(fast, plain, keeps_state)
    assert not graphs_made(fast) and not fast.status.checks


def test_a_helper_that_a_removed_node_has_left_on_the_blocks():
    plain = plain_setup("qwen-image")
    bare = plain.sample()
    for block in plain.model.model.diffusion_model.transformer_blocks:
        block._apply_gate = MethodType(lambda self, *args: -type(self)._apply_gate(self, *args), block)
    fast = compiled(plain)
    actual = fast.sample()
    assert fast.paths == {COMPILED} and error(actual, plain.sample()) < TOLERANCE / 2 < error(actual, bare) / 10
    assert "if that node is gone, load the model again" in fast.status.line()


@pytest.mark.parametrize("patch", [(louder(-3.0, True), unboxing), (keeps_state,)], ids=["traced", "parts"])
@pytest.mark.parametrize("failing_piece", [1, 2, 5])
def test_a_failure_calls_nothing_twice(monkeypatch, patch, failing_piece):
    plain = family_setup(H3)
    fail_after_piece(monkeypatch, failing_piece)
    fast = compiled(plain)
    (actual, our_calls), (expected, calls) = (sample(replaced(each, *patch)) for each in (fast, plain))
    assert "host" in fast.paths and "memory ran out" in fast.status.line()
    assert error(actual, expected) < TOLERANCE and our_calls == calls


@pytest.mark.usefixtures("dynamic_vram")
@pytest.mark.parametrize("patch", [(louder(-3.0, True), unboxing), (keeps_state,)], ids=["traced", "parts"])
def test_with_a_lora_while_the_weights_do_not_fit(patch):
    """H3 fetches a whole block to scratch memory, which the layers that are loaded later would overwrite."""
    plain = with_lora(family_setup(H3), 0.5)
    fast = compiled(plain)
    for change in (without_room, lambda setup: setup, without_room):
        assert_same(change(fast), change(plain), *patch)


@pytest.mark.usefixtures("dynamic_vram")
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_forward_that_calls_the_real_blocks_own(is_traced):
    """The usual way to wrap a block. Where the wrapper hides the block in an object, the wrapper is traced."""

    def wrapped(setup):
        def wrapper(usual, holder):
            if is_traced:
                return lambda self, *args, **kwargs: holder.forward(*args, **kwargs) * 0.9
            return lambda self, *args, **kwargs: usual(*args, **kwargs) * 0.9

        model = setup.model.clone()
        for number, block in enumerate(model.model.diffusion_model.blocks):
            usual = MethodType(type(block).forward, block)
            forward = MethodType(wrapper(usual, SimpleNamespace(forward=usual)), block)
            model.add_object_patch(f"diffusion_model.blocks.{number}.forward", forward)
        return without_room(setup.but(model=model))

    plain = with_lora(family_setup(H3), 0.5)
    fast = compiled(plain)
    assert error(sample(wrapped(fast))[0], sample(wrapped(plain))[0]) < TOLERANCE
    assert fast.paths == {COMPILED} and (ONLY_PARTS not in fast.status.line()) == is_traced and graphs_made(fast) < 6


def test_a_forward_that_wraps_has_given_another_signature():
    plain = family_setup(H3)
    block = plain.model.model.diffusion_model.blocks[0]
    assert_same(compiled(plain), plain, functools.wraps(block.forward)(louder(-3.0)))


TUNER = {"blocks": "", "video_scale": 3.0, "audio_scale": 1.0, "audio_to_video_scale": 1.0, "video_to_audio_scale": 1.0}


@pytest.mark.parametrize(
    ("node_id", "name", "inputs", "is_traced"),
    [
        ("MiniMaxLowVRAMAttention", H3, {"head_chunks": 2}, True),
        ("LTX2AttentionTunerPatch", "LTX-2.3", {**TUNER, "triton_kernels": False}, False),
    ],
)
@pytest.mark.usefixtures("fuser_on_any_device")
def test_the_real_kjnodes(node_id, name, inputs, is_traced):
    if node_id not in nodes.NODE_CLASS_MAPPINGS:
        pytest.skip("name KJNodes in QUICKSTEP_TEST_PACKS")
    plain = family_setup(name)
    fast = compiled(plain, backend="auto")
    for change in (lambda setup: setup.patched(node_id, **inputs), lambda setup: setup):
        actual, expected = (sample(change(each))[0] for each in (fast, plain))
        assert fast.paths == {"fused"} and error(actual, expected) < TOLERANCE, fast.status.line()
        assert (ONLY_PARTS not in fast.status.line()) == is_traced
