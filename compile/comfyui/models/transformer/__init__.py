"""Runs a transformer's own forward, with each of its repeated blocks as a region."""

import weakref
from collections.abc import Callable, Hashable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from ....config.settings import Settings
from ....modeling.repeated_blocks import repeated_blocks
from ....ops.preload import preload
from ....runtime.run import NodeState
from ....runtime.runner import RunRegion
from ....utils.outcome import Reason
from ...host import RULES, runner_of
from ...views import view, with_methods
from .block_call import BlockCall, block_at

_blocks: "weakref.WeakKeyDictionary[nn.Module, dict[str, Hashable]]" = weakref.WeakKeyDictionary()


def transformer_obstacle(node: NodeState, base_model: Any, device: torch.device) -> Reason | None:
    return why_no_blocks_now(node, base_model.diffusion_model, device)


def why_no_blocks_now(node: NodeState, module: nn.Module, device: torch.device) -> Reason | None:
    """Why no block of this model can be compiled now."""
    if node.settings.backend not in ("auto", "inductor", "fused"):
        node.status.note(f"the {node.settings.backend} back end is for UNets, so auto runs")
    reason = why_never_fast(node.settings, module, device)
    if reason is None and device.type == "cuda" and preload(inductor=True).is_alive():
        return Reason("steps ran without the speed-up while the compiler was loading")
    return reason


def why_never_fast(settings: Settings, module: nn.Module, device: torch.device) -> Reason | None:
    if settings.backend == "fused":
        return Reason("the fused back end is for UNets; set backend to auto")
    if device.type == "cpu" and not settings.wants_inductor:
        return Reason("on a CPU, compiling a transformer rarely repays the wait; set backend to inductor to try")
    if module not in _blocks:
        _blocks[module] = repeated_blocks(module)
    if not _blocks[module]:
        return Reason(f"this kind of model ({type(module).__name__}) has no repeated blocks to compile")
    return None


def call_transformer(
    node: NodeState, base_model: Any, call: Callable[[Any], Any], device: torch.device, repeatable: bool
) -> Any:
    """`call(model)` makes the host's call on `base_model`, or on a view of it."""
    module, dtype = base_model.diffusion_model, base_model.manual_cast_dtype or base_model.get_dtype()

    def call_on(shown: Any) -> Any:
        return call(base_model if shown is module else view(base_model, diffusion_model=shown))

    return call_by_blocks(node, module, base_model.current_patcher, dtype, device, call_on, repeatable)


def call_by_blocks(
    node: NodeState,
    module: nn.Module,
    patcher: Any,
    dtype: torch.dtype,
    device: torch.device,
    call: Callable[[Any], Any],
    repeatable: bool,
) -> Any:
    """`call(model)` makes the host's call on `module`, or on a view of it. `why_no_blocks_now` must have found none."""

    def model(run_region: RunRegion) -> Any:
        entered: set[str] = set()

        def call_block(path: str, *args: Any, **kwargs: Any) -> Any:
            if path in entered:  # A wrapper has put a module of its own there, which calls the block in turn.
                return blocks[path](*args, **kwargs)
            entered.add(path)
            try:
                return run_region(BlockCall(module, path, patcher, dtype, device, args, kwargs))
            finally:
                entered.remove(path)

        try:
            blocks = {path: block_at(module, path) for path in _blocks[module]}
            shown = with_methods(module, "quickstep_call", {path: partial(call_block, path) for path in blocks})
        except (KeyError, TypeError, AttributeError):
            del _blocks[module]
            node.stay_plain("the model's blocks were rearranged")
            return call(module)
        return call(shown)

    is_patched = any(key.startswith("diffusion_model") for key in patcher.object_patches) or any(
        type(each) is MethodType and not RULES.is_stock(each) for each in vars(module).values()
    )
    return runner_of(module, device, patcher).step(model, node, repeatable and not is_patched)
