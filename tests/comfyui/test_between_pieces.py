"""Other packs' code in a block runs as it is written, as often as before, between compiled pieces."""

import functools
import gc
import sys
import types
import weakref
from unittest import mock

import comfy.samplers
import nodes
import pytest
import torch
from families import family_setup, resized, streams_of
from hosting import after_each_piece, conditioning, error, fail_after_piece, loaded, node, not_foreign
from transformer_setups import (
    COMPILED,
    FUSES,
    TOLERANCE,
    compiled,
    plain_setup,
    prepare,
    sized,
    with_lora,
    without_room,
)


@pytest.fixture(scope="module", autouse=True)
def _files_and_compiler(models):
    prepare(models)


class Pack:
    """Its patches count their calls, so one call too many changes the picture."""

    def __init__(self, model):
        self.model, self.calls, self.kept = model, [], None

    def gain(self, note=None):
        assert not torch.compiler.is_compiling()
        self.calls.append(note)
        return (-1.0) ** len(self.calls) * (1 + len(self.calls) % 3 / 2)

    def blocks(self, name="blocks"):
        return [
            (f"diffusion_model.{name}.{n}", each)
            for n, each in enumerate(getattr(self.model.model.diffusion_model, name))
        ]

    def attention_override(self):
        @torch.compiler.disable
        def override(usual, *args, **kwargs):
            options = kwargs["transformer_options"]
            assert options["optimized_attention_override"] is override
            options["calls_so_far"] = options.get("calls_so_far", 0) + 1
            return usual(*args, **kwargs) * self.gain((options.get("block_index"), options["calls_so_far"]))

        self.model.model_options["transformer_options"]["optimized_attention_override"] = override

    def output_patch(self):
        self.model.set_model_attn1_output_patch(
            lambda output, options: output * self.gain((options["block_index"], options["img_slice"]))
        )

    def patches_that_write_and_keep(self):
        """The first changes its input in place and leaves a note. The second keeps a tensor until the next block."""

        def before(query, key, value, extra_options, **_):
            value.mul_(self.gain())
            extra_options["note"] = extra_options.get("note", 0) + 1
            return {"q": key}

        def after(output, options):
            earlier, self.kept = self.kept, output
            self.gain(options["note"])
            return output if earlier is None else output + earlier

        self.model.set_model_attn1_patch(before)
        self.model.set_model_attn1_output_patch(after)

    def kept_tensors_written_later(self):
        """The first hook keeps its module's output, and the second scales that output in place."""

        def keeping(module, *args, **kwargs):
            self.kept = type(module).forward(module, *args, **kwargs)
            return self.kept

        def scaling(module, *args, **kwargs):
            self.kept.mul_(self.gain())
            return type(module).forward(module, *args, **kwargs)

        for path, block in self.blocks("double_blocks"):
            self.model.add_object_patch(f"{path}.img_attn.qkv.forward", types.MethodType(keeping, block.img_attn.qkv))
            self.model.add_object_patch(f"{path}.txt_attn.qkv.forward", types.MethodType(scaling, block.txt_attn.qkv))

    def other_work_from_the_fourth_call(self):
        def patch(query, key, value, pe, **_):
            if self.gain() and len(self.calls) < 4:
                return {}
            value.mul_(-3)
            return {"k": key, "pe": pe.clone()}

        self.model.set_model_attn1_patch(patch)

    def guided_cross_attention(self):
        def forward(module, *args, **kwargs):
            module.inplace, module.latest_gain = True, self.gain()
            return type(module).forward(module, *args, **kwargs) * module.latest_gain * 3

        for path, block in self.blocks():
            self.model.add_object_patch(f"{path}.cross_attn.forward", types.MethodType(forward, block.cross_attn))

    def chunked_feed_forward(self):
        def forward(module, tokens):
            for chunk in tokens.chunk(2, dim=1):
                chunk.copy_(type(module).forward(module, chunk) * self.gain())
            return tokens

        for path, block in self.blocks():
            self.model.add_object_patch(f"{path}.ffn.forward", types.MethodType(forward, block.ffn))

    def an_override_set_inside_the_block(self):
        def forward(module, tokens, table, transformer_options):
            result = type(module).forward(module, tokens, table, transformer_options=transformer_options)
            transformer_options["optimized_attention_override"] = lambda usual, *args, **named: (
                usual(*args, **named) * 4 * self.gain()
            )
            return result

        for path, block in self.blocks():
            self.model.add_object_patch(f"{path}.self_attn.forward", types.MethodType(forward, block.self_attn))

    def patches_that_edit_their_own_list(self):
        """The host's loop then skips a patch, or goes on to one that was not there when the loop began."""

        def patch(name, output, options):
            patches = options["patches"]["attn1_output_patch"]
            if name == "first" and len(patches) > 2:
                del patches[1]
            elif name == "last" and len(patches) < 3:
                patches.append(functools.partial(patch, "added"))
            return output * self.gain(name)

        for name in ("first", "second", "last"):
            self.model.set_model_attn1_output_patch(functools.partial(patch, name))

    def input_patch(self):
        self.model.set_model_attn1_patch(lambda query, key, value, **_: {"v": value * 3 * self.gain()})

    def _skipping(self, module, img, *args, **kwargs):
        if self.gain() and len(self.calls) % 2:
            self.kept = type(module).forward_orig(module, img, *args, **kwargs)
        return self.kept * -2

    def step_cache_as_an_object_patch(self):
        root = self.model.model.diffusion_model
        self.model.add_object_patch("diffusion_model.forward_orig", types.MethodType(self._skipping, root))

    def step_cache_for_each_call(self):
        def around(apply_model, call):
            with mock.patch.object(root, "forward_orig", types.MethodType(self._skipping, root)):
                return apply_model(call["input"], call["timestep"], **call["c"])

        root = self.model.model.diffusion_model
        self.model.set_model_unet_function_wrapper(around)

    def step_cache_inside_our_wrapper(self):
        def around(executor, *args, **kwargs):
            with mock.patch.object(root, "forward_orig", types.MethodType(self._skipping, root)):
                return executor(*args, **kwargs)

        root = self.model.model.diffusion_model
        self.model.add_wrapper_with_key("diffusion_model", "test", around)


