"""What `run.py bench` measures. Each scenario adds figures to its lane; their names end in a unit."""

import re
import shutil
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ..compile.runtime.cuda_graphs.cache import CALLS_THAT_REPAY_A_CAPTURE
from ..compile.utils.peak_memory import GIB
from .ablation import ablation
from .client import Outcome
from .lane import Kernels, Lane, gpu_ms
from .measuring_nodes import compare_speedups, status_against_benchmark
from .prompts import MODELS, Model, Prompt
from .random_weights import file_name
from .results import ACTIVATIONS, GPU_TIME, MEMORY, OUTSIDE_ATTENTION, REST, RESTART, STEP
from .server import Server
from .texts import LONG_TEXT
from .whole_jobs import ESRGAN, WHOLE_JOBS, detailer, upscaled, whole_job

_ACCURACY_STEPS = 4
_DECODES = 5
"""Compile VAE may time the host's code in some of them."""
_VAES = {
    "wan": ("Wan", (1, 17)),
    "wan22": ("Wan 2.2", (1, 17)),
    "hunyuan": ("HunyuanVideo", (1, 17)),
    "hunyuan15": ("HunyuanVideo 1.5", (1, 17)),
    "ltx": ("Lightricks LTX", (1, 17)),
    "h3": ("MiniMax H3", (22,)),
    "flux2": ("Flux.2", (1,)),
}
"""Each with its title, and the numbers of frames that it decodes."""
_KINDS_OF_KERNEL = {
    "row kernels": r"^quickstep_rows",
    "attention": r"flash|sdpa|fmha|^_attend|attn_kernel",
    "convolutions": r"^(?!.*(convrot|triton_|convert))(?:.*(fprop|conv|cudnn))|^_unfold|^_interleave_upsample",
    "matmuls": r"nvjet|gemm|Gemm|cublas|cutlass|^_multiply",
    "unpacking": r"^_unpack_gguf",
    "GroupNorm": r"^_measure|^_normalise",
    "LayerNorm": r"^_layer_norm",
    "GEGLU": r"^_gate",
    "the rest": r"",
}


@dataclass(frozen=True)
class Scenario:
    measure: Callable[[Lane], None]
    needs: tuple[str, ...] = ()
    """The model folders in which it needs a random-weight file for the lane's architecture."""
    files: tuple[str, ...] = ()
    """The random-weight files that it needs with any architecture."""
    files_by_model: Mapping[str, tuple[str, ...]] | None = None
    """Set if it is only for these models."""
    for_slow_builders: bool = False
    for_transformers: bool = False
    waits_on_the_cpu: bool = False
    """Whether it times loading and preparing, so that lanes can share the card for it."""

    def files_for(self, model: Model) -> list[str]:
        return [*map(model.file_in, self.needs), *self.files, *(self.files_by_model or {}).get(model.name, ())]


def first_image(lane: Lane, server: Server | None = None) -> float:
    """From a server that has loaded nothing to a decoded picture."""
    job, outcomes = lane.job, []
    peak = lane.peak_gib(lambda: outcomes.append(lane.send(job.prompt(), server)))
    lane.figures["path of the first image" if server is None else "path after a restart"] = lane.path
    if server is None:
        lane.latents["first"] = outcomes[0].latent()
        if not job.contestant.slow_to_build:
            lane.figures[MEMORY] = peak
    if job.model.context_shape is None:
        outcomes.append(lane.send(replace(job, decode=True).prompt(), server))
    return sum(outcome.seconds for outcome in outcomes)


def speed(lane: Lane) -> None:
    lane.figures[STEP] = lane.step_ms()
    lane.figures["path"] = lane.path
    lane.figures[f"warm {lane.job.steps}-step prompt, s"] = lane.warm_seconds(lane.run)


def restart(lane: Lane) -> None:
    if lane.restarted is not None:
        lane.server.stop()
        shutil.copytree(lane.server.base / "user", lane.restarted.base / "user", dirs_exist_ok=True)
        with lane.restarted:
            lane.figures[RESTART] = first_image(lane, lane.restarted)


def changes(lane: Lane) -> None:
    job = lane.job
    lane.figures["first prompt at a new size, s"] = lane.run(
        width=max(32, job.width - 64), height=job.height + 64
    ).seconds
    lane.figures["first prompt at a new prompt length, s"] = lane.run(text=LONG_TEXT).seconds
    lane.figures["first prompt at another new size, s"] = lane.run(
        width=job.width + 64, height=max(32, job.height - 128)
    ).seconds


