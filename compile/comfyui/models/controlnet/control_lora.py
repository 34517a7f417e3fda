"""Makes one lasting region of a Control-LoRA, whose model the host builds anew before each run.

That model holds the UNet's weights, and adds its own low-rank ones to them at every step. The twin has buffers for
the sums, which are filled once in a run. So the twin and its graphs last, and no weight does.
"""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import MethodType, SimpleNamespace
from typing import Any

import comfy.ops
import torch
from comfy.controlnet import ControlLoraOps
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ....modeling.layers import Conv, GroupNorm, Layer, LayerNorm, Linear
from ....modeling.toolkit import Toolkit
from ....runtime.call import Call, Part, Twin, WeightBinder
from ....runtime.guards import ModuleGuards
from ....runtime.run import NodeState
from ....utils.outcome import Cause, Unsupported
from ...host import RULES
from ...twin import Architecture, bare_copy

_LAYERS = (
    *(ControlLoraOps.Linear, ControlLoraOps.Conv2d),
    *(comfy.ops.disable_weight_init.GroupNorm, comfy.ops.disable_weight_init.LayerNorm),
    *(comfy.ops.manual_cast.GroupNorm, comfy.ops.manual_cast.LayerNorm),
)
_SETTINGS = (bool, int, float, str, tuple, type(None))
_OUR_ATTRIBUTES = ("copy", "pre_run", "cleanup", "__reduce_ex__", "control_model")

_regions = WeakIdKeyDictionary()


def show_each_model(control: Any, node: NodeState, shown: Callable[[Any, Any], Any]) -> None:
    """From now on `control` and its copies run `shown(model, unet)` in place of each model that they build.

    `control` is a copy of our own. It keeps its class, by which other packs tell how to convert it.
    """
    kind, idle = type(control), SimpleNamespace(quickstep=node)

    def copy(self: Any) -> Any:
        clone = kind.copy(self)
        show_each_model(clone, node, shown)
        return clone

    def pre_run(self: Any, unet: Any, *args: Any, **kwargs: Any) -> None:
        kind.pre_run(self, unet, *args, **kwargs)
        self.control_model = shown(self.control_model, unet)

    def cleanup(self: Any) -> None:
        kind.cleanup(self)
        self.control_model = idle

    def blank() -> Any:
        clone = object.__new__(kind)
        show_each_model(clone, node, shown)
        return clone

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        """Else `copy.copy` would leave these methods bound to the original."""
        return blank, (), {name: value for name, value in vars(self).items() if name not in _OUR_ATTRIBUTES}

    methods = {method.__name__: MethodType(method, control) for method in (copy, pre_run, cleanup, __reduce_ex__)}
    vars(control).update(methods, control_model=idle)


def plain_lora(control: Any) -> None:
    """Undoes `show_each_model`."""
    for name in _OUR_ATTRIBUTES:
        vars(control).pop(name, None)


class ControlLoraRegion:
    """What lasts of one loaded Control-LoRA."""

    def __init__(self) -> None:
        self.outline = nn.Module()
        """The latest model without its weights. The Runner belongs to it."""
        self.patcher: Any = None
        self.models_built = 0
        self._structure: Any = None

    @staticmethod
    def of(control: Any) -> "ControlLoraRegion":
        """It goes with the loader's weights, which all copies of `control` share."""
        weight = next(iter(control.control_weights.values()))
        region: ControlLoraRegion = _regions.setdefault(weight, ControlLoraRegion())
        return region

    def begin(self, module: nn.Module, weights: dict[str, Tensor], unet: Any) -> "_Model":
        self.models_built += 1
        return _Model(self, module, weights, unet)

    def follow(self, module: nn.Module) -> tuple[nn.Module, Any]:
        """The outline and the patcher for `module`. They stay the same until more than its weights' values differ."""
        structure = [_structure(each) for each in module.modules()]
        if structure != self._structure:
            self._structure, self.outline, cpu = structure, _outline(module), torch.device("cpu")
            self.patcher = ModelPatcher(nn.Module(), cpu, cpu)
        return self.outline, self.patcher


def _structure(module: nn.Module) -> Any:
    settings = {name: value for name, value in vars(module).items() if isinstance(value, _SETTINGS)}
    weights = [(name, type(each), getattr(each, "shape", None)) for name, each in module._parameters.items()]
    return type(module), list(module._modules), settings, weights


def _outline(module: nn.Module) -> nn.Module:
    return bare_copy(module, _outline)


