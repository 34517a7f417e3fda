"""What is measured, before any statistics."""

import statistics
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Shape:
    """The size of a job, in pixels. Only videos have `latent_frames`, and sound has no width or height."""

    width: int | None
    height: int | None
    latent_frames: int | None
    batch: int


@dataclass(frozen=True)
class Timing:
    """One run."""

    steps_ms: list[float]
    sampling_seconds: float
    vae_seconds: float | None = None

    @property
    def step_ms(self) -> float:
        """The mean, not the median: a step cache makes most steps cheap, and the others still count."""
        return statistics.fmean(self.steps_ms)

    @property
    def seconds(self) -> float:
        return self.sampling_seconds + (self.vae_seconds or 0.0)


@dataclass(frozen=True)
class Memory:
    gpu_bytes: int | None
    ram_bytes: int


@dataclass(frozen=True)
class Route:
    """What Quickstep says that it did in one run."""

    path: str
    vae_path: str | None = None
    controlnet_path: str | None = None
    warm_up: str | None = None
    """One of "built", "cached" and "warm". None if nothing was compiled."""
    ready_seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    fast_parts: frozenset[str] = frozenset()
    """Those of "model", "controlnet" and "vae" that ran any of our code."""


@dataclass(frozen=True)
class Pictures:
    """A few, spread over the batch or the video."""

    compared: Tensor
    shown: dict[str, Tensor]
    """In 8 bits, by their labels."""


@dataclass(frozen=True)
class Measurement:
    """One side at one size."""

    first: Timing
    first_memory: Memory
    first_route: Route
    timed: list[Timing]
    memory: Memory
    route: Route
    latent: list[Tensor]
    """Its parts: more than one for models that make sound and video together."""
    pictures: Pictures | None = None


@dataclass
class Trial:
    """Both sides at one size."""

    shape: Shape
    model: Measurement | None = None
    baseline: Measurement | None = None
    error: str | None = None
    differing_parts: frozenset[str] = frozenset({"model"})
    """Those for which the two sides ran different code."""


def size_in_words(shape: dict[str, Any]) -> str:
    parts = [f"{shape['width']}×{shape['height']}"] if shape["width"] else []
    if (shape["latent_frames"] or 1) > 1:
        parts.append(f"{shape['latent_frames']} latent frames")
    if shape["batch"] > 1 or not parts:
        parts.append(f"batch {shape['batch']}")
    return ", ".join(parts)