def accuracy(lane: Lane) -> None:
    lane.latents["short"] = lane.run(steps=_ACCURACY_STEPS, seed=0).latent()
    if lane.job.contestant.node is None:
        lane.latents["fp32"] = lane.run(steps=_ACCURACY_STEPS, seed=0, fp32=True).latent()


def small(lane: Lane) -> None:
    lane.figures["step at 512², ms"] = lane.step_ms(width=512, height=512)


def batch(lane: Lane) -> None:
    lane.figures["step at batch 8, ms"] = lane.step_ms(batch=8)


def large(lane: Lane) -> None:
    side = round(lane.job.width * 10**0.5 / 64) * 64
    name = "at ten times the pixels"
    lane.unload()
    lane.figures[f"peak GPU memory {name}, GiB"] = lane.peak_gib(lambda: lane.run(width=side, height=side, steps=2))
    lane.figures[f"step {name}, ms"] = lane.clocked_step_ms(4, width=side, height=side)


def turbo(lane: Lane) -> None:
    step = lane.step_ms(cfg=1.0)
    whole = lane.warm_seconds(lambda: lane.run(cfg=1.0, steps=4)) * 1000
    lane.figures["4-step prompt at cfg 1, outside its steps, ms"] = whole - 4 * step


def lora_change(lane: Lane) -> None:
    lane.run(lora_strength=1.0, steps=2)
    swapped = statistics.median(lane.run(lora_strength=strength, steps=2).seconds for strength in (0.9, 0.8, 0.7))
    lane.figures["path after a LoRA change"] = lane.path
    lane.figures["cost of a LoRA change, s"] = swapped - lane.warm_seconds(lambda: lane.run(lora_strength=0.7, steps=2))


def lora(lane: Lane) -> None:
    lane.figures["step with a LoRA, ms"] = lane.step_ms(lora_strength=0.7)
    lane.figures["path with a LoRA"] = lane.path


def attention_patch(lane: Lane) -> None:
    lane.figures["step with an attention patch, ms"] = lane.step_ms(attention_patch=True)
    lane.figures["path with an attention patch"] = lane.path
    if lane.job.contestant.node is not None:
        share = lane.share_of_plain(rounds=5, attention_patch=True)
        lane.figures["step with an attention patch over plain's, by turns"] = share


def controlnet(lane: Lane) -> None:
    lane.figures["step with a ControlNet, ms"] = lane.step_ms(controlnet=True, whole_pipeline=True)
    lane.figures["path with a ControlNet"] = lane.path


def pipeline(lane: Lane) -> None:
    job = replace(lane.job, whole_pipeline=True)

    def only(part: str, output: int, node: Callable[[Prompt, Any], Any]) -> Outcome:
        prompt = Prompt()
        job.load_checkpoint(prompt)
        prompt.add("sink", "RaceSink", anything=node(prompt, job.part(prompt, part, ["loader", output])))
        return lane.send(prompt)

    def decode(prompt: Prompt, vae: Any) -> Any:
        samples = prompt.add("random", "RaceRandomLatent", size=1024, seed=lane.new_seed())
        return prompt.add("decode", "VAEDecode", samples=samples, vae=vae)

    def encode(prompt: Prompt, clip: Any) -> Any:
        return prompt.add("text", "CLIPTextEncode", clip=clip, text=f"picture {lane.new_seed()}")

    def whole() -> Outcome:
        return lane.run(whole_pipeline=True, decode=True, text=f"picture {lane.new_seed()}")

    lane.unload()
    only("VAE", 2, decode)
    lane.figures["peak GPU memory of a 1024² decode, GiB"] = lane.peak_gib(lambda: only("VAE", 2, decode))
    lane.figures["1024² decode, ms"] = lane.warm_seconds(lambda: only("VAE", 2, decode)) * 1000
    only("CLIP", 1, encode)
    lane.figures["new prompt text, ms"] = lane.warm_seconds(lambda: only("CLIP", 1, encode)) * 1000
    whole()
    lane.figures["from new text to decoded image, s"] = lane.warm_seconds(whole)
    lane.figures["path of the whole pipeline"] = lane.path


