"""The prompts that contestants are timed on, in the server's API format."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .random_weights import file_name
from .texts import SHORT_TEXT

Link = list[Any]

_SOCKETS = {"UNet": "model", "VAE": "vae", "CLIP": "clip", "ControlNet": "control_net", "UpscaleModel": "upscale_model"}
_VARIANTS: dict[str, tuple[str, dict[str, str]] | None] = {
    "-override": ("RaceAttentionOverride", {}),
    "-int8-attention": ("ModelAttentionBackend", {"attention": "comfy kitchen attention"}),
    "-before-ada": None,
    "-before-ada-quantized": ("QuickstepQuantizeInt8", {}),
    "-quantized": ("QuickstepQuantizeInt8", {}),
}
"""The endings of a model's name, each with the node that it puts on the model for all contestants."""


class Prompt(dict[str, Any]):
    def add(self, node_id: str, class_type: str, **inputs: Any) -> Link:
        """Returns a link to the node's first output."""
        self[node_id] = {"class_type": class_type, "inputs": inputs}
        return [node_id, 0]

    def compile(self, node_id: str, part: str, source: Link, **settings: Any) -> Link:
        """Add the Compile node for `part`: a key of `_SOCKETS`."""
        defaults = {"backend": "auto", "mode": "default", "channels_last": True, "cuda_graphs": True, "dynamic": "auto"}
        config = settings.pop("config", "")
        config = config if isinstance(config, str) else json.dumps(config)
        return self.add(
            node_id, f"QuickstepCompile{part}", **{_SOCKETS[part]: source, **defaults, **settings}, config=config
        )


@dataclass(frozen=True)
class Model:
    name: str
    size: int
    context_shape: tuple[int, int] | None = None
    """Set for transformers, which get random conditioning in place of a large text encoder."""
    file: Path | None = None
    """A user's checkpoint."""
    budgets: tuple[float, ...] = (4, 6, 8)
    """The GiB of small cards to try."""
    frames: int = 0
    """Set for video models."""
    height: int | None = None
    streams: Callable[[int, int], list[tuple[int, ...]]] | None = None
    """For models that make sound too: the shapes of their latents at a width and a height."""

    @property
    def variant(self) -> str:
        return next(filter(self.name.endswith, _VARIANTS), "")

    @property
    def architecture(self) -> str:
        """With its format."""
        return self.name.removesuffix(self.variant)

    def file_in(self, folder: str) -> str:
        """The random-weight LoRA or ControlNet that fits it."""
        return f"{folder}/{self.architecture.partition('.')[0]}"

    @property
    def random_weights(self) -> list[str]:
        folder = "checkpoints" if self.context_shape is None else "diffusion_models"
        return [] if self.file else [f"{folder}/{self.architecture}"]


