"""Where foreign code runs, only our pieces are timed. No gain is shown, but a slower route is given up."""

import itertools
import time
from collections import Counter
from dataclasses import replace
from types import MethodType
from unittest import mock

import comfy.model_management as management
import pytest
import torch
from changes import attention_override, attention_patches, deep_shrink, image_adapter
from comfy.ldm.modules import attention
from families import family_setup, streams_of
from hosting import TOLERANCE, Setup, after_each_piece, assert_matches, error, load_unet, loaded, with_times
from transformer_setups import COMPILED, compiled, plain_setup, with_lora, without_room
from transformer_setups import TOLERANCE as BLOCK_TOLERANCE

pytestmark = pytest.mark.usefixtures("no_speed_is_known", "traceable_cpu_attention")

H3 = "MiniMax H3"


def overridden(setup, work, monkeypatch=None):
    model = setup.model.clone()
    options = model.model_options["transformer_options"]
    options["optimized_attention_override"] = lambda usual, *args, **kwargs: work() or usual(*args, **kwargs)
    return setup.but(model=model)


def hooked(setup, work, monkeypatch):
    """Only the last block has the hook, and the call's inputs do not show it."""
    layer = setup.model.model.diffusion_model.blocks[-1].attn.qkv_proj
    monkeypatch.setitem(layer._forward_hooks, 0, lambda *_: work())
    return setup


def with_a_replaced_helper(setup, work, monkeypatch):
    usual = management.cast_to
    monkeypatch.setattr("hook_breaker_ac10a0.SAVED_FUNCTIONS", [])  # The host puts `cast_to` back every ten seconds.
    monkeypatch.setattr(management, "cast_to", lambda *args, **kwargs: work() or usual(*args, **kwargs))
    monkeypatch.setattr(attention, "optimized_attention", attention.attention_basic)
    return setup


def with_a_traced_forward(setup, work, monkeypatch):
    def forward(self, x, t_emb, mod_segments, rope_freqs, transformer_options):
        x.data.mul_(0.5)  # No version counter shows this write.
        return x + self.mlp(x)

    for number, block in enumerate(setup.model.model.diffusion_model.blocks):
        setup.model.add_object_patch(f"diffusion_model.blocks.{number}.forward", MethodType(forward, block))
    return setup


def before_each_timed_graph(monkeypatch, work):
    kind = loaded("compile.runtime.traced_trial").TracedTrial
    usual = kind._time_the_traced_graph

    def time_the_traced_graph(trial, piece, inputs):
        return usual(trial, replace(piece, traced=lambda *given: work(piece, given) or piece.traced(*given)), inputs)

    monkeypatch.setattr(kind, "_time_the_traced_graph", time_the_traced_graph)


@pytest.fixture
def lowest_tier(monkeypatch, judged):
    """One verdict then decides, and takes few steps."""
    memory = loaded("compile.runtime.memory")
    monkeypatch.setattr(memory, "best_tier", lambda *_: memory.Tier.KERNELS)
    monkeypatch.setattr(loaded("compile.runtime.speedup"), "_AGREEMENT", 2.0)


def unet(steps):
    return Setup.of(load_unet(), size=32, steps=steps)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (H3, overridden),
        (H3, hooked),
        (H3, with_a_traced_forward),
        ("Wan text-to-video", with_a_replaced_helper),
        ("unet", overridden),
    ],
)
def test_timing_changes_no_picture_and_repeats_no_foreign_code(name, change, trials, monkeypatch):
    bare, calls = unet(1).compiled() if name == "unet" else compiled(family_setup(name)), []
    setup = change(bare, lambda: calls.append(None), monkeypatch).but(steps=10)
    setup.but(steps=1).sample_repeatably()
    calls.clear()
    timed, timed_calls = streams_of(setup.sample()), len(calls)
    assert len(trials) == 2 and setup.paths == {"fused" if name == "unet" else COMPILED} and setup.status.gain is None
    assert all(map(torch.equal, timed, streams_of(setup.sample())))
    assert len(trials) == 2 and len(calls) == 2 * timed_calls and bool(calls) == (change is not with_a_traced_forward)


