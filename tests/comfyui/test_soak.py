"""However long a server runs, no picture is wrong, no job is lost, and memory levels off.

QUICKSTEP_SOAK_PROMPTS and QUICKSTEP_SOAK_SEED choose the run. With `-s` it prints its figures.
"""

import ctypes
import gc
import os
import random
import sys
from collections import Counter

import comfy.model_management as management
import psutil
import pytest
import torch
from hosting import ON_GPU, error, forget_results, in_prompt, loaded
from soak import KINDS, TROUBLES, Prompt, troubled
from transformer_setups import prepare

PROMPTS = int(os.environ.get("QUICKSTEP_SOAK_PROMPTS", "300"))
MIB = 2**20
LEFT_FREE_ON_THE_GPU = 3 * 2**30
PROMPTS_THAT_FILL_THE_CACHES = 200
MOST_GROWTH = 256 * MIB


@pytest.fixture
def _nearly_full_gpu():
    free = torch.cuda.mem_get_info()[0] if ON_GPU else 0
    ballast = torch.empty(max(free - LEFT_FREE_ON_THE_GPU, 0), dtype=torch.uint8, device=management.get_torch_device())
    yield
    del ballast


def unload_models():
    """Unlike a real graph, its imitation keeps a model alive, and no model may die while ComfyUI unloads."""

    def unload():
        _kept = [] if ON_GPU else management.loaded_models()
        management.unload_all_models()

    in_prompt(unload)


def memory_in_use():
    """Of the process and the GPU together, with no model loaded."""
    forget_results()
    unload_models()
    in_prompt(gc.collect)
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
    own = psutil.Process().memory_info()
    return own.rss - getattr(own, "shared", 0) + (torch.cuda.memory_allocated() if ON_GPU else 0)


def run(prompt, models, tally):
    if prompt.trouble == "reload" or prompt.kind not in models:
        models[prompt.kind] = KINDS[prompt.kind].load()
    fast, plain = prompt.setups(models[prompt.kind])
    if prompt.trouble == "unload":
        unload_models()
    with troubled(prompt) as happened:
        try:
            result = fast.sample()
        except management.InterruptProcessingException:
            assert prompt.trouble == "cancel"
            result = fast.sample()
    if ON_GPU:
        plain.sample()  # Dynamic VRAM rounds a LoRA into the weights only after their first use.
    assert error(result, plain.sample()) < prompt.tolerance, fast.status.line()
    is_calm = prompt.trouble == "none" and not prompt.changes
    assert not is_calm or "host" not in fast.paths or ON_GPU, fast.status.line()
    assert "host" not in fast.paths or fast.status.notes
    tally["plain" if fast.paths == {"host"} else "partly fast" if "host" in fast.paths else "fast"] += 1
    tally[prompt.trouble] += bool(happened) or prompt.trouble in ("none", "unload", "reload")
    if happened and prompt.trouble == "crash":
        del models[prompt.kind]  # Its back end would stay off.


@pytest.mark.slow
@pytest.mark.fills_the_gpu
@pytest.mark.usefixtures("_nearly_full_gpu", "graphs_on_any_device", "timing_the_host")
def test_random_prompts_for_a_long_time(models, monkeypatch):
    prepare(models)
    if not ON_GPU:  # The interpreter is slow to start a program.
        monkeypatch.setattr(loaded("compile.ops.kernels.gguf"), "_GROUPS_OF_A_PROGRAM", 2**14)
    chooser, in_use, tally, memory = random.Random(os.environ.get("QUICKSTEP_SOAK_SEED", "0")), {}, Counter(), {}
    for number in range(1, PROMPTS + 1):
        prompt = Prompt.random(chooser)
        try:
            run(prompt, in_use, tally)
        except Exception as failure:
            raise AssertionError(f"number {number}: {prompt}") from failure
        forget_results()
        if number % 100 == 0:
            in_use.clear()
            memory[number] = memory_in_use()
            print(f"{number} prompts, {memory[number] // MIB} MiB: {dict(tally)}", flush=True)
    assert all(tally[trouble] for trouble in TROUBLES) and tally["fast"] > 0.75 * PROMPTS, tally
    later = [used for number, used in memory.items() if number >= max(PROMPTS_THAT_FILL_THE_CACHES, PROMPTS // 2)]
    assert later[-1] - later[0] < MOST_GROWTH, memory
