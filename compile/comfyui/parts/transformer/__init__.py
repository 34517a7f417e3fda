"""Runs a transformer's own forward over compiled blocks: one compilation for each kind of block."""

import copy
import logging
import weakref
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from typing import Any

import comfy.model_management as management
import torch
from torch import nn

from ....compilers import BackendError
from ....compilers.inductor import InductorBackend, explain_failure
from ....core.agreement import disagreement
from ....core.outcome import Obstacle, is_out_of_memory
from ....core.status import HOST
from ....model.repeated_blocks import repeated_blocks, words_in
from ....ops.preload import preload
from ....ops.triton_support import require_triton
from ....runtime.run import Compiled, Run
from ....runtime.watch import Watch
from ...attention import FUNCTIONS, attention_is_replaceable
from ...host import host_target, refuse_unusual_modes
from ...lifetime import when_dropped
from ...views import view, with_forwards
from ..unet.patches import OVERRIDE
from .graph_edits import edit_graph
from .inputs import OPTIONS, attend, block_tensors, mark_token_counts, steady_options
from .twin import BlockTwin

logger = logging.getLogger(__name__)
_transformers: "weakref.WeakKeyDictionary[nn.Module, _Transformer]" = weakref.WeakKeyDictionary()


class _InputsSpoiled(BaseException):
    """Not an `Exception`, so that no handler in the model's forward swallows it."""


def call_transformer(
    compiled: Compiled, base_model: Any, call: Callable[[Any], Any], device: torch.device, repeatable: bool
) -> Any:
    """`call(model)` makes the host's call on `base_model`, or on a view of it. Raises `Obstacle`.

    A call is `repeatable` if it runs no other node's code, which may keep state.
    """
    module, settings = base_model.diffusion_model, compiled.settings
    dtype = base_model.manual_cast_dtype or base_model.get_dtype()
    refuse_unusual_modes(dtype, device)
    if settings.backend == "fused":
        raise Obstacle("the fused back end is for UNets; set backend to auto")
    if settings.backend not in ("auto", "inductor"):
        compiled.status.note(f"the {settings.backend} back end is for UNets, so auto runs")
    if device.type == "cpu" and not settings.wants_inductor:
        raise Obstacle("on a CPU, compiling a transformer rarely repays the wait; set backend to inductor to try")
    if base_model.current_patcher.is_dynamic() and _uses_the_hosts_compiler(type(module)):
        raise Obstacle("ComfyUI pages this model's blocks in its own way, and its newer versions compile them")
    if device.type == "cuda" and preload(inductor=True).is_alive():
        raise Obstacle("steps ran without the speed-up while the compiler was loading")
    if module not in _transformers:
        _transformers[module] = _Transformer(module)
        when_dropped(module, base_model.current_patcher, _transformers[module].forget_blocks)
    return _transformers[module](_Step(compiled, module, dtype, device, repeatable), base_model, call)


def _uses_the_hosts_compiler(kind: type) -> bool:
    """A model opts in by driving the host's prefetch queue, beneath which newer hosts record graphs."""
    methods = [member for base in kind.__mro__ for member in vars(base).values() if hasattr(member, "__code__")]
    return any("model_prefetch" in method.__code__.co_names for method in methods)


class _Step:
    """One call of the whole model."""

    def __init__(
        self, compiled: Compiled, module: nn.Module, dtype: torch.dtype, device: torch.device, repeatable: bool
    ) -> None:
        self.compiled, self.status, self.module = compiled, compiled.status, module
        self.backend = InductorBackend(host_target(compiled.settings, dtype, device))
        self.purpose = (compiled.settings, dtype)
        self.repeatable = repeatable
        self.blocks_entered = self.blocks_compiled = 0
        self.size_changed = False
        self.replaces_attention = compiled.settings.fusions.attention and attention_is_replaceable(self.backend.target)


class _Block:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.watch = Watch(module, FUNCTIONS)
        self.twin = BlockTwin(module)
        self.words = frozenset().union(*(words_in(part) for part in module.modules()))


class _Attempt:
    """One call of a block. A block changes its inputs in place, so a failed call may leave them spoiled."""

    def __init__(self, inputs: tuple[Any, dict[str, Any]]) -> None:
        self.inputs = inputs
        self.unspoiled: tuple[Any, dict[str, Any]] | None = inputs


def _explain(error: Exception) -> str:
    if is_out_of_memory(error):
        return "memory ran out, so compiled blocks are off until the model is loaded anew"
    logger.warning("Quickstep: a compiled block failed, so ComfyUI's own runs.", exc_info=error)
    return str(error) if isinstance(error, BackendError) else explain_failure(error)