CASES = {
    "attention_override": "flux",
    "output_patch": "flux",
    "patches_that_write_and_keep": "flux",
    "patches_that_edit_their_own_list": "flux",
    "guided_cross_attention": "wan",
    "chunked_feed_forward": "wan",
    "step_cache_as_an_object_patch": "flux",
    "step_cache_for_each_call": "flux",
    "step_cache_inside_our_wrapper": "flux",
}


def sample(setup, *patches):
    pack = Pack(setup.model.clone())
    for patch in patches:
        getattr(pack, patch)()
    return streams_of(setup.but(model=pack.model).sample())[0], pack.calls


def assert_same(fast, plain, *patches, paths=(COMPILED,), or_also=None):
    (actual, our_calls), (expected, calls) = sample(fast, *patches), sample(plain, *patches)
    assert fast.paths - {or_also} == set(paths), fast.status.line()
    assert our_calls == calls and calls
    effect = error(expected, streams_of(plain.sample())[0])
    assert effect > 5 * TOLERANCE, "the patch does nothing"
    assert error(actual, expected) < min(TOLERANCE, effect / 10)


@pytest.mark.parametrize("patch", CASES)
def test_a_patch_keeps_the_compiled_blocks(patch):
    plain = plain_setup(CASES[patch]).but(steps=3)
    fast = compiled(plain)
    assert_same(fast, plain, patch)
    assert not fast.status.notes
    assert_same(fast, plain, patch)
    assert (fast.status.builds, fast.status.cache_loads, fast.status.checks) == (0, 0, 0)
    assert error(fast.sample(), plain.sample()) < TOLERANCE and fast.paths == {COMPILED}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "patches"),
    [
        ("flux", ("patches_that_write_and_keep", "attention_override")),
        ("wan", ("guided_cross_attention", "chunked_feed_forward", "attention_override")),
    ],
)
def test_inductor_builds_the_pieces_and_only_the_first_change_of_size_compiles(name, patches):
    plain = with_lora(plain_setup(name))
    fast = compiled(plain, build=True)
    for turn, size in enumerate(({}, {"height": 10, "width": 14}, {"height": 16, "width": 6, "tokens": 70})):
        assert_same(sized(fast, name, **size), sized(plain, name, **size), *patches)
        assert turn < 2 or (fast.status.builds, fast.status.cache_loads) == (0, 0)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="an older Dynamo cannot resume a loop")
def test_a_loop_over_patches_leaves_a_few_large_pieces(monkeypatch):
    """Flux has two double blocks and two single ones here."""
    plain, pieces = plain_setup("flux").but(steps=1), []
    after_each_piece(monkeypatch, pieces.append)
    assert_same(compiled(plain), plain, "output_patch")
    assert len(pieces) == 2 * 4


def test_a_patch_whose_result_changes_keeps_the_compiled_blocks():
    plain = plain_setup("flux").but(steps=3)
    assert_same(compiled(plain), plain, "other_work_from_the_fourth_call")


