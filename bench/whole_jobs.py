"""Jobs from a new prompt to a saved file, with a Compile node on each of their models."""

import random
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from .client import Outcome
from .lane import Lane, gpu_ms
from .prompts import Job, Link, Prompt
from .random_weights import file_name
from .results import JOB_TIME
from .texts import SHORT_TEXT

_QWEN3, _UMT5 = "text_encoders/qwen3-4b", "text_encoders/umt5.fp8"
_SECOND_EXPERT, ESRGAN = "diffusion_models/wan14b.fp8@2", "upscale_models/esrgan"
_TEXT = ", ".join([SHORT_TEXT] * 8)
_SAVED = "saved"
_USUAL_CODEC = dict.fromkeys(("format", "codec", "format.codec"), "auto")
"""ComfyUI 0.30 reads the second, and 0.33 the third."""

Stages = dict[str, Link]
"""The result of each, in their order."""


class WholeJob(NamedTuple):
    add_nodes: Callable[[Job, Prompt], Stages]
    files: tuple[str, ...]
    """Beside the model's own."""
    card_gib: float | None = None
    """Set if the job is run on a small card."""


def _transformer(job: Job, prompt: Prompt, node_id: str, file: str) -> Link:
    loaded = prompt.add(node_id, "UNETLoader", unet_name=file_name(file), weight_dtype="default")
    return job.speed_up(prompt, loaded, node_id.replace("loader", "compile"))


def _text(job: Job, prompt: Prompt, file: str, kind: str) -> Link:
    clip = job.part(prompt, "CLIP", prompt.add("encoder", "CLIPLoader", clip_name=file_name(file), type=kind))
    return prompt.add("positive", "CLIPTextEncode", clip=clip, text=job.text)


def _decoded(job: Job, prompt: Prompt, samples: Link, file: str) -> Link:
    vae = job.part(prompt, "VAE", prompt.add("vae", "VAELoader", vae_name=file_name(file)))
    return prompt.add("decode", "VAEDecode", samples=samples, vae=vae)


def _sampled(job: Job, prompt: Prompt, model: Link, text: Link, latent: Link, steps: range, of: int) -> Link:
    noise = {
        "noise_seed": job.seed,
        "add_noise": "disable" if steps.start else "enable",
        "return_with_leftover_noise": "disable" if steps.stop == of else "enable",
    }
    inputs: dict[str, Any] = {"model": model, "positive": text, "negative": text, "latent_image": latent, **noise}
    inputs |= {"steps": of, "start_at_step": steps.start, "end_at_step": steps.stop, "cfg": 1.0}
    return prompt.add(f"sampler {steps.start}", "KSamplerAdvanced", **inputs, sampler_name="euler", scheduler="simple")


def upscaled(job: Job, prompt: Prompt, image: Link, file: str) -> Link:
    loaded = prompt.add(file, "UpscaleModelLoader", model_name=file_name(file))
    model = job.part(prompt, "UpscaleModel", loaded)
    return prompt.add("upscale", "ImageUpscaleWithModel", upscale_model=model, image=image)


def _z_image(job: Job, prompt: Prompt) -> Stages:
    text = _text(job, prompt, _QWEN3, "lumina2")
    empty = prompt.add("empty", "EmptySD3LatentImage", width=job.width, height=job.height, batch_size=1)
    model = _transformer(job, prompt, "loader", job.model.random_weights[0])
    samples = _sampled(job, prompt, model, text, empty, range(8), of=8)
    image = _decoded(job, prompt, samples, "vae/flux")
    prompt.add(_SAVED, "SaveImage", images=image, filename_prefix="race")
    return {"text": text, "sampling": samples, "decode": image}


def _wan(job: Job, prompt: Prompt) -> Stages:
    text = _text(job, prompt, _UMT5, "wan")
    size = {"width": job.width, "height": job.height, "length": job.model.frames, "batch_size": 1}
    samples = prompt.add("empty", "EmptyHunyuanLatentVideo", **size)
    experts = (("loader", job.model.random_weights[0], range(2)), ("second loader", _SECOND_EXPERT, range(2, 4)))
    for node_id, file, steps in experts:
        samples = _sampled(job, prompt, _transformer(job, prompt, node_id, file), text, samples, steps, of=4)
    frames = _decoded(job, prompt, samples, "vae/wan")
    video = prompt.add("video", "CreateVideo", images=frames, fps=16)
    prompt.add(_SAVED, "SaveVideo", video=video, filename_prefix="race", **_USUAL_CODEC)
    return {"text": text, "sampling": samples, "decode": frames}


def _sdxl(job: Job, prompt: Prompt) -> Stages:
    prompt.update(replace(job, decode=True).prompt())
    del prompt["sink"]
    large = upscaled(job, prompt, ["decode", 0], ESRGAN)
    prompt.add(_SAVED, "SaveImage", images=large, filename_prefix="race")
    return {"text": ["positive", 0], "sampling": ["sampler", 0], "decode": ["decode", 0], "upscale": large}


