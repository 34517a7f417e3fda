"""Compiled blocks run inside the host's recording of allocations, and nothing that we keep is made there."""

import itertools

import comfy.model_management
import comfy.model_prefetch
import pytest
import torch
from comfy.ldm.minimax import model as h3
from comfy.nested_tensor import NestedTensor
from comfyui_quickstep.bench.prompts import MODELS
from families import family_setup, resized, streams_of
from hosting import (
    ON_GPU,
    Setup,
    after_each_piece,
    conditioning,
    error,
    in_prompt,
    load_unet,
    loaded,
    unload_models,
    with_times,
)
from transformer_setups import COMPILED, TOLERANCE, compiled, with_lora

pytestmark = pytest.mark.usefixtures("dynamic_vram", "todays_fused_layers")
if hasattr(comfy.model_prefetch, "malloc_graph_begin"):
    pytest.skip("this ComfyUI records by itself, in every other test", allow_module_level=True)


@pytest.fixture
def recorder(monkeypatch):
    from later import recording

    loaded("compile.ops.preload").preload(inductor=True).join()
    monkeypatch.setattr(h3.MiniMaxH3Model, "forward", recording.recorded_forward(h3.MiniMaxH3Model.forward))
    recorder = recording.Recorder(monkeypatch)
    yield recorder
    in_prompt(recorder.cleanup_malloc_graph)


def sampled(setup, recorder):
    """The host drops its recording after each node."""
    recorder.finished.clear()
    latent = streams_of(setup.sample())[0]
    in_prompt(recorder.cleanup_malloc_graph)
    return latent


@pytest.mark.parametrize("name", ["MiniMax H3", "Qwen-Image 2.1"])
def test_only_a_step_that_prepares_leaves_the_recording(name, recorder, monkeypatch):
    def spy(owner, method):
        usual = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *call: seen.add((owner.__name__, recorder.is_open)) or usual(*call))

    seen, twin = set(), loaded("compile.comfyui.models.transformer.twin").BlockTwin
    spy(twin, "__init__")
    spy(loaded("compile.runtime.fast_path").FastPath, "_compare")
    plain = with_lora(family_setup(name), 0.5).but(steps=3)
    fast = compiled(plain, cuda_graphs=False)
    for size, is_new in (({}, True), ({}, False), ({"width": 14}, True)):
        expected = sampled(resized(plain, name, **size), recorder)
        assert error(sampled(resized(fast, name, **size), recorder), expected) < TOLERANCE
        assert fast.paths == {COMPILED} and recorder.finished[::2] == [not is_new, True], fast.status.line()
    assert seen == {("BlockTwin", False), ("FastPath", False)} and recorder.rogues == 0


@pytest.mark.usefixtures("timing_the_host")
def test_a_step_after_which_the_host_is_timed_leaves_nothing_in_the_recording(recorder, monkeypatch):
    with_times(monkeypatch, lambda _: (100.0, 200.0))
    fast = compiled(resized(family_setup("MiniMax H3"), "MiniMax H3", width=30).but(steps=8), cuda_graphs=False)
    first, second = (sampled(fast, recorder) for _ in range(2))
    assert error(first, second) < TOLERANCE and fast.status.gain is not None
    assert all(recorder.finished) and recorder.rogues == 0


@pytest.mark.slow
def test_a_build_at_a_known_size_leaves_the_recording_too(recorder):
    fast = compiled(family_setup("Qwen-Image 2.1").but(steps=3), build=True, cuda_graphs=False)
    sampled(fast, recorder)
    torch._dynamo.reset()  # As another pack's compile node may do.
    sampled(fast, recorder)
    assert fast.paths == {COMPILED} and recorder.finished == [False, True, True]


def test_the_hosts_pause_lasts_through_our_call(recorder, monkeypatch):
    def noted(*call):
        result = usual(*call)
        states.append(recorder.is_recording)
        return result

    fast = compiled(family_setup("Qwen-Image 2.1"), cuda_graphs=False)
    sampled(fast, recorder)
    runner, states = loaded("compile.runtime.runner").Runner, []
    usual = runner._run_region
    monkeypatch.setattr(runner, "_run_region", noted)
    sampled(fast, recorder)
    assert states == [False, True] * 3 + [True] * 3, "the prompt's pass of each block is paused, in the first step"