def _h3_streams(width: int, height: int) -> list[tuple[int, ...]]:
    """124 frames."""
    return [(1, 24, 37, height // 16, width // 16), (1, 32, 2, 207)]


def _ltx2_streams(width: int, height: int) -> list[tuple[int, ...]]:
    """121 frames."""
    return [(1, 128, 16, height // 32, width // 32), (1, 8, 126, 16)]


MODELS = {
    model.name: model
    for model in (
        Model("sd15", 512, budgets=(3.25,)),
        Model("sd21", 768),
        Model("sdxl", 1024, budgets=(5, 8)),
        Model("flux", 1024, (512, 4096), budgets=(16,)),
        Model("z-image", 1024, (128, 2560), budgets=(8,)),
        Model("z-image-quantized", 1024, (128, 2560), budgets=(8,)),
        Model("flux.fp8", 1024, (512, 4096), budgets=(8,)),
        Model("qwen-image.int8", 1024, (128, 3584)),
        Model("qwen-image.int8-int8-attention", 1024, (128, 3584)),
        Model("krea2.fp8", 1024, (128, 12 * 2560)),
        Model("wan14b.fp8", 640, (512, 4096), frames=81),
        Model("flux.fp8-override", 1024, (512, 4096)),
        Model("flux.fp8-before-ada", 1024, (512, 4096)),
        Model("flux.fp8-before-ada-quantized", 1024, (512, 4096)),
        Model("flux.q4k", 1024, (512, 4096), budgets=(8,)),
        Model("h3.int8", 864, (128, 5120), budgets=(8,), height=480, streams=_h3_streams),
        Model("h3.int8-int8-attention", 864, (128, 5120), budgets=(8,), height=480, streams=_h3_streams),
        Model("ltx2.fp8", 1280, (1024, 7680), budgets=(8,), height=704, streams=_ltx2_streams),
        Model("ltx2.fp8-int8-attention", 1280, (1024, 7680), budgets=(8,), height=704, streams=_ltx2_streams),
        Model("small-h3.int8", 64, (20, 5120), streams=_h3_streams),
        Model("small-sd15", 128),
        Model("small-flux", 192, (20, 4096)),
        Model("small-flux.int8", 192, (20, 4096)),
    )
}


@dataclass(frozen=True)
class Contestant:
    name: str
    node: str | None = None
    """The node between loader and sampler. "quickstep" stands for ours."""
    inputs: Mapping[str, Any] = field(default_factory=dict)
    flags: tuple[str, ...] = ()
    slow_to_build: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)


_KJNODES_DEFAULTS = {
    **{"backend": "inductor", "fullgraph": False, "mode": "default", "dynamic": "false"},
    **{"compile_transformer_blocks_only": True, "dynamo_cache_size_limit": 64, "debug_compile_keys": False},
}
_ONNX = {"backend": "onnxruntime"}
CONTESTANTS = {
    contestant.name: contestant
    for contestant in (
        Contestant("plain"),
        Contestant("quickstep", "quickstep"),
        Contestant("quickstep-no-triton", "quickstep", environment={"QUICKSTEP_RACE_WITHOUT_TRITON": "1"}),
        Contestant("quickstep-no-graphs", "quickstep", {"cuda_graphs": False}),
        Contestant("quickstep-inductor", "quickstep", {"backend": "inductor"}, slow_to_build=True),
        Contestant("quickstep-onnx", "quickstep", _ONNX, slow_to_build=True),
        Contestant(
            "quickstep-onnx-optimised", "quickstep", {**_ONNX, "config": {"optimize_unet": True}}, slow_to_build=True
        ),
        Contestant("kjnodes", "TorchCompileModelAdvanced", _KJNODES_DEFAULTS, slow_to_build=True),
        Contestant(
            "kjnodes-no-dynamic-vram",
            "TorchCompileModelAdvanced",
            {**_KJNODES_DEFAULTS, "disable_dynamic_vram": True},
            slow_to_build=True,
        ),
        Contestant("built-in", "TorchCompileModel", {"backend": "inductor"}, slow_to_build=True),
        Contestant("expert", "RaceExpertRecipe", flags=("--disable-cuda-malloc",), slow_to_build=True),
    )
}


@dataclass(frozen=True)
class Job:
    """One picture. With `whole_pipeline`, Quickstep also compiles the other models."""

    model: Model
    contestant: Contestant
    width: int
    height: int
    batch: int = 1
    steps: int = 20
    cfg: float = 7.0
    seed: int = 0
    scheduler: str = "normal"
    """A UNet's."""
    text: str = SHORT_TEXT
    lora_strength: float = 0.0
    controlnet: bool = False
    attention_patch: bool = False
    fp32: bool = False
    probe: str | None = None
    """A race node that watches the sampler."""
    decode: bool = False
    whole_pipeline: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)

    def prompt(self) -> Prompt:
        prompt = Prompt()
        model, positive, negative = self._load(prompt)
        if self.controlnet:
            positive, negative = self._control(prompt, positive, negative)
        empty = "EmptyLatentImage" if self.model.context_shape is None else "EmptySD3LatentImage"
        size: dict[str, Any] = {"width": self.width, "height": self.height, "batch_size": self.batch}
        if self.model.frames:
            empty, size = "EmptyHunyuanLatentVideo", {**size, "length": self.model.frames}
        if self.model.streams:
            empty, size = "RaceEmptyStreams", {"shapes": json.dumps(self.model.streams(self.width, self.height))}
        samples = prompt.add(
            "sampler",
            "KSampler",
            model=self.speed_up(prompt, self._patch(prompt, model)),
            positive=positive,
            negative=negative,
            latent_image=prompt.add("empty", empty, **size),
            seed=self.seed,
            steps=self.steps,
            cfg=self.cfg if self.model.context_shape is None else 1.0,
            sampler_name="euler",
            scheduler=self.scheduler if self.model.context_shape is None else "simple",
            denoise=1.0,
        )
        if self.model.streams:
            samples = prompt.add("video", "RaceFirstStream", samples=samples)
        if self.decode:
            image = prompt.add("decode", "VAEDecode", samples=samples, vae=self.part(prompt, "VAE", ["loader", 2]))
            prompt.add("sink", "RaceSink", anything=image)
        else:
            prompt.add("latent", "SaveLatent", samples=samples, filename_prefix="race")
        return prompt

    def load_checkpoint(self, prompt: Prompt) -> Link:
        name = self.model.file.name if self.model.file else file_name(self.model.random_weights[0])
        return prompt.add("loader", "CheckpointLoaderSimple", ckpt_name=name)

    def part(self, prompt: Prompt, part: str, source: Link) -> Link:
        compiled = self.whole_pipeline and self.contestant.node == "quickstep"
        return prompt.compile(f"compile {part}", part, source) if compiled else source

    def _load(self, prompt: Prompt) -> tuple[Link, Link, Link]:
        if self.model.context_shape is None:
            model = self.load_checkpoint(prompt)
            clip = self.part(prompt, "CLIP", ["loader", 1])
            positive = prompt.add("positive", "CLIPTextEncode", clip=clip, text=self.text)
            return model, positive, prompt.add("negative", "CLIPTextEncode", clip=clip, text="")
        name = file_name(self.model.random_weights[0])
        tokens, width = self.model.context_shape
        tokens += len(self.text) - len(SHORT_TEXT)
        random = prompt.add("positive", "RaceRandomConditioning", tokens=tokens, width=width)
        if name.endswith(".gguf"):
            return prompt.add("loader", "UnetLoaderGGUF", unet_name=name), random, random
        loader = "RaceLoaderBeforeAda" if self.model.variant.startswith("-before-ada") else "UNETLoader"
        return prompt.add("loader", loader, unet_name=name, weight_dtype="default"), random, random

    def _control(self, prompt: Prompt, positive: Link, negative: Link) -> tuple[Link, Link]:
        loaded = prompt.add("control", "ControlNetLoader", control_net_name=file_name(self.model.file_in("controlnet")))
        hint = prompt.add("hint", "EmptyImage", width=self.width, height=self.height, batch_size=1, color=0x4080C0)
        prompt.add(
            "apply",
            "ControlNetApplyAdvanced",
            positive=positive,
            negative=negative,
            control_net=self.part(prompt, "ControlNet", loaded),
            image=hint,
            strength=0.8,
            start_percent=0.0,
            end_percent=1.0,
        )
        return ["apply", 0], ["apply", 1]

    def _patch(self, prompt: Prompt, model: Link) -> Link:
        if self.lora_strength:
            name = file_name(self.model.file_in("loras"))
            model = prompt.add(
                "lora", "LoraLoaderModelOnly", model=model, lora_name=name, strength_model=self.lora_strength
            )
        if node := _VARIANTS.get(self.model.variant):
            model = prompt.add("variant", node[0], model=model, **node[1])
        if self.probe:
            model = prompt.add("probe", self.probe, model=model)
        if self.attention_patch:
            model = prompt.add("patch", "RaceAttentionPatch", model=model)
        return prompt.add("fp32", "ModelComputeDtype", model=model, dtype="fp32") if self.fp32 else model

    def speed_up(self, prompt: Prompt, model: Link, node_id: str = "compile") -> Link:
        node, inputs = self.contestant.node, self.contestant.inputs
        if node == "quickstep":
            return prompt.compile(node_id, "UNet", model, **{**inputs, **self.settings})
        return model if node is None else prompt.add(node_id, node, model=model, **inputs)
