"""The kinds of model in a pipeline, and how each is called."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..backends import Backend, Nexfort, block_backend_chain, can_fuse
from ..config.settings import Settings
from ..modeling.pieces import Pieces
from ..modeling.toolkit import Toolkit
from ..runtime.call import Call, Twin
from ..utils.nested import fresh_containers, map_tensors
from ..utils.outcome import Unsupported
from .hooks import GROUP_OFFLOAD, around, hooks_on
from .rewrite import rewrite_transformer, rewrite_unet, rewrite_vae
from .twin import DiffusersBinder

Keywords = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ComponentCall(Call[nn.Module, Keywords]):
    has_plain_layers: ClassVar[bool] = True
    """Whether our layers stand in for torch's. Otherwise all modules keep their classes."""
    method: ClassVar[str] = "forward"
    rewrite: ClassVar[Callable[[nn.Module, Toolkit], None]]

    as_given: Keywords
    output_classes: list[type]
    """The self-check adds the class of diffusers' output object."""
    is_offloaded: bool
    """Whether accelerate takes the model off the card between the pipeline's calls."""

    @property
    def lora_scale(self) -> float:
        """The factor that this call puts on all LoRAs."""
        tables = (each for name, each in self.as_given.items() if name.endswith("attention_kwargs") and each)
        return float(next((each["scale"] for each in tables if "scale" in each), 1.0))

    @classmethod
    def own_method(cls, module: nn.Module) -> Callable[..., Any]:
        """That of the module's class, whatever stands in its place on the module."""
        return MethodType(getattr(type(module), cls.method), module)

    @staticmethod
    def inputs_for_twin(given: Keywords) -> Keywords:
        """Raises `Unsupported`."""
        return dict(given)

    def build_twin(self, kit: Toolkit) -> Twin[nn.Module]:
        binder = DiffusersBinder(self.module, kit, self.has_plain_layers)
        type(self).rewrite(binder.twin, kit)
        for module, twin in binder.offloaded.items():
            vars(twin)["forward"] = partial(around, hooks_on(module)[GROUP_OFFLOAD], module, twin.forward)
        return Twin(binder.twin, binder, binder.layers)

    def check_key(self, model: nn.Module) -> Hashable:
        if self.lora_scale == 0:
            raise Unsupported("at a LoRA scale of 0 diffusers resets the LoRAs' strengths, so its own code runs")
        return self.lora_scale == 1

    def can_be_timed(self, is_whole: bool) -> bool:
        """If an older diffusers fails in the middle of a call, it leaves the LoRAs' strengths multiplied."""
        return self.lora_scale == 1 and super().can_be_timed(is_whole)

    def backends(self, settings: Settings) -> list[type[Backend]]:
        is_moved = any(GROUP_OFFLOAD in hooks_on(each) for each in self.module.modules())
        return [each for each in super().backends(settings) if not (is_moved and each.whole_model)]

    def why_no_graph(self) -> str | None:
        return "the model is offloaded, and a graph would keep memory on the card" if self.is_offloaded else None

    def run_twin(self, model: nn.Module, inputs: Keywords, pieces: Pieces) -> object:
        return map_tensors(Tensor.contiguous, getattr(model, self.method)(**inputs))

    def run_reference(self, inputs: Keywords) -> object:
        given = fresh_containers(self.as_given)
        if "return_dict" not in given:
            return self.own_method(self.module)(**given)
        result = self.own_method(self.module)(**given | {"return_dict": True})
        self.output_classes[:] = [type(result)]
        return result.to_tuple()

    def run_host(self) -> object:
        return self.own_method(self.module)(**self.as_given)


class UNetCall(ComponentCall):
    rewrite = rewrite_unet

    @staticmethod
    def inputs_for_twin(given: Keywords) -> Keywords:
        return _unet_inputs(given)


class VaeCall(ComponentCall):
    runs_at_each_step = False
    rewrite = rewrite_vae


class TransformerCall(ComponentCall):
    has_plain_layers = False
    rewrite = rewrite_transformer

    def backends(self, settings: Settings) -> list[type[Backend]]:
        """On a CPU, compiling rarely repays the wait, so it must be asked for."""
        asked: list[type[Backend]] = [Nexfort] if settings.backend == "nexfort" else []
        compiles = self.device.type == "cuda" or can_fuse(self.device) or settings.wants_inductor
        return [*asked, *(block_backend_chain(settings, self.device) if compiles else ()), Backend]


def _unet_inputs(inputs: Keywords) -> Keywords:
    # The binder puts the LoRAs' scale into tensors, so that one graph serves every scale.
    extras = [name for name in inputs.get("cross_attention_kwargs") or () if name != "scale"]
    for name in extras + [
        name for name in ("attention_mask", "encoder_attention_mask") if inputs.get(name) is not None
    ]:
        raise Unsupported(f"the UNet is called with {name}, which only diffusers' own code can run")
    image = inputs["sample"]
    # As a number, each timestep would be another graph.
    timesteps = torch.as_tensor(inputs["timestep"]).to(image.device, torch.float32).expand(len(image))
    without_scale = {"cross_attention_kwargs": None} if "cross_attention_kwargs" in inputs else {}
    return {**inputs, "timestep": timesteps.contiguous(), **without_scale}
