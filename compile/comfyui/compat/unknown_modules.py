"""What a later ComfyUI has added to a model that we know. It costs at most the block that it is in."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...modeling.layers import Layer
from ...modeling.toolkit import Toolkit
from ..attention import functions_held_by, is_chosen_attention

NEW = "quickstep_is_new"
"""An attribute of the twin's modules that do something which our blocks do not."""


def is_inert(module: nn.Module) -> bool:
    """It cannot be called, and holds nothing but plain settings."""
    holds = module._modules or module._parameters or module._buffers or any(map(callable, vars(module).values()))
    return type(module).forward is nn.Module.forward and not holds


def holds_an_attention(module: nn.Module) -> bool:
    return any(map(is_chosen_attention, functions_held_by(module)))


def has_only(kit: Toolkit, block: nn.Module, *paths: str) -> bool:
    """Whether `paths` lead to all the layers in a twin's `block`. A path that ends in a dot stands for all below it."""
    stems = tuple(path for path in paths if path.endswith("."))
    parts = [path for path, each in block.named_modules() if isinstance(each, Layer) or NEW in vars(each)]
    is_known = all(path in paths or path.startswith(stems) for path in parts)
    if not is_known:
        leave_to_the_host(kit, block)
    return is_known


def leave_to_the_host(kit: Toolkit, block: nn.Module) -> None:
    kit.notes[f"an unusual {type(block).__name__} runs ComfyUI's own code"] = None


def take_over(kit: Toolkit, block: nn.Module, forward: Callable[..., Any]) -> None:
    """Makes `forward` that of a twin's `block`, for the calls whose further arguments are all None."""
    names = tuple(inspect.signature(forward).parameters)

    def either(*args: Any, **kwargs: Any) -> Any:
        further = (*args[len(names) :], *(value for name, value in kwargs.items() if name not in names))
        if all(each is None for each in further):
            return forward(*args[: len(names)], **{name: kwargs[name] for name in names if name in kwargs})
        leave_to_the_host(kit, block)
        return type(block).forward(block, *args, **kwargs)

    vars(block)["forward"] = either


class OtherLayer(Layer):
    """A kind of layer that our blocks do not use. `module` is of torch's class, and has the host's settings."""

    def __init__(self, module: nn.Module, shape: torch.Size, has_bias: bool, dtype: torch.dtype) -> None:
        super().__init__(shape, has_bias, dtype)
        vars(self)["module"] = module

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        module = vars(self)["module"]
        vars(module).update(weight=self.weight, bias=self.bias)
        try:
            result: Tensor = module.forward(*args, **kwargs)
            return result
        finally:
            vars(module).update(weight=None, bias=None)
