"""Speed gives way when memory is short, and ComfyUI can take back all that we hold."""

import ctypes
import gc
import random
import weakref
from collections import Counter

import comfy.memory_management
import comfy.model_management as management
import comfy.model_patcher
import psutil
import pytest
import torch
from changes import lora
from hosting import (
    FASTEST,
    ON_GPU,
    REPLAYED,
    TOLERANCE,
    Setup,
    assert_matches,
    error,
    forget_results,
    in_prompt,
    load_unet,
    loaded,
    unload_models,
)

MIB = 1024**2


def runner_of(module):
    (runner,) = loaded("compile.comfyui.host")._runners[module].values()
    return runner


def held_bytes(setup):
    return runner_of(setup.model.model.diffusion_model).held_bytes


def settled_memory():
    """This process's GPU memory and RAM, once the host has cleaned up. Other programs may share the card."""
    forget_results()
    in_prompt(lambda: (gc.collect(), management.soft_empty_cache()))
    graphs = ctypes.c_uint64()
    if ON_GPU and torch.version.cuda:
        driver, reserved_now = ctypes.CDLL("nvcuda.dll" if psutil.WINDOWS else "libcuda.so.1"), 2
        assert driver.cuDeviceGetGraphMemAttribute(0, reserved_now, ctypes.byref(graphs)) == 0
    return torch.cuda.memory_reserved() + graphs.value if ON_GPU else 0, psutil.Process().memory_info().rss


def test_copies_then_graphs_then_resident_weights_are_given_up(monkeypatch, preparations):
    plain = Setup.of(load_unet())
    fast = plain.compiled()
    fast.sample()
    memory, sizes = loaded("compile.runtime.memory"), {}
    best_tier = memory.best_tier
    monkeypatch.setattr(memory, "best_tier", lambda _, *needs: best_tier(sizes["spare"](*needs), *needs))
    held = [held_bytes(fast)]
    for spare, path, words in (
        (lambda working, required, derived: derived + 2 * working, REPLAYED, "no rearranged weights"),
        (lambda working, required, derived: required + 2 * working, "fused", "no CUDA graph"),
        (lambda working, required, derived: working, "fused", "does not fit"),
    ):
        sizes["spare"] = spare
        assert_matches(lora(fast), lora(plain), [path])
        assert words in fast.status.line()
        held.append(held_bytes(fast))
    assert held == sorted(held, reverse=True) and held[0] > held[1] > held[2] > held[3] == 0
    sizes["spare"] = lambda *_: 2**60
    assert_matches(fast, plain, [REPLAYED])


@pytest.mark.parametrize(
    ("refusals", "calls", "caution"), [(1, {FASTEST: 3}, 1), (2, {FASTEST: 3}, 1.8), (3, {"fused": 3}, 1.8)]
)
def test_refused_weights_are_asked_for_again_with_more_caution(monkeypatch, refusals, calls, caution):
    plain = Setup.of(load_unet(), steps=3)
    fast, loans, memory = (
        plain.compiled(),
        loaded("compile.comfyui.weights.resident").ResidentBinder,
        loaded("compile.runtime.memory"),
    )
    hold, best_tier, refused, estimates = loans.bind, memory.best_tier, [], []

    def refuse(self, call):
        if len(refused) < refusals:
            refused.append(None)
            raise loaded("compile.utils.outcome").PageFaultRefused
        return hold(self, call)

    monkeypatch.setattr(loans, "bind", refuse)
    monkeypatch.setattr(memory, "best_tier", lambda *sizes: estimates.append(sizes[1]) or best_tier(*sizes))
    assert_matches(fast, plain, calls)
    assert fast.status.calls == calls and ("does not fit" in fast.status.line()) == (refusals == 3)
    assert_matches(fast, plain)
    assert estimates[-1] == caution * estimates[0]
    for _ in range(6):
        fast.but(steps=1).sample()
    assert estimates[-1] == estimates[0]


