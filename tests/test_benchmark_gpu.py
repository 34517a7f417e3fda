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


def benchmark_prompt(job):
    """`job`'s prompt with Benchmark in place of KSampler, and a compiled VAE, as in the Benchmark workflow."""
    prompt = job.prompt()
    inputs = prompt.pop("sampler")["inputs"]
    del prompt["latent"], inputs["denoise"]
    vae = prompt.compile("compile VAE", "VAE", ["loader", 2])
    prompt.add("benchmark", "QuickstepBenchmark", **inputs, runs=5, vae=vae)
    return prompt


@pytest.mark.gpu
@pytest.mark.slow
def test_the_step_time_agrees_with_the_slope_between_a_short_and_a_long_prompt(host_folder, models, tmp_path):
    """The `normal` scheduler takes 0.2 ms for each sigma before the first step, which only a slope would count."""
    model = MODELS["sd15"]
    job = Job(model, CONTESTANTS["quickstep"], model.size, model.size, seed=1, scheduler="karras")
    with Server(host_folder, tmp_path, models(*model.random_weights)) as server:
        lane = Lane(job, server)
        output = lane.send(benchmark_prompt(job)).outputs["benchmark"]
        if file := os.environ.get("QUICKSTEP_BENCHMARK_RESULT"):
            Path(file).write_text(json.dumps(output), "utf-8")
            for picture in server.base.glob("temp/quickstep_*.png"):
                shutil.copy(picture, Path(file).parent)
        plain = Lane(replace(job, contestant=CONTESTANTS["plain"]), server)
        slopes = {"model": lane.step_ms(), "baseline": plain.step_ms()}
    (result,) = output["quickstep_benchmark"][0]["report"]["results"]
    measured = {side: result[side]["step_ms"]["median"] for side in slopes}
    print(f"ms per step: node {measured}, slope {slopes}")
    assert result["model"]["path"] == "Fused kernels + CUDA graph"
    assert measured == pytest.approx(slopes, rel=0.05)