class _Model:
    """The host's model for one run."""

    def __init__(self, region: ControlLoraRegion, module: nn.Module, weights: dict[str, Tensor], unet: Any) -> None:
        self.module, self._region = module, region
        # After a cancel the host leaves this model on its Control-LoRA.
        self._unet_patcher = unet.current_patcher and weakref.ref(unet.current_patcher)
        self._source = (id(weights), id(unet), getattr(unet, "current_weight_patches_uuid", None))
        self._watch, self._looks = ModuleGuards(RULES, ()), 0

    @cached_property
    def _lasting(self) -> tuple[nn.Module, Any]:
        """Not worked out before the first call, since the host builds a model for each prompt and uses the last."""
        return self._region.follow(self.module)

    def call(self, admit: Callable[[Any], Hashable], **fields: Any) -> Call:
        def admit_unless_changed(twin: Any) -> Hashable:
            self._look()
            return admit(twin)

        outline, patcher = self._lasting
        return _LoraCall(module=outline, patcher=patcher, admit=admit_unless_changed, model=self, **fields)

    def version(self) -> Hashable:
        """Equal for the links of a chain that share a Control-LoRA, and never for two runs. None is unknown."""
        patcher = None if self._unet_patcher is None else self._unet_patcher()
        if patcher is None or patcher.hook_patches or patcher.hook_backup:  # Hooks rewrite the UNet's weights in place.
            return None
        return self._region.models_built, self._source

    def _look(self) -> None:
        """The Runner watches only the outline."""
        self._looks += self._watch.has_changed(self.module)
        if self._looks > 1:
            raise Unsupported("another node changes the Control-LoRA while it runs", Cause.FOREIGN_CODE)


@dataclass(kw_only=True)
class _LoraCall(Call):
    model: _Model


def lora_part(part: Part, architecture: Architecture) -> Part:
    """`part` and `architecture` are an ordinary ControlNet's."""
    return replace(part, twin=partial(_twin, architecture))


def _twin(architecture: Architecture, call: Call, kit: Toolkit) -> Twin:
    assert isinstance(call, _LoraCall)
    module, layers = call.model.module, {}
    paths = {each: path for path, each in module.named_modules()}
    for each in paths:
        if type(each) not in _LAYERS and (each._parameters or each._buffers):
            raise Unsupported(f"the model has a layer that cannot be sped up ({type(each).__qualname__})")

    def stand_in(host: Any, _: Toolkit) -> Layer:
        layers[paths[host]] = layer = _layer(host, kit)
        kit.buffers.require(layer)
        return layer

    twin = replace(architecture, shared=_LAYERS, around_shared=stand_in, pages=False)(replace(call, module=module), kit)
    return twin._replace(binder=ControlLoraBinder(layers, twin.binder), layers=list(layers.values()))


def _layer(host: Any, kit: Toolkit) -> Layer:
    if host.weight is None or any(type(each) is not nn.Parameter for each in host.parameters()):
        raise Unsupported("the Control-LoRA or its UNet has quantised or missing weights")
    shape, has_bias, dtype = host.weight.shape, host.bias is not None, kit.buffers.dtype
    if isinstance(host, nn.GroupNorm):
        return GroupNorm(shape, dtype, host.eps, host.num_groups)
    if isinstance(host, nn.LayerNorm):
        return LayerNorm(shape, dtype, host.eps)
    if isinstance(host, ControlLoraOps.Linear):
        return Linear(shape, has_bias, dtype)
    geometry: Any = {name: _pair(getattr(host, name)) for name in ("stride", "padding", "dilation")}
    like: Any = SimpleNamespace(**geometry, groups=host.groups)
    conv = Conv(shape, has_bias, dtype, like)
    vars(conv)["forward"] = partial(kit.convolve, conv)
    if kit.channels_last:
        kit.buffers.channels_last(conv)
    return conv


def _pair(size: Any) -> tuple[int, ...]:
    return (size, size) if isinstance(size, int) else tuple(size)


class ControlLoraBinder(WeightBinder):
    """Fills the twin's buffers from the model of the present run."""

    def __init__(self, layers: dict[str, Layer], usual: WeightBinder) -> None:
        """`usual` lends nothing, and knows the host's memory."""
        self._layers, self._usual = layers, usual

    def spare_bytes(self, call: Call) -> float:
        return self._usual.spare_bytes(call)

    def bind(self, call: Call) -> list[Layer]:
        assert isinstance(call, _LoraCall)
        if (version := call.model.version()) is not None and version == self.version:
            return []
        hosts = dict(call.model.module.named_modules())
        for path, layer in self._layers.items():
            _fill(layer, hosts[path])
        self.version = version
        return list(self._layers.values())

    def reset(self) -> None:
        self.version = None


def _fill(layer: Layer, host: Any) -> None:
    """It rounds where the host does."""
    weight: Tensor = layer.stored_weight.copy_(host.weight)
    if getattr(host, "up", None) is not None:
        weight += torch.mm(host.up.flatten(1), host.down.flatten(1)).view(layer.shape).to(weight)
    if layer.stored_bias is not None:
        layer.stored_bias.copy_(host.bias)
