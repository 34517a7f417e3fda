"""Makes one lasting region of a Control-LoRA, whose model the host builds anew before each run.

That model holds the UNet's weights, and adds its own low-rank ones to them at every step. The twin has buffers for
the sums, which are filled once in a run. So the twin and its graphs last, and no weight does.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import comfy.controlnet
import comfy.ops
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ....modeling.copying import copy_module
from ....modeling.layers import Layer
from ....modeling.toolkit import Toolkit
from ....runtime.binder import Binding, WeightBinder, WeightRequest
from ....runtime.call import Twin
from ....runtime.guards import ModuleGuards
from ....utils.outcome import Cause, Unsupported
from ...host import RULES
from ...protocols import Patcher
from ...twin import make_layer
from ...weights.fingerprint import values_version
from ..unet.twin import UNetTwin
from .call import ARCHITECTURE, ControlNetCall

_SETTINGS = (bool, int, float, str, tuple, type(None))

_regions = WeakIdKeyDictionary()


class ControlLoraRegion:
    """What lasts of one loaded Control-LoRA."""

    def __init__(self) -> None:
        self.outline = nn.Module()
        """The latest model without its weights. The Runner belongs to it."""
        self.patcher: Any = None
        self.models_built = 0
        self._structure: object = None

    @staticmethod
    def of(control: Any) -> "ControlLoraRegion":
        """It goes with the loader's weights, which all copies of `control` share."""
        weight = next(iter(control.control_weights.values()))
        region: ControlLoraRegion = _regions.setdefault(weight, ControlLoraRegion())
        return region

    def begin(self, module: nn.Module, weights: dict[str, Tensor], unet: Any) -> "_Model":
        self.models_built += 1
        return _Model(self, module, weights, unet)

    def follow(self, module: nn.Module) -> tuple[nn.Module, Patcher]:
        """The outline and the patcher for `module`. They stay the same until more than its weights' values differ."""
        structure = [_structure(each) for each in module.modules()]
        if structure != self._structure:
            self._structure, self.outline, cpu = structure, _outline(module), torch.device("cpu")
            self.patcher = ModelPatcher(nn.Module(), cpu, cpu)
        return self.outline, self.patcher


def _structure(module: nn.Module) -> object:
    settings = {name: value for name, value in vars(module).items() if isinstance(value, _SETTINGS)}
    weights = [(name, type(each), getattr(each, "shape", None)) for name, each in module._parameters.items()]
    return type(module), list(module._modules), settings, weights


def _outline(module: nn.Module) -> nn.Module:
    return copy_module(module, _outline)


class _Model:
    """The host's model for one run."""

    def __init__(self, region: ControlLoraRegion, module: nn.Module, weights: dict[str, Tensor], unet: Any) -> None:
        self.module, self._region = module, region
        # After a cancel the host leaves this model on its Control-LoRA.
        self._unet_patcher = unet.current_patcher and weakref.ref(unet.current_patcher)
        self._source = (id(weights), id(unet), getattr(unet, "current_weight_patches_uuid", None))
        self._guards, self._changes = ModuleGuards(RULES), 0

    @cached_property
    def lasting(self) -> tuple[nn.Module, Patcher]:
        """Not worked out before the first call, since the host builds a model for each prompt and uses the last."""
        return self._region.follow(self.module)

    def version(self) -> Hashable:
        """Equal for the links of a chain that share a Control-LoRA, and never for two runs. None is unknown."""
        patcher = None if self._unet_patcher is None else self._unet_patcher()
        if patcher is None or _lends_its_tensors(patcher) or values_version(patcher) is None:
            return None
        return self._region.models_built, self._source

    def require_no_change(self) -> None:
        """The Runner guards only the outline."""
        self._changes += self._guards.changes_in(self.module) is not None
        if self._changes > 1:
            raise Unsupported("another node changes the Control-LoRA while it runs", Cause.FOREIGN_CODE)


def _lends_its_tensors(unet: Patcher) -> bool:
    """Without Dynamic VRAM a Control-LoRA's model has the very tensors of the UNet, to which other code may write."""
    return not unet.is_dynamic()


@dataclass(frozen=True, kw_only=True)
class ControlLoraCall(ControlNetCall):
    model: _Model

    def build_twin(self, kit: Toolkit) -> Twin[UNetTwin]:
        own, usual = comfy.controlnet.ControlLoraOps, (comfy.ops.disable_weight_init, comfy.ops.manual_cast)
        kinds = (own.Linear, own.Conv2d, *(each.GroupNorm for each in usual), *(each.LayerNorm for each in usual))
        module, layers = self.model.module, {}
        paths = {each: path for path, each in module.named_modules()}
        for each in paths:
            if type(each) not in kinds and (each._parameters or each._buffers):
                raise Unsupported(f"the model has a layer that cannot be sped up ({type(each).__qualname__})")

        def stand_in(host: nn.Module, _: Toolkit) -> Layer:
            if host.weight is None or any(type(each) is not nn.Parameter for each in host.parameters()):
                raise Unsupported("the Control-LoRA or its UNet has quantised or missing weights")
            layers[paths[host]] = layer = make_layer(host, kit)
            kit.buffers.require(layer)
            return layer

        twin = replace(ARCHITECTURE, shared=kinds, stand_in_for_shared=stand_in, pages=False).build_twin(module, kit)
        return replace(twin, binder=ControlLoraBinder(layers, twin.binder), layers=list(layers.values()))

    def check_key(self, model: UNetTwin) -> Hashable:
        self.model.require_no_change()
        return super().check_key(model)


class ControlLoraBinder(WeightBinder):
    """Fills the twin's buffers from the model of the present run."""

    def __init__(self, layers: dict[str, Layer], usual: WeightBinder) -> None:
        """`usual` binds nothing, and knows the host's memory."""
        self._layers, self._usual = layers, usual
        self._version: Hashable = None

    def spare_bytes(self, call: WeightRequest) -> float:
        return self._usual.spare_bytes(call)

    def bind(self, call: WeightRequest) -> Binding:
        assert isinstance(call, ControlLoraCall)
        if (version := call.model.version()) is not None and version == self._version:
            return Binding(version=version)
        hosts = dict(call.model.module.named_modules())
        for path, layer in self._layers.items():
            _fill(layer, hosts[path])
        self._version = version
        return Binding(list(self._layers.values()), version=version, has_loaded=True)

    def reset(self) -> None:
        self._version = None


def _fill(layer: Layer, host: Any) -> None:
    """It rounds where the host does."""
    weight: Tensor = layer.stored_weight.copy_(host.weight)
    if getattr(host, "up", None) is not None:
        weight += torch.mm(host.up.flatten(1), host.down.flatten(1)).view(layer.shape).to(weight)
    if layer.stored_bias is not None:
        layer.stored_bias.copy_(host.bias)