@pytest.mark.usefixtures("dynamic_vram")
@pytest.mark.parametrize(("shortages", "calls"), [(2, {"fused": 6}), (3, {"fused": 6})])
def test_weights_come_back_after_a_shortage_in_the_middle_of_a_call(shortages, calls):
    plain = Setup.of(load_unet(), steps=6)
    fast, steps = plain.compiled(), []

    def ask_for_one_page(image, options):
        steps.extend([None] * (options["block"] == ("input", 0)))
        if len(steps) <= shortages:
            fast.model._vbar_get().free_memory(1)
        return image

    fast.model.set_model_input_block_patch(ask_for_one_page)
    result = fast.sample()
    assert ("does not fit" in fast.status.line()) == (shortages == 3)
    assert fast.status.calls == calls and fast.model._vbar_get().loaded_size() > 0
    assert error(result, plain.sample()) < TOLERANCE


@pytest.mark.usefixtures("lagging_card")
def test_a_unet_keeps_its_kernels_when_the_static_loader_offloads_it_with_a_lora(monkeypatch):
    def offloading(setup):
        def unload(executor, *args, **kwargs):
            model.partially_unload(model.offload_device, model.model_size() * 3 // 4)
            return executor(*args, **kwargs)

        model = setup.model.clone()
        model.add_wrapper_with_key("sampler_sample", "test", unload)
        return setup.but(model=model)

    monkeypatch.setattr(comfy.model_patcher, "CoreModelPatcher", comfy.model_patcher.ModelPatcher)
    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", False)
    plain = Setup.of(load_unet())
    fast = plain.compiled()
    bare = assert_matches(fast, plain)
    for strength in (1.0, -1.0):
        patched = assert_matches(offloading(lora(fast, strength)), offloading(lora(plain, strength)), ["fused"])
        assert "loaded as they run" in fast.status.line() and error(patched, bare) > 10 * TOLERANCE
    unload_models()
    assert_matches(fast, plain)


@pytest.mark.usefixtures("dynamic_vram")
def test_a_unet_with_a_lora_keeps_its_kernels_without_any_page():
    def without_room(setup):
        model = setup.model.clone()
        model.add_wrapper_with_key(
            "diffusion_model",
            "test",
            lambda call, *args, **named: (model._vbar_get().free_memory(2**40), call(*args, **named))[1],
        )
        return setup.but(model=model)

    plain = lora(Setup.of(load_unet()))
    fast = plain.compiled()
    with pytest.MonkeyPatch.context() as patch:
        memory = loaded("compile.runtime.memory")
        patch.setattr(memory, "best_tier", lambda *_: memory.Tier.PLAIN)
        assert_matches(without_room(fast), without_room(plain), ["fused"])
    assert_matches(fast, plain)


@pytest.mark.usefixtures("dynamic_vram")
def test_a_streamed_unet_loads_each_layer_once_in_a_call(monkeypatch):
    def cast(layer, *args, **kwargs):
        loads[layer] += 1
        return usual(layer, *args, **kwargs)

    plain, memory = Setup.of(load_unet(), steps=1, cfg=1.0), loaded("compile.runtime.memory")
    fast = plain.compiled(config="")
    streaming = loaded("compile.comfyui.weights.streaming")
    usual, loads = streaming.cast, Counter()
    monkeypatch.setattr(memory, "best_tier", lambda *_: memory.Tier.PLAIN)
    assert_matches(fast, plain, ["fused"])
    monkeypatch.setattr(streaming, "cast", cast)
    assert_matches(fast, plain, ["fused"])
    assert "loaded as they run" in fast.status.line() and set(loads.values()) == {1}


def test_a_short_run_captures_nothing_until_its_size_has_come_often_enough(monkeypatch, preparations):
    monkeypatch.setattr(loaded("compile.runtime.cuda_graphs.cache"), "CALLS_THAT_REPAY_A_CAPTURE", 6)
    plain = Setup.of(load_unet(), steps=3)
    fast = plain.compiled()
    assert_matches(fast, plain, ["fused"])
    assert "would not repay" in fast.status.line()
    assert_matches(fast, plain, [REPLAYED])
    longer = {"steps": 6, "latent_image": {"samples": torch.zeros(1, 4, 4, 6)}}
    assert_matches(fast.but(**longer), plain.but(**longer), [REPLAYED])


def test_unloading_models_frees_all_that_we_hold():
    plain = Setup.of(load_unet())
    fast = plain.compiled()
    fast.sample()
    unload_models()
    idle, _ = settled_memory()
    fast.sample()
    assert held_bytes(fast) > 10 * MIB
    unload_models()
    assert held_bytes(fast) == 0
    assert settled_memory()[0] <= idle + 4 * MIB
    assert_matches(fast, plain)


@pytest.mark.parametrize("refers_to_itself", [False, True])
def test_a_dropped_model_is_not_kept_alive(refers_to_itself):
    fast = Setup.of(load_unet()).compiled()
    if refers_to_itself:  # As when another pack keeps the forward that it has replaced.
        fast.model.model.diffusion_model.original_forward = fast.model.model.diffusion_model.forward
    fast.sample()
    layer = weakref.ref(fast.model.model.diffusion_model.input_blocks[0][0])
    del fast
    forget_results()
    for _ in range(2):
        in_prompt(gc.collect)
    assert layer() is None


def test_dropping_a_model_needs_no_garbage_collection_and_leaves_the_hosts_list_alone():
    """Either could shorten ComfyUI's list of loaded models while it loops over it."""
    forget_results()
    in_prompt(gc.collect)
    gc.disable()
    try:
        fast = Setup.of(load_unet()).compiled()
        fast.sample()
        module = weakref.ref(fast.model.model.diffusion_model)
        patcher, kept = weakref.ref(runner_of(module())._host._buffers), [fast]
        del fast
        in_prompt(kept.clear)
        forget_results()
        assert module() is None
    finally:
        gc.enable()
    assert patcher() in management.loaded_models() and patcher().loaded_size() == 0
    Setup.of(load_unet()).compiled().sample()
    assert patcher() is None


@pytest.mark.gpu
def test_graphs_are_capped_in_number():
    plain = Setup.of(load_unet(), steps=1)
    fast = plain.compiled()
    for side in range(8, 20):
        fast.but(latent_image={"samples": torch.zeros(1, 4, side, 8)}).sample()
        assert (fast.paths, fast.status.captures) == ({FASTEST}, 1)
    assert len(runner_of(fast.model.model.diffusion_model)._regions[""].path._graphs) == 8


@pytest.mark.slow
def test_300_prompts_leak_nothing_and_are_all_right():
    chooser, plain = random.Random(0), Setup.of(load_unet(), steps=2 if ON_GPU else 1)
    fast = plain.compiled()
    cases = [((4 + index % 6, 4 + index // 6 * 3), index % 3 / 2) for index in range(30)]
    variants = {strength: (lora(fast, strength), lora(plain, strength)) for strength in (0, 0.5, 1)}

    def setup(case, which):
        return variants[case[1]][which].but(latent_image={"samples": torch.zeros(1, 4, *case[0])})

    def cancel(arguments):
        management.interrupt_current_processing()
        return arguments["denoised"]

    expected, levels = {case: setup(case, 1).sample() for case in cases}, []
    for number in range(300):
        case = cases[number] if number < len(cases) else chooser.choice(cases)
        if number % 23 == 7:
            cancelled = setup(case, 0).model.clone()
            cancelled.set_model_sampler_post_cfg_function(cancel)
            with pytest.raises(management.InterruptProcessingException):
                setup(case, 0).but(model=cancelled, steps=5).sample()
        else:
            assert error(setup(case, 0).sample(), expected[case]) < TOLERANCE, (number, case)
            assert fast.paths == {FASTEST}
        if number % 50 == 49:
            unload_models()
            levels.append(settled_memory())
            print(f"After {number + 1} prompts: GPU {levels[-1][0] // MIB} MiB, RAM {levels[-1][1] // MIB} MiB")
    assert levels[-1][0] <= max(gpu for gpu, _ in levels[:3]) + 32 * MIB
    assert levels[-1][1] <= max(ram for _, ram in levels[:3]) + 100 * MIB