def _with_an_int8_encoder(encoder: str, kind: str, vae: str, job: Job, prompt: Prompt) -> Stages:
    """Eight steps. The encoder runs first, but the sampler keeps the random conditioning of the other scenarios."""
    prompt.update(replace(job, steps=8, text=SHORT_TEXT).prompt())
    samples, noise = prompt.pop("latent")["inputs"]["samples"], prompt.pop("positive")
    text = _text(job, prompt, encoder, kind)
    noise = prompt.add("noise", noise["class_type"], **noise["inputs"])
    conditioning = prompt.add("after", "RaceAfter", value=noise, first=text)
    prompt["sampler"]["inputs"] |= {"positive": conditioning, "negative": conditioning}
    pictures = _decoded(job, prompt, samples, vae)
    if job.model.streams:
        video = prompt.add("frames", "CreateVideo", images=pictures, fps=24)
        prompt.add(_SAVED, "SaveVideo", video=video, filename_prefix="race", **_USUAL_CODEC)
    else:
        prompt.add(_SAVED, "SaveImage", images=pictures, filename_prefix="race")
    return {"text": text, "sampling": ["sampler", 0], "decode": pictures}


def _in_12_gib(encoder: str, kind: str, vae: str) -> WholeJob:
    files = (f"text_encoders/{encoder}.int8", f"vae/{vae}")
    return WholeJob(partial(_with_an_int8_encoder, files[0], kind, files[1]), files, card_gib=12)


WHOLE_JOBS = {
    "z-image": WholeJob(_z_image, (_QWEN3, "vae/flux")),
    "wan14b.fp8": WholeJob(_wan, (_UMT5, _SECOND_EXPERT, "vae/wan")),
    "sdxl": WholeJob(_sdxl, (ESRGAN,)),
    "qwen-image.int8-int8-attention": _in_12_gib("qwen25-7b", "qwen_image", "wan"),
    "h3.int8-int8-attention": _in_12_gib("qwen3vl-32b", "minimax", "h3"),
    "ltx2.fp8-int8-attention": _in_12_gib("gemma3-12b", "ltxv", "ltx"),
}


def whole_job(lane: Lane) -> None:
    card_gib = WHOLE_JOBS[lane.job.model.name].card_gib
    with lane.on_a_card_of(card_gib) if card_gib and torch.cuda.is_available() else nullcontext():
        _time_the_whole_job(lane)


def _time_the_whole_job(lane: Lane) -> None:
    """The third job is timed. Nothing is built by then, but a VAE or a text encoder may still time the host's code."""
    for _ in range(3):
        seed, prompt = lane.new_seed(), Prompt()
        job = replace(lane.job, whole_pipeline=True, seed=seed, text=f"{_TEXT}, {seed}")
        stages = WHOLE_JOBS[job.model.name].add_nodes(job, prompt)
        outcome = lane.send(prompt)
    lane.figures[JOB_TIME], lane.figures["path of the whole job"] = outcome.seconds, lane.path
    for name, node in {**{name: result[0] for name, result in stages.items()}, "saving": _SAVED}.items():
        is_of_the_stage = (lambda each: each.startswith("sampler")) if name == "sampling" else node.__eq__
        seconds = sum(seconds for each, seconds in outcome.node_seconds.items() if is_of_the_stage(each))
        lane.figures[f"whole job's {name}, s"] = seconds


def detailer(lane: Lane) -> None:
    """A base picture, a hires pass, and six crops of sizes that no earlier job had."""

    def run() -> Outcome:
        job = replace(lane.job, seed=lane.new_seed())
        prompt, chooser = job.prompt(), random.Random(job.seed)
        crops = [(chooser.randrange(job.width // 2, job.width, 8), job.height) for _ in range(6)]
        for number, (width, height) in enumerate([(job.width * 3 // 2, job.height * 3 // 2), *crops]):
            inputs = {"upscale_method": "bilinear", "width": width, "height": height, "crop": "disabled"}
            samples = prompt["latent"]["inputs"]["samples"]
            resized = prompt.add(f"resize {number}", "LatentUpscale", samples=samples, **inputs)
            again = prompt["sampler"]["inputs"] | {"latent_image": resized, "steps": job.steps // 2, "denoise": 0.5}
            prompt["latent"]["inputs"]["samples"] = prompt.add(f"sampler {number}", "KSampler", **again)
        return lane.send(prompt)

    run()
    lane.figures["job with a hires pass and six crops, s"] = run().seconds
    if torch.cuda.is_available():
        with lane.profiled() as kernels:
            run()
        lane.figures["GPU time of a job with a hires pass and six crops, ms"] = gpu_ms(kernels)