@pytest.mark.usefixtures("dynamic_vram")
def test_the_globals_that_dynamo_adds_to_the_hosts_modules_are_no_change():
    """Dynamic VRAM's notes on the layers make the guards look afresh."""
    torch._dynamo.reset()
    gc.collect()
    plain = plain_setup("flux")
    fast = compiled(plain)
    assert_same(fast, plain, "output_patch")
    assert not fast.status.notes


@pytest.mark.usefixtures("traceable_cpu_attention")
def test_pieces_serve_any_number_of_steps_and_any_prompt():
    plain = family_setup("MiniMax H3").but(steps=3)
    fast = compiled(plain)
    assert_same(fast, plain, "attention_override")
    assert_same(*(resized(each, "MiniMax H3", tokens=23).but(steps=2) for each in (fast, plain)), "attention_override")
    assert (fast.status.builds, fast.status.cache_loads) == (0, 0)


def test_a_patch_that_changes_the_options_keeps_the_compiled_blocks():
    plain = plain_setup("wan")
    assert_same(compiled(plain), plain, "an_override_set_inside_the_block", "chunked_feed_forward")


def test_one_kind_of_patch_after_another():
    plain = plain_setup("flux")
    fast = compiled(plain)
    for patch in ("output_patch", "input_patch"):
        assert_same(fast, plain, patch)


def test_what_a_patch_leaves_in_the_options_needs_no_garbage_collection():
    def patch(output, options):
        options["note"] = output.clone()
        notes.append(weakref.ref(options["note"]))
        return output

    fast, notes = compiled(plain_setup("flux")), []
    fast.model.set_model_attn1_output_patch(patch)
    fast.sample()
    gc.disable()
    try:
        fast.sample()
    finally:
        gc.enable()
    assert fast.paths == {COMPILED} and len(notes) == 16 and not any(note() is not None for note in notes[8:])


@pytest.mark.parametrize("is_patched", [False, True])
def test_blocks_that_write_to_a_cache(is_patched):
    def frame_by_frame(setup):
        model = setup.model.clone()
        for number, block in enumerate(model.model.diffusion_model.blocks if is_patched else ()):
            forward = functools.partial(type(block.self_attn).forward, block.self_attn)
            model.add_object_patch(f"diffusion_model.blocks.{number}.self_attn.forward", forward)
        inputs = {name: getattr(setup, name) for name in ("positive", "negative", "latent_image", "cfg")}
        sampler, sigmas = comfy.samplers.ksampler("ar_video", {"num_frame_per_block": 1}), torch.tensor([1.0, 0.5, 0.0])
        return node(
            "SamplerCustom", model=model, add_noise=True, noise_seed=1, sampler=sampler, sigmas=sigmas, **inputs
        )["samples"]

    plain = family_setup("Wan causal")
    fast = compiled(plain, build=False)
    assert error(frame_by_frame(fast), frame_by_frame(plain)) < TOLERANCE
    assert fast.paths == {COMPILED}, fast.status.line()


@pytest.mark.parametrize("failing_piece", range(1, 9))
def test_a_piece_that_fails_between_patches_calls_none_twice(monkeypatch, failing_piece):
    """The patches keep tensors and write to them, and Flux's pieces write to their inputs."""
    plain = plain_setup("flux")
    fail_after_piece(monkeypatch, failing_piece)
    fast = compiled(plain)
    assert_same(
        fast, plain, "attention_override", "kept_tensors_written_later", paths=["torch", "host"], or_also=COMPILED
    )
    assert "memory ran out" in fast.status.line()


def test_a_piece_that_cannot_be_built_after_a_patch_has_run_costs_only_speed(monkeypatch):
    def build_only_the_first(*inputs):
        if pack_has_run:
            raise RuntimeError("no kernel image")
        return usual(*inputs)

    builds, plain, pack_has_run, gain = loaded("compile.backends.inductor.builds"), plain_setup("wan"), [], Pack.gain
    usual = builds.build
    monkeypatch.setattr(builds, "build", build_only_the_first)
    monkeypatch.setattr(Pack, "gain", lambda *call: pack_has_run.append(None) or gain(*call))
    fast = compiled(plain, backend="inductor", dynamic="off", mode="max-autotune-no-cudagraphs")  # Not built yet.
    assert_same(fast, plain, "attention_override", paths=["torch", "fused" if FUSES else "host"])
    assert "no kernel image" in fast.status.line()


def test_an_error_in_a_patch_is_the_jobs_as_in_plain_comfyui():
    def override(usual, *args, **kwargs):
        calls.append(None)
        if len(calls) == 3:
            raise ValueError("the pack's own")
        return usual(*args, **kwargs)

    plain, calls = plain_setup("wan"), []
    fast = compiled(plain)
    fast.model.model_options["transformer_options"]["optimized_attention_override"] = override
    with pytest.raises(ValueError, match="the pack's own"):
        fast.sample()
    assert len(calls) == 3
    assert error(fast.sample(), plain.sample()) < TOLERANCE and fast.paths == {COMPILED}