def other_vae(file: str, title: str, lengths: tuple[int, ...], lane: Lane) -> None:
    """Whatever the lane's model, at its size: one picture, as for Qwen-Image, and a short video."""
    job = replace(lane.job, whole_pipeline=True)

    def decode(frames: int) -> Outcome:
        prompt = Prompt()
        vae = job.part(prompt, "VAE", prompt.add(f"{title}'s VAE", "VAELoader", vae_name=file_name(file)))
        video = {"vae": vae, "size": job.width, "frames": frames, "seed": lane.new_seed()}
        samples = prompt.add("random", "RaceRandomVideoLatent", **video)
        prompt.add("sink", "RaceSink", anything=prompt.add("decode", "VAEDecode", samples=samples, vae=vae))
        return lane.send(prompt)

    lane.unload()
    for frames in lengths:
        name = f"{title} decode of {'a picture' if frames == 1 else f'{frames} frames'}"
        decode(frames)
        lane.figures[f"peak GPU memory of a {name}, GiB"] = lane.peak_gib(partial(decode, frames))
        lane.figures[f"{name}, ms"] = statistics.median(decode(frames).seconds for _ in range(_DECODES)) * 1000
    lane.figures[f"path of {title}'s VAE"] = lane.path


def upscale(lane: Lane) -> None:
    """Whatever the lane's model, a picture of its size."""
    job = replace(lane.job, whole_pipeline=True)

    def enlarge() -> Outcome:
        prompt, size = Prompt(), {"width": job.width, "height": job.height, "batch_size": 1}
        image = prompt.add("picture", "EmptyImage", **size, color=0x4080C0 + lane.new_seed())
        prompt.add("sink", "RaceSink", anything=upscaled(job, prompt, image, ESRGAN))
        return lane.send(prompt)

    for _ in range(1 + CALLS_THAT_REPAY_A_CAPTURE if job.contestant.node else 1):  # Until the edge tiles have graphs.
        enlarge()
    lane.figures["4× upscale by ESRGAN, ms"] = lane.warm_seconds(enlarge) * 1000
    lane.figures["path of ESRGAN"] = lane.path
    if torch.cuda.is_available():
        with lane.profiled() as kernels:
            enlarge()
        lane.figures["GPU time of a 4× upscale by ESRGAN, ms"] = gpu_ms(kernels)


def _kernels_of_a_step(lane: Lane, lora_strength: float = 0.0) -> Kernels:
    """The difference between a short and a longer run."""
    lane.run(steps=8, lora_strength=lora_strength)  # The model may still have to load, or to capture its graphs.
    runs = [lane.probe("RaceProfile", steps=steps, lora_strength=lora_strength) for steps in (2, 6)]
    return {
        name: [(now - before) / 4 for now, before in zip(totals, runs[0].get(name, (0, 0)), strict=True)]
        for name, totals in runs[1].items()
    }


def profile(lane: Lane) -> None:
    """Where a step's GPU time goes."""
    if not torch.cuda.is_available():
        return
    kernels = _kernels_of_a_step(lane)
    lane.figures[GPU_TIME] = gpu_ms(kernels)
    for name, (milliseconds, _) in kernels.items():
        kind = next(kind for kind, pattern in _KINDS_OF_KERNEL.items() if re.search(pattern, name))
        lane.figures[f"profile: {kind}, ms"] = lane.figures.get(f"profile: {kind}, ms", 0.0) + milliseconds
    attention_ms, matmul_ms = (lane.figures.get(f"profile: {kind}, ms", 0.0) for kind in ("attention", "matmuls"))
    lane.figures[OUTSIDE_ATTENTION] = lane.figures[GPU_TIME] - attention_ms
    lane.figures[REST] = lane.figures[OUTSIDE_ATTENTION] - matmul_ms
    slowest = sorted(kernels.items(), key=lambda item: -item[1][0])[:45]
    lane.figures["kernels, ms and launches"] = [[name[:130], round(ms, 3), count] for name, (ms, count) in slowest]


def activations(lane: Lane) -> None:
    if torch.cuda.is_available():
        lane.run(steps=8)  # A self-check or a capture takes more memory than a step.
        lane.figures[ACTIVATIONS] = lane.probe("RacePeakMemory", steps=2) / GIB


