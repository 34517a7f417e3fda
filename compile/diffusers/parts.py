"""The kinds of model in a pipeline, and how each is called."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..backends import Backend, Inductor, Nexfort
from ..config.settings import Settings
from ..modeling.pieces import Pieces
from ..modeling.toolkit import Toolkit
from ..runtime.call import Call, Twin
from ..utils.nested import fresh_containers, map_tensors
from ..utils.outcome import Unsupported
from .rewrite import rewrite_transformer, rewrite_unet, rewrite_vae
from .twin import DiffusersBinder

Keywords = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ComponentCall(Call[nn.Module, Keywords]):
    has_plain_layers: ClassVar[bool] = True
    """Whether our layers stand in for torch's. Otherwise all modules keep their classes."""
    rewrite: ClassVar[Callable[[nn.Module, Toolkit], None]]

    as_given: Keywords
    output_classes: list[type]
    """The self-check adds the class of diffusers' output object."""

    @staticmethod
    def inputs_for_twin(given: Keywords) -> Keywords:
        """Raises `Unsupported`."""
        return dict(given)

    def build_twin(self, kit: Toolkit) -> Twin[nn.Module]:
        binder = DiffusersBinder(self.module, kit, self.has_plain_layers)
        type(self).rewrite(binder.twin, kit)
        return Twin(binder.twin, binder, binder.layers)

    def run_twin(self, model: nn.Module, inputs: Keywords, pieces: Pieces) -> object:
        return map_tensors(Tensor.contiguous, model.forward(**inputs))

    def run_reference(self, inputs: Keywords) -> object:
        given = fresh_containers(self.as_given)
        if "return_dict" not in given:
            return type(self.module).forward(self.module, **given)
        result = type(self.module).forward(self.module, **given | {"return_dict": True})
        self.output_classes[:] = [type(result)]
        return result.to_tuple()

    def run_host(self) -> object:
        return type(self.module).forward(self.module, **self.as_given)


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
        return [*asked, *[Inductor] * (self.device.type == "cuda" or settings.wants_inductor), Backend]


def _unet_inputs(inputs: Keywords) -> Keywords:
    # A LoRA's scale means nothing to a twin, whose LoRAs are all fused.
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