def test_our_layers_are_checked_against_the_hosts_although_a_patch_runs_in_every_block(monkeypatch):
    dense = loaded("compile.comfyui.weights.formats.dense").Dense
    usual = dense.multiply
    wrong = not_foreign(lambda layer, x: usual(layer, x) * (1 + (layer.out_features == 3 * 256) / 10))
    monkeypatch.setattr(dense, "multiply", wrong)
    plain = plain_setup("flux")
    fast = compiled(plain, dynamic="off")
    assert_same(fast, plain, "attention_override", paths=["host"])
    assert "in its self-check" in fast.status.line()


def test_a_hook_and_a_bypass_lora_are_called_between_the_pieces():
    plain = plain_setup("wan")
    bare = plain.sample()
    for block in plain.model.model.diffusion_model.blocks:
        block.self_attn.o.register_forward_hook(lambda _, __, result: result * -3)
    fast = compiled(plain)
    actual = fast.sample()
    assert fast.paths == {COMPILED} and error(actual, plain.sample()) < TOLERANCE < error(actual, bare) / 10


def test_an_attention_that_a_flag_has_picked_is_called_as_it_is(monkeypatch):
    attention = loaded("compile.comfyui.attention")
    monkeypatch.setattr(attention.args, "use_sage_attention", True)
    monkeypatch.setattr(attention, "_is_fused", lambda: False)
    plain, calls, usual = plain_setup("flux"), [], comfy.model_management.get_free_memory
    sliced = comfy.ldm.modules.attention.attention_split
    monkeypatch.setattr(comfy.ldm.flux.math, "optimized_attention", sliced)
    spy = not_foreign(lambda *a, **k: calls.append(sys._getframe(1).f_code.co_name) or usual(*a, **k))
    monkeypatch.setattr(comfy.model_management, "get_free_memory", spy)
    fast = compiled(plain)
    actual, count = fast.sample(), calls.count("attention_split")
    assert error(actual, plain.sample()) < TOLERANCE and fast.paths == {COMPILED} and not fast.status.notes
    assert count == 8


@pytest.mark.usefixtures("dynamic_vram")
@pytest.mark.parametrize("name", ["Wan text-to-video", "MiniMax H3", "LTX-2"])
@pytest.mark.parametrize("patches", [(), ("attention_override",)])
def test_a_lora_is_added_once_while_the_weights_do_not_fit(name, patches):
    """H3 and LTX-2 fetch their own blocks, into scratch memory that the self-check would use a second time."""

    plain = with_lora(family_setup(name), 0.5)
    fast = compiled(plain)
    for change in (without_room, lambda setup: setup, without_room):
        actual, expected = (sample(change(setup), *patches)[0] for setup in (fast, plain))
        assert fast.paths == {COMPILED} and error(actual, expected) < TOLERANCE, fast.status.line()


def _text(width):
    return conditioning(5, 20, width)


REAL_PACKS = {
    "WanVideoNAG": ("wan", {"conditioning": _text(4096), "nag_scale": 11.0, "nag_alpha": 0.9, "nag_tau": 2.5}),
    "WanChunkFeedForward": ("wan", {"chunks": 2, "dim_threshold": 8}),
    "LTXVChunkFeedForward": ("LTX-2", {"chunks": 2, "dim_threshold": 8}),
    "MiniMaxChunkFeedForward": ("MiniMax H3", {"chunks": 2, "seq_threshold": 8}),
    "TeaCache": (
        "flux",
        {"model_type": "flux", "rel_l1_thresh": 1e9, "start_percent": 0, "end_percent": 1, "cache_device": "cpu"},
    ),
}


@pytest.mark.parametrize("node_id", REAL_PACKS)
def test_the_real_packs(node_id):
    if node_id not in nodes.NODE_CLASS_MAPPINGS:
        pytest.skip("name KJNodes and TeaCache in QUICKSTEP_TEST_PACKS")
    name, inputs = REAL_PACKS[node_id]
    plain = (plain_setup(name) if name.islower() else family_setup(name)).but(steps=4)
    fast, patched = compiled(plain, build=True).patched(node_id, **inputs), plain.patched(node_id, **inputs)
    actual, expected, bare = (streams_of(each.sample())[0] for each in (fast, patched, plain))
    assert fast.paths == {COMPILED}, fast.status.line()
    assert error(actual, expected) < TOLERANCE
    assert "Chunk" in node_id or error(expected, bare) > 2 * TOLERANCE
