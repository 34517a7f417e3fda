"""Makes a KSampler's inputs into a custom sampler's, so that a comparison samples just the job's steps."""

from typing import Any

import comfy.samplers
from comfy_api.latest import io

from ..benchmark.samplers import GuidedSampler, NamedSampler, Pipeline


def part_of_the_schedule() -> list[Any]:
    """The inputs of KSampler and KSampler (Advanced) that a Benchmark does not have."""
    like = {"optional": True, "advanced": True, "tooltip": "As for KSampler (Advanced)."}
    return [
        io.Float.Input("denoise", default=1.0, min=0.01, max=1.0, step=0.01, optional=True, tooltip="As for KSampler."),
        io.Combo.Input("add_noise", options=["enable", "disable"], default="enable", **like),
        io.Int.Input("start_at_step", default=0, min=0, max=10000, **like),
        io.Int.Input("end_at_step", default=10000, min=0, max=10000, **like),
    ]


def as_guided(
    pipeline: Pipeline,
    named: NamedSampler,
    denoise: float = 1.0,
    add_noise: str = "enable",
    start_at_step: int = 0,
    end_at_step: int = 10000,
) -> GuidedSampler:
    """A schedule that ends early is denoised in its last step, so that there is a picture to compare."""
    from comfy_extras.nodes_custom_sampler import Noise_EmptyNoise, Noise_RandomNoise

    model = pipeline.model
    usual = comfy.samplers.KSampler(model, named.steps, model.load_device, named.sampler_name, named.scheduler, denoise)
    sigmas = usual.sigmas[start_at_step : end_at_step + 1].clone()
    sigmas[-1:] = 0
    guider = comfy.samplers.CFGGuider(model)
    guider.set_conds(pipeline.conditioning["positive"], pipeline.conditioning["negative"])
    guider.set_cfg(named.cfg)
    noise = Noise_RandomNoise(named.seed) if add_noise == "enable" else Noise_EmptyNoise()
    return GuidedSampler(noise, guider, comfy.samplers.sampler_object(named.sampler_name), sigmas)
