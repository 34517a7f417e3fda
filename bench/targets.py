"""What Quickstep aims for on an H100 or H200, and how a race's figures compare."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .results import Figures, table

STEP, GPU_TIME, OURS = "step, ms", "GPU time, ms", "quickstep"
OUTSIDE_ATTENTION = "GPU time outside attention, ms"
_H3, _LTX2, _GGUF = "h3.int8 864x480", "ltx2.fp8 1280x704", "flux.q4k 1024x1024"
NO_TRITON = "quickstep-no-triton"
_QUANTISED = ("flux.fp8 1024x1024", "qwen-image.int8 1024x1024", "krea2.fp8 1024x1024", "wan14b.fp8 640x640")
_SD15, _SD21, _SDXL, _FLUX = "sd15 512x512", "sd21 768x768", "sdxl 1024x1024", "flux 1024x1024"
MEMORY = "peak GPU memory while sampling, GiB"
FIRST_IMAGE = "first image with empty caches, s"
JOB_TIME, JOB_GPU_TIME = "whole job, s", "GPU time of the whole job, ms"
_Z_IMAGE = "z-image 1024x1024"
_TRANSFORMERS = (*_QUANTISED, _Z_IMAGE, _H3)
_CARDS = ("H100", "H200")
_OVER, _SHARE = "over", "as a share of"
_BASES = {_OVER: operator.sub, _SHARE: operator.truediv}


class Target(NamedTuple):
    figure: str
    most: Mapping[str, float]
    basis: str = ""
    peer: str = "plain"
    contestant: str = OURS
    since: str = ""
    """A figure to subtract on both sides, which makes the target one of growth."""
    per: str = ""
    """A figure of the same contestant to divide by."""

    def measured(self, lanes: Mapping[str, Mapping[str, Any]]) -> float | None:
        ours, theirs = (self._value(lanes.get(name, {})) for name in (self.contestant, self.peer))
        if ours is not None and self.per:
            whole = lanes[self.contestant].get(self.per)
            return ours / whole if whole else None
        if ours is None or not self.basis:
            return ours
        return _BASES[self.basis](ours, theirs) if theirs else None

    def words(self) -> str:
        figure = f"growth of {self.figure}" if self.since else self.figure
        basis = f"{_SHARE} our {self.per}" if self.per else self.basis and f"{self.basis} {self.peer}"
        return ", ".join(filter(None, (figure, basis, "" if self.contestant == OURS else self.contestant)))

    def _value(self, lane: Mapping[str, Any]) -> float | None:
        value, start = lane.get(self.figure), lane.get(self.since) if self.since else 0
        return None if value is None or start is None else value - start


_TARGETS = (
    Target(STEP, {_SD15: 4.5, _SDXL: 25, _FLUX: 132, _GGUF: 165}),
    Target(STEP, dict(zip(_TRANSFORMERS, (82, 40, 54, 490, 85, 285), strict=True))),
    Target(STEP, dict.fromkeys(_TRANSFORMERS, 1.05), per=GPU_TIME),
    Target("step with a LoRA, ms", dict(zip(_QUANTISED, (102, 58, 77, 525), strict=True))),
    Target(GPU_TIME, {_GGUF: 150}),
    Target(JOB_GPU_TIME, dict.fromkeys((_Z_IMAGE, _QUANTISED[-1], _SDXL), 0.75), _SHARE),
    Target(GPU_TIME, {_LTX2: 0.8}, _SHARE),
    Target(OUTSIDE_ATTENTION, {"flux.fp8-override 1024x1024": 0.8}, _SHARE),
    Target("step with a LoRA, ms", {_GGUF: 0}, _OVER, since=STEP),
    Target(MEMORY, dict.fromkeys(_QUANTISED, 1.03), _SHARE),
    Target(STEP, {_SD21: 1 / 1.1}, _SHARE, "expert"),
    Target("step at batch 8, ms", {_SD15: 1 / 1.1, _SDXL: 1 / 1.1}, _SHARE, "expert"),
    Target(STEP, {_SD15: 13}, contestant=NO_TRITON),
    *(Target(figure, {_SDXL: 1.05}, _SHARE, OURS, NO_TRITON) for figure in ("step at batch 8, ms", "1024² decode, ms")),
    Target(FIRST_IMAGE, {_SDXL: 2}, _OVER, contestant=NO_TRITON),
    Target("GPU time in 5 GiB, ms", {_SDXL: 0.75}, _SHARE),
    Target("step in 5 GiB, ms", {_SDXL: 1}, _SHARE),
    Target("3-step prompt at a new size in 8 GiB, s", {_SDXL: 0.3}, _OVER),
    Target("3-step prompt with another model in 8 GiB, s", {_SDXL: 1}, _OVER),
    Target("warm 20-step prompt, s", {_SD15: 0.18, _SDXL: 0.72}),
    Target("4-step prompt at cfg 1, outside its steps, ms", {_SDXL: 80}),
    Target(FIRST_IMAGE, {_SD15: 15, _SDXL: 20}),
    Target(FIRST_IMAGE, dict.fromkeys((_FLUX, *_TRANSFORMERS), 10), _OVER),
    Target("first image after a restart, s", {_SD15: 1, _SDXL: 1, **dict.fromkeys((_FLUX, *_TRANSFORMERS), 2)}, _OVER),
    Target("first prompt at a new size, s", {_SD15: 1.5, _SDXL: 2.5}),
    Target("first prompt at a new prompt length, s", {_SD15: 1.5, _SDXL: 2.5}),
    Target(MEMORY, {_SD15: 1.3, _SDXL: 1}, _OVER),
    Target("step at ten times the pixels, ms", {_SD15: 1, _SDXL: 1}, _SHARE),
    Target("peak GPU memory at ten times the pixels, GiB", {_SD15: 0, _SDXL: 0}, _OVER, since=MEMORY),
    Target("latent error against fp32", {_SD15: 1.25, _SDXL: 1.25}, _SHARE),
    Target("latent error against plain", {_FLUX: 0.01}),
    Target("cost of a LoRA change, s", {_SDXL: 0.5}, _OVER),
    Target("step with a LoRA, ms", {_SDXL: 1.03}, per=STEP),
    Target("step with an attention patch, ms", {_SDXL: 45}),
    Target("step with an attention patch over plain's, by turns", {_SDXL: 1 / 1.5}),
    Target("step in 3.25 GiB, ms", {_SD15: 1.03}, _SHARE),
    Target("step in 8 GiB, ms", {_SDXL: 1.03}, _SHARE),
    Target("step in 16 GiB, ms", {_FLUX: 1}, _SHARE),
    Target("step with a ControlNet, ms", {_SD15: 10}),
    Target("1024² decode, ms", {_SDXL: 1 / 1.8}, _SHARE),
    Target("peak GPU memory of a 1024² decode, GiB", {_SDXL: 0}, _OVER),
    Target("new prompt text, ms", {_SD15: 0.5, _SDXL: 0.5}, _SHARE),
    Target("from new text to decoded image, s", {_SD15: 0.22, _SDXL: 0.85}),
)


def against_targets(race: Mapping[str, Any]) -> str:
    """A table, or nothing for a race on another kind of card."""
    rows = list(_rows(race["figures"])) if any(card in race["machine"].get("card", "") for card in _CARDS) else []
    return table(("Target", "Model", "Measured", "At most", ""), rows) if rows else ""


def _rows(figures: Figures) -> Iterator[tuple[str, str, float, float, str]]:
    """A row for each target that has its figures."""
    for target in _TARGETS:
        for model, most in target.most.items():
            if (measured := target.measured(figures.get(model, {}))) is not None:
                yield target.words(), model, measured, most, "met" if measured <= most else "**missed**"
