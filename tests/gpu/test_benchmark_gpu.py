"""The Benchmark node against `run.py bench`, which times whole prompts from outside the server.

Set QUICKSTEP_BENCHMARK_RESULT to a file name to keep the node's result for `screenshot.py`.
"""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from comfyui_quickstep.bench.lane import Lane
from comfyui_quickstep.bench.prompts import CONTESTANTS, MODELS, Job
from comfyui_quickstep.bench.server import Server


def benchmark_prompt(job, runs):
    """`job`'s prompt with Benchmark in place of KSampler, and a compiled VAE, as in the Benchmark workflow."""
    prompt = job.prompt()
    inputs = prompt.pop("sampler")["inputs"]
    del prompt["latent"], inputs["denoise"]
    vae = prompt.compile("compile VAE", "VAE", ["loader", 2])
    prompt.add("benchmark", "QuickstepBenchmark", **inputs, runs=runs, vae=vae)
    return prompt


def step_over_slope(output, side, lane):
    (result,) = output["quickstep_benchmark"][0]["report"]["results"]
    assert result["model"]["path"] == "Fused kernels + CUDA graph"
    step, slope = result[side]["step_ms"]["median"], lane.step_ms()
    print(f"{side} at {lane.job.width}, ms per step: node {step:.3f}, slope {slope:.3f}")
    return step / slope


@pytest.mark.gpu
@pytest.mark.slow
def test_the_step_time_agrees_with_the_slope_between_a_short_and_a_long_prompt(host_folder, models, tmp_path):
    """The `normal` scheduler takes 0.2 ms for each sigma before the first step, which only a slope would count.

    At 512² plain ComfyUI waits for the CPU, whose speed drifts by far more than 5% on a shared machine. So the
    baseline is compared at a size where it waits for the GPU.
    """
    model = MODELS["sd15"]
    job = Job(model, CONTESTANTS["quickstep"], model.size, model.size, seed=1, scheduler="karras")
    large = replace(job, width=1600, height=1600, steps=6)
    with Server(host_folder, tmp_path, models(*model.random_weights)) as server:
        lane = Lane(job, server)
        output = lane.send(benchmark_prompt(job, runs=5)).outputs["benchmark"]
        if file := os.environ.get("QUICKSTEP_BENCHMARK_RESULT"):
            Path(file).write_text(json.dumps(output), "utf-8")
            for picture in server.base.glob("temp/quickstep_*.png"):
                shutil.copy(picture, Path(file).parent)
        ratios = [step_over_slope(output, "model", lane)]
        output = lane.send(benchmark_prompt(large, runs=2)).outputs["benchmark"]
        for side, contestant in (("model", "quickstep"), ("baseline", "plain")):
            ratios.append(
                step_over_slope(output, side, Lane(replace(large, contestant=CONTESTANTS[contestant]), server))
            )
    assert ratios == pytest.approx([1, 1, 1], rel=0.05)
