"""The host is timed between two steps. That gives the status its gain, and a slower route is given up tier by tier."""

import itertools
import statistics
import time
from unittest import mock

import pytest
import torch
from comfy.ldm.modules import attention
from families import family_setup, streams_of
from hosting import (
    TOLERANCE,
    Setup,
    after_each_piece,
    assert_matches,
    conditioning,
    error,
    load_unet,
    loaded,
    with_times,
)
from transformer_setups import COMPILED, compiled, plain_setup, sized, with_lora
from transformer_setups import TOLERANCE as BLOCK_TOLERANCE

pytestmark = pytest.mark.usefixtures("no_speed_is_known")


def before_each_of_the_hosts_blocks(monkeypatch, work):
    kind = loaded("compile.comfyui.models.transformer.block_call").BlockCall
    usual = kind.run_reference
    monkeypatch.setattr(kind, "run_reference", lambda call, inputs: work(call) or usual(call, inputs))


def test_a_transformers_gain_is_that_of_all_its_blocks(monkeypatch):
    """The delays are far longer than the tiny model's work, so the right answer is known."""
    blocks = []
    monkeypatch.setattr(loaded("compile.runtime.host_trial"), "_LEAST_BACKLOG", 0.0)
    after_each_piece(monkeypatch, lambda _: time.sleep(0.15))
    before_each_of_the_hosts_blocks(monkeypatch, lambda call: blocks.append(call.module) or time.sleep(0.9))
    setup = compiled(plain_setup("wan").but(steps=6), build=False, cuda_graphs=False)
    count = len(setup.model.model.diffusion_model.blocks)
    setup.sample()
    gain = setup.status.gain
    assert setup.paths == {COMPILED} and 150 * count < gain.ours_ms < 250 * count
    assert gain.plain_ms - gain.ours_ms == pytest.approx(750 * count, rel=0.2)
    assert len(blocks) - setup.status.checks <= max(3, count), "it costs at most one step"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("delay", "is_rough"),
    [(lambda _: time.sleep(0.5), True), (lambda _: torch.cuda._sleep(10**9), False)],
    ids=["Python", "the card"],
)
def test_a_sample_is_rough_where_python_sets_the_hosts_pace(monkeypatch, delay, is_rough):
    setup = compiled(plain_setup("wan").but(steps=8), cuda_graphs=False)
    setup.but(steps=1).sample()
    speedup, samples = loaded("compile.runtime.speedup").Speedup, []
    monkeypatch.setattr(speedup, "add_sample", lambda self, sample, _: samples.append(sample))
    kind = loaded("compile.comfyui.models.transformer.block_call").BlockCall
    usual = kind.run_reference
    monkeypatch.setattr(kind, "run_reference", lambda call, inputs: (usual(call, inputs), delay(call))[0])
    setup.sample()
    assert setup.paths == {COMPILED} and statistics.mode(each.is_rough for each in samples) is is_rough


@pytest.mark.usefixtures("traceable_cpu_attention")
@pytest.mark.parametrize("name", ["unet", "Wan text-to-video", "MiniMax H3", "LTX-2"])
def test_timing_the_host_changes_no_picture_and_is_remembered(name, trials):
    def fresh():
        return Setup.of(load_unet(), size=32).compiled() if name == "unet" else compiled(family_setup(name))

    setup = fresh().but(steps=10)
    setup.but(steps=1).sample_repeatably()
    timed = streams_of(setup.sample())
    assert len(trials) == 2 and setup.status.gain is not None
    assert all(map(torch.equal, timed, streams_of(setup.sample()))) and not setup.status.checks
    loaded_again = fresh().but(steps=8)
    loaded_again.sample()
    assert len(trials) == 2 and loaded_again.status.gain is not None


@pytest.mark.usefixtures("traceable_cpu_attention")
def test_a_stream_that_a_step_cache_has_kept_is_not_written_to(trials):
    """H3's blocks work in place, so the input of its last block is also that block's result."""
    setup, kept = compiled(family_setup("MiniMax H3")).but(steps=10), []
    last_layer = setup.model.model.diffusion_model.final_layer
    with last_layer.register_forward_pre_hook(lambda _, inputs: kept.append((inputs[0], inputs[0].clone()))):
        setup.sample()
    assert setup.paths == {COMPILED} and len(trials) == 2
    assert kept and all(itertools.starmap(torch.equal, kept))


def test_another_size_or_a_lora_is_measured_anew_and_another_prompt_is_not(trials):
    setup = sized(compiled(plain_setup("flux").but(steps=8)), "flux", 32, 32)
    for changed, expected in (
        (setup, 2),
        (sized(setup, "flux", 32, 32, tokens=21), 2),
        (sized(setup, "flux", 8, 8), 4),
        (with_lora(setup), 6),
        (with_lora(setup, 0.5), 6),
    ):
        changed.sample()
        assert len(trials) == expected and changed.status.gain is not None


def test_a_cache_that_skips_blocks_shows_no_gain(trials):
    def skipping(executor, *args, **kwargs):
        model = executor.class_obj
        with mock.patch.object(model, "blocks", model.blocks[: 1 if next(steps) > 6 else None]):
            return executor(*args, **kwargs)

    setup, steps = compiled(plain_setup("wan").but(steps=10)), itertools.count()
    setup.model.add_wrapper_with_key("diffusion_model", "test", skipping)
    setup.sample()
    assert setup.paths == {COMPILED} and len(trials) == 2 and setup.status.gain is None


