"""Scenarios that run Quickstep's own measuring nodes."""

import re
from dataclasses import replace
from typing import Any

from .lane import Lane
from .prompts import CONTESTANTS, Job

_STEPS, _STEPS_OF_A_COMPARISON = 10, 8
_TIMES_IN_A_HEADLINE = re.compile(r"\(([\d.]+) m?s a step, was ([\d.]+)\)")


def _in_the_samplers_place(job: Job, lane: Lane, node: str, **inputs: float) -> dict[str, Any]:
    """The report of `node`. The lane keeps the node's first result whole, so that the page can draw it later."""
    prompt = job.prompt()
    prompt["sampler"] = {"class_type": node, "inputs": prompt["sampler"]["inputs"] | inputs}
    for sink in ("video", "latent"):
        prompt.pop(sink, None)
    result = lane.send(prompt).outputs["sampler"]["quickstep_benchmark"][-1]
    lane.figures.setdefault(f"output of {node}", result)
    report: dict[str, Any] = result["report"]
    return report


def status_against_benchmark(lane: Lane) -> None:
    """The gain that Compile UNet shows by itself, beside the one that the Benchmark node then measures."""
    for name, strength in (("", 0.0), (" with a LoRA", 0.7)) if lane.job.contestant.node == "quickstep" else ():
        job = replace(lane.job, lora_strength=strength, steps=_STEPS)
        headline = lane.run(lora_strength=strength, steps=_STEPS).statuses["compile"]["headline"]
        times = _TIMES_IN_A_HEADLINE.search(headline)
        lane.figures[f"gain in the status{name}"] = times and float(times[2]) / float(times[1])
        result = _in_the_samplers_place(job, lane, "QuickstepBenchmark", runs=1)["results"][0]
        plain, ours = (result[side]["step_ms"]["median"] for side in ("baseline", "model"))
        lane.figures[f"gain by the Benchmark node{name}"] = plain / ours
        lane.figures[f"path: headline{name}"] = f"{headline}; Benchmark: {ours:.3g} ms, was {plain:.3g}"


def compare_speedups(lane: Lane) -> None:
    if lane.job.contestant.node != "quickstep":
        return
    job = replace(lane.job, contestant=CONTESTANTS["plain"], steps=_STEPS_OF_A_COMPARISON)
    for setup in _in_the_samplers_place(job, lane, "QuickstepCompareSpeedups", minutes=5)["setups"]:
        lane.figures[f"speed-up with {setup['name']}"] = setup["speedup"]