def plant_a_shortage(monkeypatch, recorder, model):
    """In the second block of the third step from now, after that block has written into its inputs."""

    def fail(_):
        if next(calls) == 2 * len(model.model.diffusion_model.blocks) + 2:
            assert recorder.is_recording
            if ON_GPU:
                torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device="cuda")
            recorder.graph.has_failed = True
            raise torch.OutOfMemoryError("out of memory")

    calls = itertools.count(1)
    after_each_piece(monkeypatch, fail)


@pytest.mark.fills_the_gpu
@pytest.mark.parametrize("is_patched", [False, True], ids=["the step is repeated", "the block is repeated"])
def test_a_shortage_in_a_recorded_step_falls_back(recorder, monkeypatch, is_patched):
    def count_pins(arguments):
        pinned.extend(page for page in plain.model._vbar_get().get_residency() if page & 2)
        return arguments["denoised"]

    plain, pinned = with_lora(family_setup("MiniMax H3"), 0.5).but(steps=4), []
    if is_patched:
        plain.model.set_model_patch_replace(
            lambda inputs, host: host["original_block"](inputs), "dit", "double_block", 0
        )
    plain.model.set_model_sampler_post_cfg_function(count_pins)
    plant_a_shortage(monkeypatch, recorder, plain.model)
    fast, expected = compiled(plain, cuda_graphs=False), sampled(plain, recorder)
    assert error(sampled(fast, recorder), expected) < TOLERANCE and not pinned
    assert fast.paths == {COMPILED, "host"} and "memory ran out" in fast.status.line()
    assert error(sampled(fast, recorder), expected) < TOLERANCE and fast.paths == {COMPILED}


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.fills_the_gpu
def test_a_full_size_job_needs_about_the_memory_of_plain_comfyui(recorder, monkeypatch):
    """Run it with -s to see the figures."""

    def measured(label, setup):
        in_prompt(comfy.model_management.soft_empty_cache)
        with memory.PeakMemory(device) as peak:
            latent = sampled(setup, recorder)
        peaks[label] = (peak.gpu_bytes - idle) / memory.GIB
        print(f"{label}: {peaks[label]:.2f} GiB; the recordings that lasted: {recorder.finished}", flush=True)
        return latent

    memory, device, peaks = loaded("compile.utils.peak_memory"), comfy.model_management.get_torch_device(), {}
    unload_models()
    idle, text = memory.gpu_bytes_in_use(device), conditioning(1, tokens=128, width=5120)
    streams = NestedTensor([torch.zeros(shape) for shape in MODELS["h3.int8"].streams(864, 480)])
    plain = Setup(load_unet("h3.int8"), text, text, {"samples": streams}, steps=4, cfg=1.0)
    fast, expected = compiled(plain), measured("plain, the first job", plain)
    measured("plain", plain)
    for label in ("compiled, the first job", "compiled"):
        assert error(measured(label, fast), expected) < 0.1 and fast.paths == {COMPILED}, fast.status.line()
    plant_a_shortage(monkeypatch, recorder, plain.model)
    assert error(measured("compiled, with a shortage", fast), expected) < 0.1 and fast.paths == {COMPILED, "host"}
    assert error(measured("compiled, after it", fast), expected) < 0.1 and fast.paths == {COMPILED}
    assert peaks["compiled"] < 1.25 * peaks["plain"] and recorder.rogues == 0


def test_block_graphs_are_captured_outside_it_and_replayed_inside(recorder, monkeypatch, graphs_on_any_device):
    monkeypatch.setattr(loaded("compile.runtime.cuda_graphs.cache"), "waits_for_python", lambda _: True)
    graphs, seen = loaded("compile.runtime.cuda_graphs.graphs").Graphs, set()
    usual = graphs._capture
    monkeypatch.setattr(graphs, "_capture", lambda *call: seen.add(recorder.is_open) or usual(*call))
    plain = family_setup("Qwen-Image 2.1").but(steps=6)
    fast, expected = compiled(plain), sampled(plain, recorder)
    for _ in range(2):
        assert error(sampled(fast, recorder), expected) < TOLERANCE and fast.paths == {COMPILED}
    assert (seen, fast.status.piece_replays) == ({False}, 6 * 3) and all(recorder.finished), fast.status.line()
