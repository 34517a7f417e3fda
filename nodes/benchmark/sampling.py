"""One run of ComfyUI's own sampler and VAE, with a clock on it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import comfy.model_management as management
import comfy.sample
import torch
from torch import Tensor

from .clock import StepClock, finished_at
from .records import Pictures, Shape, Timing
from .samplers import Latent, Pipeline, Sampler
from .sweep import Size, SweepError

_RATIOS = ("downscale_ratio_spacial", "downscale_ratio_temporal")
_MOST_COMPARED, _MOST_SHOWN = 4, 7
_MOST_VIDEOS = 8
"""In one batch. A larger number was meant as frames."""
_SHORTEST_MS = 1e-3


@dataclass(frozen=True)
class Output:
    timing: Timing
    latent: Latent
    pictures: Pictures | None


def run_once(pipeline: Pipeline, sampler: Sampler, latent: Latent, on_step: Callable[[], None]) -> Output:
    device = pipeline.model.load_device
    clock = StepClock(device)
    marked: list[int] = []

    def callback(index: int, _denoised: Any, _noisy: Any, total: int) -> None:
        clock.mark()
        # dpm_fast reports once for each group of up to three steps.
        marked.append(min(3 * index, total - 1) if sampler.sampler_name == "dpm_fast" else len(marked))
        management.throw_exception_if_processing_interrupted()
        on_step()

    management.throw_exception_if_processing_interrupted()
    began = finished_at(device)
    latent = _fitted(pipeline.model, latent)
    samples = sampler.sample(pipeline, latent, callback)
    sampled = finished_at(device)
    pictures = vae_seconds = None
    if pipeline.vae is not None:
        decoded = pipeline.vae.decode(parts_of(samples)[0])
        vae_seconds = finished_at(device) - sampled
        pictures = _a_few(decoded)
    spans = zip(clock.intervals_ms(), (later - earlier for earlier, later in pairwise(marked)), strict=True)
    steps_ms = [max(ms / steps, _SHORTEST_MS) for ms, steps in spans for _ in range(steps)]
    # The first step has no mark before it, and holds the run's set-up. It counts only if it is alone.
    steps_ms = steps_ms or [(sampled - began) * 1000 / sampler.steps]
    return Output(Timing(steps_ms, sampled - began, vae_seconds), {**latent, "samples": samples}, pictures)


def pictures_of(vae: Any, latent: Latent) -> Pictures | None:
    return None if vae is None else _a_few(vae.decode(parts_of(latent["samples"])[0]))


def parts_of(samples: Any) -> list[Tensor]:
    return list(samples.unbind()) if samples.is_nested else [samples]


def shape_of(model: Any, latent: Latent) -> Shape:
    sizes, ratio = _fitted(model, latent)["samples"].shape, _pixels_per_cell(model)
    if len(sizes) < 4:
        return Shape(None, None, None, sizes[0])
    return Shape(sizes[-1] * ratio, sizes[-2] * ratio, sizes[2] if len(sizes) == 5 else None, sizes[0])


def empty_latent(model: Any, like: Latent, size: Size) -> Latent:
    """An empty latent of `size`, with the channels and frames of `like`."""
    samples = _fitted(model, like)["samples"]
    parts = parts_of(samples)
    if (size.batch or 0) > _MOST_VIDEOS and parts[0].ndim == 5 and parts[0].shape[2] > 1:
        raise SweepError(
            f"The sweep has x{size.batch}, which is a batch size and not a number of frames. "
            "A video keeps the frames of the connected latent, so write only its width and height."
        )
    shapes = [[size.batch or part.shape[0], *part.shape[1:]] for part in parts]
    if size.width and size.height:
        if len(shapes[0]) < 4:
            raise SweepError("This latent has no width or height, so the sweep can list only batch sizes, such as: x4")
        shapes[0][-2:] = (max(1, pixels // _pixels_per_cell(model)) for pixels in (size.height, size.width))
    # Expanded from one value, so that a size takes no memory until its turn.
    empty = [part.new_zeros(()).expand(shape) for part, shape in zip(parts, shapes, strict=True)]
    return {"samples": type(samples)(empty) if samples.is_nested else empty[0]}


def _fitted(model: Any, latent: Latent) -> Latent:
    ratios = {name: latent[name] for name in _RATIOS if name in latent}
    samples = comfy.sample.fix_empty_latent_channels(model, latent["samples"], **ratios)
    return {**{key: value for key, value in latent.items() if key not in ratios}, "samples": samples}


def _pixels_per_cell(model: Any) -> int:
    return int(model.get_model_object("latent_format").spacial_downscale_ratio)


def _a_few(decoded: Tensor) -> Pictures | None:
    if decoded.ndim < 4 or decoded.shape[-1] not in (3, 4):  # Sound or a mesh.
        return None
    pictures = decoded.flatten(0, -4)
    compared, shown = (
        torch.linspace(0, len(pictures) - 1, min(len(pictures), most)).round().long().tolist()
        for most in (_MOST_COMPARED, _MOST_SHOWN)
    )
    noun = "Frame" if decoded.ndim == 5 and decoded.shape[1] > 1 else "Picture"
    labelled = {f"{noun} {index + 1} of {len(pictures)}": _as_bytes(pictures[index]) for index in shown}
    return Pictures(pictures[compared].float().cpu(), labelled)


def _as_bytes(picture: Tensor) -> Tensor:
    return (picture[..., :3].float().nan_to_num().clamp(0, 1) * 255).round().byte().cpu()
