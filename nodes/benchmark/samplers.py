"""The two ways to sample: KSampler's, and SamplerCustomAdvanced's."""

import copy
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import comfy.model_management as management
import comfy.sample
import comfy.samplers
from torch import Tensor

Latent = dict[str, Any]
Callback = Callable[..., None]


@dataclass(frozen=True)
class Pipeline:
    """What one side samples with."""

    model: Any
    conditioning: dict[str, Any]
    """By role, such as "positive"."""
    vae: Any = None


@dataclass(frozen=True)
class NamedSampler:
    seed: int
    steps: int
    cfg: float
    sampler_name: str
    scheduler: str

    def shortened(self, steps: int) -> "NamedSampler":
        return replace(self, steps=min(self.steps, steps))

    def settings(self) -> dict[str, Any]:
        return {**asdict(self), "guider": None}

    def sample(self, pipeline: Pipeline, latent: Latent, callback: Callback) -> Any:
        return comfy.sample.sample(
            pipeline.model,
            comfy.sample.prepare_noise(latent["samples"], self.seed, latent.get("batch_index")),
            self.steps,
            self.cfg,
            self.sampler_name,
            self.scheduler,
            pipeline.conditioning["positive"],
            pipeline.conditioning["negative"],
            latent["samples"],
            noise_mask=latent.get("noise_mask"),
            callback=callback,
            disable_pbar=True,
            seed=self.seed,
        )


@dataclass(frozen=True)
class GuidedSampler:
    noise: Any
    guider: Any
    sampler: Any
    sigmas: Tensor

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise ValueError("The sigmas hold no step to measure. Connect at least two.")

    @property
    def steps(self) -> int:
        return len(self.sigmas) - 1

    @property
    def sampler_name(self) -> str:
        function = getattr(self.sampler, "sampler_function", None)
        name: str = getattr(function, "__name__", type(self.sampler).__name__)
        return name.removeprefix("sample_").removesuffix("_function")

    def pipeline(self, vae: Any) -> Pipeline:
        """A guider keeps each conditioning as one dict."""
        conditioning = {role: [[None, each] for each in conds] for role, conds in self.guider.original_conds.items()}
        return Pipeline(self.guider.model_patcher, conditioning, vae)

    def shortened(self, steps: int) -> "GuidedSampler":
        return replace(self, sigmas=self.sigmas[: steps + 1])

    def settings(self) -> dict[str, Any]:
        return {
            "seed": self.noise.seed,
            "steps": self.steps,
            "cfg": self.guider.cfg if type(self.guider) is comfy.samplers.CFGGuider else None,
            "sampler_name": self.sampler_name,
            "scheduler": None,
            "guider": type(self.guider).__name__,
        }

    def sample(self, pipeline: Pipeline, latent: Latent, callback: Callback) -> Any:
        guider = copy.copy(self.guider)
        if guider.model_options is guider.model_patcher.model_options:
            guider.model_options = pipeline.model.model_options
        guider.model_patcher = pipeline.model
        guider.original_conds = {role: [each for _, each in conds] for role, conds in pipeline.conditioning.items()}
        samples = guider.sample(
            self.noise.generate_noise(latent),
            latent["samples"],
            self.sampler,
            self.sigmas,
            denoise_mask=latent.get("noise_mask"),
            callback=callback,
            disable_pbar=True,
            seed=self.noise.seed,
        )
        return samples.to(management.intermediate_device())


Sampler = NamedSampler | GuidedSampler
