"""Makes an ordinary ComfyUI int8 model from a transformer that was loaded in 16 bits or fp8."""

import copy
import uuid
from collections.abc import Mapping
from typing import Any

import comfy.lora
import comfy.model_management as management
import comfy.utils
import torch
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ...modeling.repeated_blocks import repeated_blocks
from ...runtime.foreign_code import HOOKS, replaced_methods
from ..host import RULES
from ..models.unet import is_unet
from ..weights.formats.weight import is_ordinary
from .layers import LayerResult, int8_entries, why_kept

_PREFIX = "diffusion_model."
_FP8_FORMATS = ("float8_e4m3fn", "float8_e5m2")
_FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_OF_THE_OLD_FORMAT = ("weight_scale", "input_scale", "comfy_quant")
_WORKING_BYTES_FOR_A_VALUE = 24
_CHANGED_BY_A_NODE = (
    "Another node has changed the model's layers, or how they run. Put this node before that one. "
    "If that node is gone, load the model again."
)


class CannotQuantize(ValueError):
    """Its text is for the user."""


def is_int8_already(patcher: ModelPatcher) -> bool:
    return "int8_tensorwise" in _formats_in(patcher.model)


def has_convertible_weights(patcher: ModelPatcher) -> bool:
    """Whether they are in 16 bits, 32 bits or fp8."""
    return patcher.model.model_config.custom_operations is None and _formats_in(patcher.model) <= set(_FP8_FORMATS)


def quantize_model(patcher: ModelPatcher, disable_dynamic: bool = False) -> tuple[ModelPatcher, list[LayerResult]]:
    """A patcher like `patcher` over a new model, into which the LoRAs are merged. Raises `CannotQuantize`."""
    # The model is shared with all clones of the patcher, and may have the patches of whichever ran last.
    management.unload_model_and_clones(patcher, unload_additional_models=False)
    patcher.unpatch_model(patcher.offload_device)
    _require_convertible(patcher)
    dtype = patcher.model.manual_cast_dtype or patcher.model.get_dtype()
    is_dynamic = patcher.is_dynamic() and not disable_dynamic
    weights, results = _converted_weights(patcher, dtype, shares_memory=is_dynamic)
    if all(each.why_kept for each in results):
        raise CannotQuantize("No layer of this model suits int8. Remove this node.")
    model = _empty_model_like(patcher, weights, dtype)
    if any(model.diffusion_model.load_state_dict(weights, strict=False, assign=is_dynamic)):
        raise CannotQuantize(_CHANGED_BY_A_NODE)
    kind = type(patcher) if is_dynamic else ModelPatcher
    fresh = kind(model, patcher.load_device, patcher.offload_device)
    result = patcher.clone(disable_dynamic=disable_dynamic, model_override=fresh.get_clone_model_override())
    result.patches, result.patches_uuid, result.size = {}, uuid.uuid4(), 0
    result.parent, result.clone_base_uuid = None, fresh.clone_base_uuid
    result.hook_backup, result.cached_hook_patches, result.current_hooks = {}, {}, None
    result.cached_patcher_init = (_quantize_again, (patcher,))
    return result, results


def _quantize_again(patcher: ModelPatcher, disable_dynamic: bool = False) -> ModelPatcher:
    """ComfyUI loads a model a second time for another card, and for LoRA hooks."""
    return quantize_model(patcher, disable_dynamic)[0]


def _formats_in(model: nn.Module) -> set[str]:
    return {each for module in model.modules() if (each := getattr(module, "quant_format", None))}


def _require_convertible(patcher: ModelPatcher) -> None:
    module = getattr(patcher.model, "diffusion_model", None)
    if not isinstance(module, nn.Module) or is_unet(module) or not repeated_blocks(module):
        raise CannotQuantize("Only a transformer, such as Flux, Qwen-Image or Wan, can be quantized. Remove this node.")
    if not has_convertible_weights(patcher):
        raise CannotQuantize("This model has GGUF or 4-bit weights. Load a 16-bit or fp8 file, or remove this node.")
    has_foreign_code = any(map(_has_foreign_code, module.modules()))
    on_modules = any(name.startswith(_PREFIX) and callable(each) for name, each in patcher.object_patches.items())
    on_layers = patcher.injections or patcher.weight_wrapper_patches or patcher.force_cast_weights
    if has_foreign_code or on_modules or on_layers or patcher.get_additional_models_with_key("multigpu"):
        raise CannotQuantize(_CHANGED_BY_A_NODE)