@pytest.mark.usefixtures("dynamic_vram")
def test_timing_adds_no_lora_twice_while_the_weights_do_not_fit(trials):
    setup = overridden(without_room(compiled(with_lora(family_setup(H3), 0.5))), lambda: None).but(steps=10)
    setup.but(steps=1).sample_repeatably()
    timed = streams_of(setup.sample())
    assert len(trials) == 2 and setup.paths == {COMPILED}
    assert all(map(torch.equal, timed, streams_of(setup.sample())))


def test_a_layer_that_the_host_runs_is_not_repeated(models, trials, monkeypatch):
    """Other packs' code may run in such a layer."""
    models("diffusion_models/small-flux.fp8")
    monkeypatch.setattr(loaded("compile.comfyui.weights.formats"), "FORMATS", ())
    setup, calls = compiled(plain_setup("flux", load_unet("small-flux.fp8"))).but(steps=8), []
    setup = overridden(with_a_replaced_helper(setup, lambda: calls.append(None), monkeypatch), lambda: None)
    setup.but(steps=1).sample()
    counts = []
    for _ in range(2):
        calls.clear()
        setup.sample()
        counts.append(len(calls))
    assert trials and setup.paths == {COMPILED} and counts[0] == counts[1] > 0


def test_a_hook_that_is_removed_does_not_hide_the_gain(trials, monkeypatch):
    setup = compiled(family_setup(H3)).but(steps=10)
    monkeypatch.setattr(loaded("compile.runtime.speedup"), "_MOST_LOST_TRIALS", 3)
    with monkeypatch.context() as patch:
        for steps in (10, 1, 1, 1):
            hooked(setup, lambda: None, patch).but(steps=steps).sample()
    assert len(trials) == 2 and setup.status.gain is None
    setup.sample()
    assert len(trials) == 4 and setup.status.gain is not None


@pytest.mark.usefixtures("lowest_tier")
@pytest.mark.parametrize(("ours", "traced", "foreign"), [(0.04, 0.02, 0.0), (0.02, 0.04, 0.06)])
def test_a_blocks_pieces_are_judged_without_the_foreign_code(monkeypatch, ours, traced, foreign):
    """The delays are far longer than the tiny model's work, so the right answer is known."""
    timed, plain = [], plain_setup("wan").but(steps=9)
    after_each_piece(monkeypatch, lambda _: time.sleep(ours))
    before_each_timed_graph(monkeypatch, lambda piece, _: timed.append(piece) or time.sleep(traced))
    fast = overridden(compiled(plain, build=False, cuda_graphs=False), lambda: time.sleep(foreign))
    assert error(fast.sample(), plain.sample()) < 2 * BLOCK_TOLERANCE
    if ours > traced:
        assert fast.paths == {COMPILED, "host"} and "measured slower than plain ComfyUI" in fast.status.line()
    else:
        assert fast.paths == {COMPILED} and "measured slower" not in fast.status.line()
        assert set(Counter(timed).values()) == {2}, "both samples time each piece, in one block only"


@pytest.mark.usefixtures("judged")
def test_a_tie_with_the_traced_graphs_keeps_the_next_tier(monkeypatch):
    tiers = []
    with_times(monkeypatch, lambda tier: tiers.append(tier) or (110.0 if tier is tiers[0] else 100.0, 100.0))
    fast = overridden(compiled(family_setup(H3)), lambda: None).but(steps=16)
    fast.sample()
    assert len(set(tiers)) == 2 and fast.paths == {COMPILED}


@pytest.mark.usefixtures("lowest_tier")
def test_looking_for_a_slow_hook_in_each_job_uses_up_no_trials(monkeypatch):
    times, setup = [(200.0, 100.0)], compiled(family_setup(H3)).but(steps=10)
    with_times(monkeypatch, lambda _: times[-1])
    monkeypatch.setattr(loaded("compile.runtime.speedup"), "_MOST_LOST_TRIALS", 3)
    with monkeypatch.context() as patch:
        for steps in (10, 2, 2, 2):
            hooked(setup, lambda: None, patch).but(steps=steps).sample()
            assert setup.paths == {COMPILED, "host"}
    times.append((100.0, 200.0))
    setup.sample()
    assert setup.paths == {COMPILED} and setup.status.gain is not None