def budgets(lane: Lane) -> None:
    for budget in lane.job.model.budgets if torch.cuda.is_available() else ():
        with lane.on_a_card_of(budget):
            lane.figures[f"step in {budget} GiB, ms"] = lane.clocked_step_ms(16)
            lane.figures[f"path in {budget} GiB"] = lane.path
            if lane.job.contestant.node is not None:
                lane.figures[f"step in {budget} GiB over plain's, by turns"] = lane.share_of_plain(rounds=7)


def profile_with_a_lora(lane: Lane) -> None:
    if torch.cuda.is_available():
        lane.figures["GPU time with a LoRA, ms"] = gpu_ms(_kernels_of_a_step(lane, lora_strength=0.7))


def paged(lane: Lane) -> None:
    """On the smallest of the model's cards, without and with a LoRA."""
    if not torch.cuda.is_available():
        return
    with lane.on_a_card_of(budget := lane.job.model.budgets[0]):
        for where, strength in ((f"in {budget} GiB", 0.0), (f"in {budget} GiB with a LoRA", 0.7)):
            lane.figures[f"first 4-step prompt {where}, s"] = lane.run(steps=4, lora_strength=strength).seconds
            lane.figures[f"step {where}, ms"] = lane.clocked_step_ms(8, lora_strength=strength)
            lane.figures[f"path {where}"] = lane.path
            kernels = _kernels_of_a_step(lane, lora_strength=strength)
            lane.figures[f"GPU time {where}, ms"] = gpu_ms(kernels)
            uploads = sum(ms for name, (ms, _) in kernels.items() if name.startswith("Memcpy HtoD"))
            lane.figures[f"copies {where}, ms"] = uploads


def short_prompts(lane: Lane) -> None:
    """Of three steps, on an 8 GiB card: at new sizes, and by turns with SD1.5."""
    if not torch.cuda.is_available():
        return
    job, other = lane.job, {"model": MODELS["sd15"], "width": 512, "height": 512}
    with lane.on_a_card_of(8):
        sizes = [lane.run(steps=3, width=job.width - less, height=job.height + less) for less in (64, 128, 192)]
        turns = [lane.run(steps=3, **changes) for changes in (other, {}, other, {})]
    lane.figures["3-step prompt at a new size in 8 GiB, s"] = statistics.median(each.seconds for each in sizes)
    lane.figures["3-step prompt with another model in 8 GiB, s"] = statistics.mean(each.seconds for each in turns[2:])


SCENARIOS = {
    "speed": Scenario(speed, for_slow_builders=True, for_transformers=True),
    "small": Scenario(small),
    "changes": Scenario(changes, for_transformers=True, waits_on_the_cpu=True),
    "batch": Scenario(batch, for_slow_builders=True),
    "turbo": Scenario(turbo),
    "accuracy": Scenario(accuracy, waits_on_the_cpu=True),
    "lora-change": Scenario(lora_change, needs=("loras",), for_transformers=True, waits_on_the_cpu=True),
    "lora": Scenario(lora, needs=("loras",), for_transformers=True),
    "controlnet": Scenario(controlnet, needs=("controlnet",)),
    "pipeline": Scenario(pipeline),
    **{
        f"{name}-vae": Scenario(partial(other_vae, f"vae/{name}", *details), files=(f"vae/{name}",))
        for name, details in _VAES.items()
    },
    "activations": Scenario(activations, for_transformers=True),
    "large": Scenario(large),
    "budgets": Scenario(budgets, for_transformers=True),
    "short-prompts": Scenario(short_prompts, files=("checkpoints/sd15",)),
    "attention-patch": Scenario(attention_patch),
    "ablation": Scenario(ablation),
    "status": Scenario(status_against_benchmark, needs=("loras",), for_transformers=True),
    "compare": Scenario(compare_speedups, for_transformers=True),
    # The profiler slows its server's later launches.
    "whole-job": Scenario(
        whole_job, files_by_model={name: job.files for name, job in WHOLE_JOBS.items()}, for_transformers=True
    ),
    "upscale": Scenario(upscale, files=(ESRGAN,)),
    "profile": Scenario(profile, for_slow_builders=True, for_transformers=True),
    "lora-profile": Scenario(profile_with_a_lora, needs=("loras",), for_transformers=True),
    "detailer": Scenario(detailer),
    "paged": Scenario(paged, needs=("loras",), for_transformers=True),
    "restart": Scenario(restart, for_transformers=True, waits_on_the_cpu=True),
}
