"""The inputs of ComfyUI's two samplers, for the nodes that measure them."""

from dataclasses import fields
from typing import Any

import comfy.samplers
from comfy_api.latest import io

from .samplers import GuidedSampler, NamedSampler, Pipeline


def like_ksampler() -> list[Any]:
    return [
        io.Model.Input("model", tooltip="The model to measure."),
        io.Conditioning.Input("positive", tooltip="As for KSampler."),
        io.Conditioning.Input("negative", tooltip="As for KSampler."),
        io.Latent.Input("latent_image", tooltip="Sets the size and the batch size."),
        io.Int.Input("seed", default=0, min=0, max=2**64 - 1, control_after_generate=True, tooltip="For every run."),
        io.Int.Input("steps", default=20, min=1, max=10000, tooltip="Steps in each run."),
        io.Float.Input("cfg", default=8.0, min=0.0, max=100.0, step=0.1, round=0.01, tooltip="As for KSampler."),
        io.Combo.Input("sampler_name", options=comfy.samplers.KSampler.SAMPLERS, tooltip="As for KSampler."),
        io.Combo.Input("scheduler", options=comfy.samplers.KSampler.SCHEDULERS, tooltip="As for KSampler."),
    ]


def like_the_custom_sampler() -> list[Any]:
    return [
        io.Noise.Input("noise", tooltip="For every run."),
        io.Guider.Input("guider", tooltip="Holds the model to measure."),
        io.Sampler.Input("sampler", tooltip="As for SamplerCustomAdvanced."),
        io.Sigmas.Input("sigmas", tooltip="The steps of each run."),
        io.Latent.Input("latent_image", tooltip="Sets the size and the batch size. It may hold video and sound."),
    ]


def take_ksampler(inputs: dict[str, Any]) -> tuple[Pipeline, NamedSampler]:
    """Removes from `inputs` all that it uses: those of `like_ksampler` but the latent, and the VAE."""
    conditioning = {role: inputs.pop(role) for role in ("positive", "negative")}
    sampler = NamedSampler(*(inputs.pop(each.name) for each in fields(NamedSampler)))
    return Pipeline(inputs.pop("model"), conditioning, inputs.pop("vae", None)), sampler


def take_the_custom_sampler(inputs: dict[str, Any]) -> tuple[Pipeline, GuidedSampler]:
    """Like `take_ksampler`."""
    sampler = GuidedSampler(*(inputs.pop(each.name) for each in fields(GuidedSampler)))
    return sampler.pipeline(inputs.pop("vae", None)), sampler