class _Transformer:
    def __init__(self, module: nn.Module) -> None:
        self._kinds = repeated_blocks(module)
        self._blocks: dict[str, _Block] = {}
        self._failures: dict[Hashable, str] = {}
        self._layouts: dict[Hashable, list[Hashable]] = {}
        """For each purpose and kind of block, the input shapes that have run, the checked one first."""

    def __call__(self, step: _Step, base_model: Any, call: Callable[[Any], Any]) -> Any:
        if not self._kinds:
            raise Obstacle(f"this kind of model ({type(step.module).__name__}) has no repeated blocks to compile")
        if step.purpose in self._failures:
            raise Obstacle(self._failures[step.purpose])
        for note in step.backend.notes():
            step.status.note(note)
        try:
            forwards = {path: partial(self._forward, step, path) for path in self._kinds}
            shown = view(base_model, diffusion_model=with_forwards(step.module, forwards))
        except AttributeError:
            del _transformers[step.module]
            raise Obstacle("the model's blocks were rearranged") from None
        builds = step.status.builds
        try:
            with step.backend.running(step.status):
                result = call(shown)
        except _InputsSpoiled:
            result = call(base_model)
        if step.size_changed and step.status.builds > builds:
            step.status.note("compiled again for a new size or prompt length")
        if step.purpose in self._failures:
            step.compiled.stay_on_host(self._failures[step.purpose])
        elif step.blocks_compiled:
            step.status.count(step.backend.name)
        elif step.blocks_entered:  # A cache node may skip them all.
            step.status.count(HOST)
        return result

    def forget_blocks(self) -> None:
        self._blocks.clear()

    def _forward(self, step: _Step, path: str, *args: Any, **kwargs: Any) -> Any:
        management.throw_exception_if_processing_interrupted()
        module = step.module.get_submodule(path)
        if step.purpose in self._failures:
            return module.forward(*args, **kwargs)
        step.blocks_entered += 1
        attempt = _Attempt((args, dict(kwargs)))
        try:
            return self._compiled_forward(step, path, module, attempt)
        except Obstacle as obstacle:
            step.status.note(str(obstacle))
            return module.forward(*args, **kwargs)
        except management.InterruptProcessingException:
            raise
        except Exception as error:
            failure = _explain(error)
        if attempt.unspoiled is None:
            self._failures[step.purpose] = failure
            raise _InputsSpoiled
        args, fresh_kwargs = attempt.unspoiled
        result = module.forward(*args, **{**kwargs, **fresh_kwargs})
        # Had the host failed too, the input would be at fault, and nothing would be dropped.
        self._failures[step.purpose] = failure
        return result

    def _compiled_forward(self, step: _Step, path: str, module: nn.Module, attempt: _Attempt) -> Any:
        args, kwargs = attempt.inputs
        block = self._blocks.get(path)
        if block is None or block.module is not module or not block.watch.still_holds(Run.sampling):
            block = self._blocks[path] = _Block(module)
            block.watch.refuse_intrusions(Run.sampling)
        target, status = step.backend.target, step.status
        options = kwargs.pop(OPTIONS, None)
        tensors = block_tensors((args, kwargs))
        host_options: dict[str, Any] = {}
        if options is not None:
            host_options[OPTIONS] = steady_options(options, block.words, words_in(step.module))
        our_options = dict(host_options)
        if options is not None and step.replaces_attention:
            our_options[OPTIONS] = {**host_options[OPTIONS], OVERRIDE: attend}

        layouts = self._layouts.setdefault((step.purpose, self._kinds[path]), [])
        layout = tuple(tensor.shape for tensor in tensors)
        expected = None
        if not layouts:
            if target.device.type == "cuda":
                require_triton()
            with block.twin.borrowed(target.dtype, target.device):
                pass  # A block that cannot be borrowed is not worth a second run.
            copied_args, copied_kwargs = copy.deepcopy((args, kwargs))
            expected = module.forward(*copied_args, **copied_kwargs, **host_options)
        dynamic = {"on": True, "off": False, "auto": bool(layouts) and layout != layouts[0]}[target.settings.dynamic]
        if dynamic:
            mark_token_counts(tensors)
        function = step.backend.compiled_call((self._kinds[path], dynamic), None if dynamic else False, edit_graph)
        is_new = layout not in layouts
        step.size_changed |= is_new and bool(layouts)
        attempt.unspoiled = copy.deepcopy(attempt.inputs) if is_new or not step.repeatable else None
        with (
            block.twin.borrowed(target.dtype, target.device) as twin,
            status.working(step.backend.first_call_activity) if is_new else nullcontext(),
        ):
            result = function(twin, *args, **kwargs, **our_options)
        if expected is not None:
            status.checks += 1
            if wrong := disagreement(result, expected, target.dtype):
                raise BackendError(f"a compiled block gave {wrong} in its self-check, and is off")
        if is_new:
            layouts[1:] = layouts[1:][-30:]
            layouts.append(layout)
        step.blocks_compiled += 1
        return result
