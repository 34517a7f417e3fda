"""Runs a transformer's own forward, with each of its repeated blocks as a region."""

import functools
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import nn

from ....compilers import Inductor
from ....core.outcome import Reason
from ....model.repeated_blocks import repeated_blocks
from ....ops.preload import preload
from ....runtime.call import Call, Part
from ....runtime.run import Compiled
from ....runtime.runner import RunRegion
from ...attention import FUNCTIONS, attention_obstacle
from ...host import runner_of
from ...views import view, with_methods
from .inputs import OPTIONS, shapes_of, steady_options
from .twin import BlockTwin, block_twin
from .words import words_in

_BLOCK = Part(block_twin, lambda settings, device: [Inductor], FUNCTIONS, in_place=True)

_blocks: "weakref.WeakKeyDictionary[nn.Module, dict[str, Hashable]]" = weakref.WeakKeyDictionary()


def transformer_obstacle(compiled: Compiled, base_model: Any, device: torch.device) -> Reason | None:
    """Why no block of this model can be compiled now."""
    module, settings = base_model.diffusion_model, compiled.settings
    if settings.backend == "fused":
        return Reason("the fused back end is for UNets; set backend to auto")
    if settings.backend not in ("auto", "inductor"):
        compiled.status.note(f"the {settings.backend} back end is for UNets, so auto runs")
    if device.type == "cpu" and not settings.wants_inductor:
        return Reason("on a CPU, compiling a transformer rarely repays the wait; set backend to inductor to try")
    if base_model.current_patcher.is_dynamic() and _pages_its_own_blocks(module.__class__):
        return Reason("ComfyUI pages this model's blocks in its own way")
    if device.type == "cuda" and preload(inductor=True).is_alive():
        return Reason("steps ran without the speed-up while the compiler was loading")
    if module not in _blocks:
        _blocks[module] = repeated_blocks(module)
    if not _blocks[module]:
        return Reason(f"this kind of model ({type(module).__name__}) has no repeated blocks to compile")
    return None


@functools.lru_cache(maxsize=64)
def _pages_its_own_blocks(kind: type) -> bool:
    methods = [member for base in kind.__mro__ for member in vars(base).values() if hasattr(member, "__code__")]
    return any("model_prefetch" in method.__code__.co_names for method in methods)


def call_transformer(
    compiled: Compiled, base_model: Any, call: Callable[[Any], Any], device: torch.device, repeatable: bool
) -> Any:
    """`call(model)` makes the host's call on `base_model`, or on a view of it."""
    module, dtype = base_model.diffusion_model, base_model.manual_cast_dtype or base_model.get_dtype()
    patcher = base_model.current_patcher

    def model(run_region: RunRegion) -> Any:
        entered: set[str] = set()

        def call_block(path: str, *args: Any, **kwargs: Any) -> Any:
            if path in entered:  # A wrapper has put a module of its own there, which calls the block in turn.
                return blocks[path](*args, **kwargs)
            entered.add(path)
            try:
                return run_region(_block_call(module, path, patcher, dtype, device, args, kwargs))
            finally:
                entered.remove(path)

        try:
            blocks = {path: _at(module, path) for path in _blocks[module]}
            shown = with_methods(module, "quickstep_call", {path: partial(call_block, path) for path in blocks})
        except (KeyError, TypeError, AttributeError):
            del _blocks[module]
            compiled.stay_plain("the model's blocks were rearranged")
            return call(base_model)
        return call(view(base_model, diffusion_model=shown))

    return runner_of(module, device, patcher).step(model, compiled, repeatable)


def _at(module: Any, path: str) -> Any:
    for name in path.split("."):
        module = module._modules[name]
    return module


def _block_call(
    root: Any, path: str, patcher: Any, dtype: torch.dtype, device: torch.device, args: Any, kwargs: Any
) -> Call:
    block = _at(root, path)
    inputs = args, {name: value for name, value in kwargs.items() if name != OPTIONS}
    options: dict[str, Any] = {}

    def admit(twin: BlockTwin) -> Hashable:
        if OPTIONS in kwargs:
            options[OPTIONS] = steady_options(kwargs[OPTIONS], twin.words, words_in(root))
        return shapes_of(inputs), *inputs[1]

    return Call(
        module=block,
        part=_BLOCK,
        dtype=dtype,
        device=device,
        inputs=inputs,
        on_plain=lambda inputs: block.forward(*inputs[0], **inputs[1], **options),
        on_twin=lambda twin, inputs: twin(*inputs, options),
        fall_back=partial(block, *args, **kwargs),
        constants=options,
        place=path,
        graph_obstacle=attention_obstacle(),
        patcher=patcher,
        admit=admit,
    )