def test_a_traced_graph_that_runs_out_of_memory_halfway_costs_nothing(monkeypatch):
    def fail(piece, inputs):
        if piece.written:
            failures.append([inputs[place].fill_(torch.nan) for place in piece.written])
            raise torch.OutOfMemoryError

    plain, failures = overridden(family_setup(H3), lambda: None).but(steps=8), []
    before_each_timed_graph(monkeypatch, fail)
    fast = compiled(plain)
    for actual, expected in zip(streams_of(fast.sample()), streams_of(plain.sample()), strict=True):
        assert error(actual, expected) < 2 * BLOCK_TOLERANCE
    assert fast.paths == {COMPILED} and len(failures) == 1 and "memory ran out" not in fast.status.line()


@pytest.mark.usefixtures("lowest_tier")
@pytest.mark.parametrize("is_slower", [True, False])
def test_a_unets_pieces_are_judged_without_the_foreign_code(monkeypatch, is_slower):
    def delay_once_in_a_step(counter):
        if next(counter) == 0:
            time.sleep(1.0)

    def count_anew(executor, *args, **kwargs):
        counters[:] = [itertools.count()]
        return executor(*args, **kwargs)

    counters, kind = [], loaded("compile.comfyui.models.unet").UNetCall
    usual, plain = kind.run_reference, unet(9)
    monkeypatch.setattr(kind, "run_reference", lambda *call: time.sleep(0.5) or usual(*call))
    after_each_piece(monkeypatch, lambda _: is_slower and delay_once_in_a_step(counters[0]))
    fast = overridden(
        plain.compiled(cuda_graphs=False), lambda: None if is_slower else delay_once_in_a_step(counters[0])
    )
    fast.model.add_wrapper_with_key("apply_model", "test", count_anew)
    assert error(fast.sample(), plain.sample()) < 3 * TOLERANCE
    assert fast.paths == ({"fused", "host"} if is_slower else {"fused"}) and fast.status.gain is None
    assert ("measured slower" in fast.status.line()) == is_slower


@pytest.mark.parametrize("change", [image_adapter, attention_patches, attention_override, deep_shrink])
@pytest.mark.usefixtures("graphs_on_any_device")
def test_a_unet_with_graphs_is_judged_whatever_its_patches(change, trials):
    plain = unet(10)
    assert_matches(change(plain.compiled()), change(plain), ["fused"], 3 * TOLERANCE)
    assert trials and None not in trials


def test_the_host_does_without_the_attention_that_a_patch_has_taken_over(monkeypatch):
    kind, counts = loaded("compile.comfyui.models.unet").UNetCall, {}
    usual = kind.run_reference

    def counting_attentions(call, inputs):
        counted = mock.Mock(wraps=attention.attention_basic)
        with mock.patch.object(attention, "optimized_attention", attention.wrap_attn(counted)):
            result = usual(call, inputs)
        counts[change] = counted.call_count  # The latest call is a trial's.
        return result

    monkeypatch.setattr(kind, "run_reference", counting_attentions)
    for change in (attention_patches, image_adapter, attention_override):
        change(unet(6).compiled()).sample()
    assert counts[image_adapter] == counts[attention_patches] - 3 > 0 == counts[attention_override]


def more_keys(query, key, value, _):
    return query, key.repeat(1, 2, 1), value.repeat(1, 2, 1)


def enlarged(factor):
    def change(setup):
        methods = {"downscale_method": "bicubic", "upscale_method": "bicubic", "downscale_after_skip": True}
        span = {"start_percent": 0.0, "end_percent": 1.0}
        return setup.patched("PatchModelAddDownscale", block_number=1, downscale_factor=1 / factor, **span, **methods)

    return change


@pytest.mark.parametrize(
    ("change", "is_judged"),
    [
        (lambda setup: setup.model.set_model_attn1_patch(more_keys) or setup, False),
        (enlarged(1.25), False),
        (enlarged(0.75), True),
    ],
    ids=["more keys", "a larger image", "a smaller image"],
)
def test_a_patch_that_adds_to_our_work_is_not_held_against_us(change, is_judged, trials):
    fast = change(unet(8).compiled().but(latent_image={"samples": torch.zeros(1, 4, 21, 19)}))
    fast.sample()
    assert fast.paths == {"fused"} and bool(trials) == is_judged