def _has_foreign_code(module: nn.Module) -> bool:
    """The new model is built by the host's code, so it would lack whatever another pack has put on this one."""
    is_hooked = any(map(vars(module).get, HOOKS))
    return is_hooked or bool(replaced_methods(module)) or not RULES.is_own(type(module).__module__)


def _converted_weights(
    patcher: ModelPatcher, dtype: torch.dtype, shares_memory: bool
) -> tuple[dict[str, Tensor], list[LayerResult]]:
    """The new model's state dict. One layer at a time is on the card."""
    root, device = patcher.model.diffusion_model, patcher.load_device
    blocks = tuple(f"{place}." for place in repeated_blocks(root))
    layers = {name: each for name, each in root.named_modules() if hasattr(each, "comfy_cast_weights")}
    names = [name for name in root.state_dict() if not _belongs_to_the_old_format(name, layers)]
    management.free_memory(_WORKING_BYTES_FOR_A_VALUE * max(each.numel() for each in root.parameters()), device)
    weights, results, progress = dict[str, Tensor](), list[LayerResult](), comfy.utils.ProgressBar(len(names))
    for name in names:
        management.throw_exception_if_processing_interrupted()
        path, stored = name.removesuffix(".weight"), comfy.utils.get_attr(root, name)
        entries = None
        if stored.ndim == 2 and path in layers and is_ordinary(layers[path]):
            result = LayerResult(path, stored.numel(), why_kept(path, stored.shape, path.startswith(blocks)))
            if result.why_kept is None:
                entries, result = int8_entries(result, _patched(patcher, _PREFIX + name, stored, device))
            results.append(result)
        if entries is None:
            entries = {name: _kept(patcher, _PREFIX + name, stored, dtype, shares_memory)}
        weights |= entries
        progress.update(1)
    return weights, results


def _belongs_to_the_old_format(name: str, layers: Mapping[str, nn.Module]) -> bool:
    path, _, last = name.rpartition(".")
    return last in _OF_THE_OLD_FORMAT and path in layers


def _patched(patcher: ModelPatcher, key: str, stored: Any, device: torch.device) -> Tensor:
    """In fp32, with the patcher's own LoRAs."""
    weight = stored.to(device)
    weight = (weight.dequantize() if hasattr(weight, "_qdata") else weight).to(torch.float32, copy=True)
    patched: Tensor = comfy.lora.calculate_weight(patcher.patches.get(key, []), weight, key)
    if patched.shape != stored.shape:
        raise CannotQuantize("A LoRA changes the shape of a layer. Put this node before that LoRA.")
    return patched


def _kept(patcher: ModelPatcher, key: str, stored: Tensor, dtype: torch.dtype, shares_memory: bool) -> Tensor:
    is_fp8 = hasattr(stored, "_qdata") or stored.dtype in _FP8_TYPES
    if is_fp8 or key in patcher.patches:
        return _patched(patcher, key, stored, patcher.load_device).to("cpu", dtype if is_fp8 else stored.dtype)
    return stored.detach().to("cpu", copy=not shares_memory)


def _empty_model_like(patcher: ModelPatcher, weights: dict[str, Tensor], dtype: torch.dtype) -> BaseModel:
    """With the host's layers for a quantised file."""
    source = patcher.model
    config: Any = object.__new__(type(source.model_config))  # Its `__getattr__` answers to any name, so `copy` fails.
    vars(config).update(vars(source.model_config))
    config.unet_config, config.quant_config = dict(config.unet_config), {"mixed_ops": True}
    config.set_inference_dtype(dtype, dtype)
    model = config.get_model(dict(weights), "")
    for name, child in source.named_children():  # Such as the sampling, which a checkpoint's other keys decide.
        if name != _PREFIX[:-1]:
            setattr(model, name, copy.deepcopy(child))
    return model