def test_an_attention_of_the_hosts_own_is_timed(trials, monkeypatch):
    setup = compiled(plain_setup("wan").but(steps=8))
    if hasattr(setup.model, "set_model_optimized_attention"):
        setup.model.set_model_optimized_attention(attention.attention_basic)
    else:
        monkeypatch.setattr(attention, "optimized_attention", attention.attention_basic)
    setup.sample()
    assert setup.paths == {COMPILED} and setup.status.gain is not None


def test_a_host_that_runs_out_of_memory_costs_only_the_figure(monkeypatch):
    def fail(_):
        failures.append(None)
        raise torch.OutOfMemoryError

    plain, failures = plain_setup("wan").but(steps=4), []
    fast = compiled(plain)
    fast.but(steps=1).sample()
    before_each_of_the_hosts_blocks(monkeypatch, fail)
    assert_matches(fast, plain, [COMPILED], BLOCK_TOLERANCE)
    assert len(failures) == 1 and fast.status.gain is None and not fast.status.notes


@pytest.mark.usefixtures("judged")
def test_copies_that_spill_are_given_up_at_that_size_and_that_is_remembered(monkeypatch):
    with_times(monkeypatch, lambda tier: (300.0 if tier.name == "DERIVED_WEIGHTS" else 50.0, 100.0))
    for steps in (8, 1):
        plain = Setup.of(load_unet(), size=32, steps=steps)
        fast = plain.compiled(cuda_graphs=False)
        assert_matches(fast, plain, ["fused"], 3 * TOLERANCE)
        assert "no rearranged weights are kept, since the full speed-up measured slower" in fast.status.line()
    fast.but(latent_image={"samples": torch.zeros(1, 4, 24, 24)}).sample()
    assert "measured slower" not in fast.status.line()


@pytest.mark.usefixtures("judged")
def test_two_sizes_in_one_step_give_up_their_copies_together(monkeypatch):
    buffers, trial = loaded("compile.modeling.buffers").Buffers, loaded("compile.runtime.host_trial").HostTrial
    allocate, end_region, allocations, lengths = buffers.allocate, trial.end_region, [], []

    def note_length(self, call, *rest):
        lengths.append(call.inputs["context"].shape[1])
        end_region(self, call, *rest)

    monkeypatch.setattr(
        buffers, "allocate", lambda self, derived: allocations.append(derived) or allocate(self, derived)
    )
    monkeypatch.setattr(trial, "end_region", note_length)
    with_times(
        monkeypatch, lambda tier: (300.0 if tier.name == "DERIVED_WEIGHTS" and lengths[-1] > 77 else 50.0, 100.0)
    )
    plain = Setup.of(load_unet(), size=32, steps=10).but(negative=conditioning(2, tokens=5 * 77))
    assert_matches(plain.compiled(cuda_graphs=False), plain, ["fused"], 3 * TOLERANCE)
    assert allocations == [True, False]


@pytest.mark.usefixtures("judged")
@pytest.mark.parametrize("our_ms", [50.0, 300.0])
def test_a_streamed_unet_is_judged_apart_from_one_that_fits(our_ms):
    plain, memory = Setup.of(load_unet(), size=32, steps=8), loaded("compile.runtime.memory")
    fast, is_slower = plain.compiled(cuda_graphs=False), our_ms > 100
    with pytest.MonkeyPatch.context() as patch:
        with_times(patch, lambda tier: (our_ms, 100.0))
        patch.setattr(memory, "best_tier", lambda *_: memory.Tier.PLAIN)
        assert error(fast.sample(), plain.sample()) < 3 * TOLERANCE
        assert fast.paths == ({"fused", "host"} if is_slower else {"fused"})
        assert_matches(fast.but(steps=2), plain.but(steps=2), ["host" if is_slower else "fused"], 3 * TOLERANCE)
        line = fast.status.line()
        assert "does not fit" in line and ("measured slower than plain ComfyUI" in line) == is_slower
    assert_matches(fast.but(steps=1), plain.but(steps=1), ["fused"], 3 * TOLERANCE)
    assert not fast.status.notes


def test_the_step_in_which_a_streamed_unet_fills_its_pages_is_not_judged(trials, monkeypatch):
    plain, memory = Setup.of(load_unet(), size=32, steps=1), loaded("compile.runtime.memory")
    monkeypatch.setattr(memory, "best_tier", lambda *_: memory.Tier.PLAIN)
    fast = plain.compiled(cuda_graphs=False)
    for seed in range(5):
        fast.but(seed=seed).sample()
    assert fast.paths == {"fused"} and not trials
    fast.but(steps=5).sample()
    assert trials


@pytest.mark.usefixtures("judged")
def test_blocks_that_really_take_longer_end_on_the_host(monkeypatch):
    after_each_piece(monkeypatch, lambda _: time.sleep(0.2))
    before_each_of_the_hosts_blocks(monkeypatch, lambda _: time.sleep(0.1))
    monkeypatch.setattr(loaded("compile.runtime.speedup"), "_AGREEMENT", 2.0)
    plain = plain_setup("wan").but(steps=10)
    fast = compiled(plain, build=False, cuda_graphs=False)
    assert error(fast.sample(), plain.sample()) < 2 * BLOCK_TOLERANCE and fast.paths == {COMPILED, "host"}
    assert_matches(fast.but(steps=1), plain.but(steps=1), ["host"], 1e-6)
    assert "measured slower than plain ComfyUI on this card" in fast.status.line()
