"""Jobs from a new prompt to a saved file, with a Compile node on each of their models."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from .client import Outcome
from .lane import Lane, gpu_ms
from .prompts import Job, Link, Prompt
from .random_weights import file_name
from .results import JOB_GPU_TIME, JOB_TIME
from .texts import SHORT_TEXT

_QWEN3, _UMT5 = "text_encoders/qwen3-4b", "text_encoders/umt5.fp8"
_SECOND_EXPERT, ESRGAN = "diffusion_models/wan14b.fp8@2", "upscale_models/esrgan"
_TEXT = ", ".join([SHORT_TEXT] * 8)
_SAVED = "saved"

Stages = dict[str, Link]
"""The result of each, in their order."""


class WholeJob(NamedTuple):
    add_nodes: Callable[[Job, Prompt], Stages]
    files: tuple[str, ...]
    """Beside the model's own."""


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
    prompt.add(_SAVED, "SaveVideo", video=video, filename_prefix="race", format="auto", codec="auto")
    return {"text": text, "sampling": samples, "decode": frames}


def _sdxl(job: Job, prompt: Prompt) -> Stages:
    prompt.update(replace(job, decode=True).prompt())
    del prompt["sink"]
    large = upscaled(job, prompt, ["decode", 0], ESRGAN)
    prompt.add(_SAVED, "SaveImage", images=large, filename_prefix="race")
    return {"text": ["positive", 0], "sampling": ["sampler", 0], "decode": ["decode", 0], "upscale": large}


WHOLE_JOBS = {
    "z-image": WholeJob(_z_image, (_QWEN3, "vae/flux")),
    "wan14b.fp8": WholeJob(_wan, (_UMT5, _SECOND_EXPERT, "vae/wan")),
    "sdxl": WholeJob(_sdxl, (ESRGAN,)),
}


def whole_job(lane: Lane) -> None:
    def new_prompt() -> tuple[Prompt, Stages]:
        seed, prompt = lane.new_seed(), Prompt()
        job = replace(lane.job, whole_pipeline=True, seed=seed, text=f"{_TEXT}, {seed}")
        return prompt, WHOLE_JOBS[job.model.name].add_nodes(job, prompt)

    def up_to(result: Link, prompt: Prompt) -> Outcome:
        """The server has the results of the earlier stages in its cache."""
        prompt.pop(_SAVED, None)
        prompt.add("sink", "RaceSink", anything=result)
        return lane.send(prompt)

    prompt, stages = new_prompt()
    up_to([*stages.values()][-1], prompt)
    prompt, stages = new_prompt()
    up_to(stages["text"], prompt)
    lane.figures[JOB_TIME] = lane.warm_seconds(lambda: lane.send(new_prompt()[0]))
    lane.figures["path of the whole job"] = lane.path
    text_seconds = lane.warm_seconds(lambda: up_to(stages["text"], new_prompt()[0]))
    lane.figures["whole job's text, ms"] = text_seconds * 1000
    if torch.cuda.is_available():
        prompt, stages = new_prompt()
        times = {}
        for name, result in stages.items():
            with lane.profiled() as kernels:
                up_to(result, prompt)
            times[f"GPU time of the whole job's {name}, ms"] = gpu_ms(kernels)
        lane.figures |= {JOB_GPU_TIME: sum(times.values()), **times}
