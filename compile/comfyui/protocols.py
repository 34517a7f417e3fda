"""What we use of ComfyUI's objects."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

Options = dict[str, Any]
"""The host's `transformer_options`, to which any node may add anything."""


class LoadedModel(Protocol):
    current_weight_patches_uuid: Hashable
    model_loaded_weight_memory: int
    diffusion_model: nn.Module

    def state_dict_for_saving(self, unet_state_dict: dict[str, Tensor]) -> dict[str, Tensor]: ...


class Patcher(Protocol):
    """A `ModelPatcher`."""

    model: LoadedModel
    parent: "Patcher | None"
    load_device: torch.device
    hook_patches: dict[object, object]
    hook_backup: dict[str, object]
    object_patches: dict[str, object]

    def is_dynamic(self) -> bool: ...
    def loaded_size(self) -> int: ...
    def model_size(self) -> int: ...
    def clone(self) -> "Patcher": ...


class BaseModel(Protocol):
    diffusion_model: nn.Module
    current_patcher: Patcher
    manual_cast_dtype: torch.dtype | None

    def get_dtype(self) -> torch.dtype: ...
    def memory_required(self, shape: torch.Size) -> float: ...


class Executor(Protocol):
    """Calling it runs the remaining wrappers, and then the host's own method."""

    class_obj: Any
    wrappers: list[Callable[..., object]]
    idx: int

    def __call__(self, *args: object, **kwargs: object) -> object: ...


class HostLayer(Protocol):
    """One of the layers of `comfy.ops`."""

    weight: Any
    """A tensor, a quantised tensor of comfy-kitchen's, or a packed one of ComfyUI-GGUF's."""
    bias: Tensor | None
    _parameters: dict[str, nn.Parameter | None]
    _buffers: dict[str, Tensor | None]
