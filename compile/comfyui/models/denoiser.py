"""Attaches Quickstep to a MODEL, through keyed wrappers on a clone of its patcher."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from comfy.conds import CONDCrossAttn, CONDRegular
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from comfy.samplers import CFGGuider
from torch import Tensor, nn

from ...config.settings import Settings
from ...ops.preload import preload
from ...runtime.run import NodeState, Run, logging_errors
from ...status.status import Forecast
from ...utils.nested import leaves_of
from ...utils.outcome import Cause, Reason, Unsupported
from ...utils.scoped import CALL, Interceptor
from ...utils.stack import on_a_roomy_stack
from ..protocols import BaseModel, Executor, Options
from ..twin import require_unet_layers
from ..ui.forecast import forecast
from ..ui.prompts import running_job_id
from .control_chain import compiled_links, drop_endless_range
from .transformer import call_by_blocks, why_never_fast
from .unet import is_unet, run_unet
from .unet.options import patches_in

KEY = "quickstep"
_OTHER_COMPILERS_KEY = "torch.compile"
_OPTIONS_POSITION = 5
_PROMPT = "c_crossattn"
_MOST_PROMPT_BYTES = 32 * 1024**2  # Training passes every caption of its data set.


def compile_model(model: ModelPatcher, node: NodeState) -> ModelPatcher:
    """A clone of `model` that runs through Quickstep. It replaces an earlier Compile node's work."""
    if not hasattr(model, "add_wrapper_with_key"):
        node.stay_plain(f"the model is a {type(model).__name__}, which runs in its own way", Cause.FOREIGN_CODE)
        return model
    if model.load_device.type == "cuda":
        preload(inductor=node.settings.wants_inductor)
    node.status.unit = "step"
    node.expect(_forecast(model, node.settings))
    clone = plain_model(model)
    clone.set_attachments(KEY, node)
    clone.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, partial(_sample, node))
    clone.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, KEY, partial(_without_waits, node))
    clone.add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, partial(_apply_model, node))
    return clone


def plain_model(model: ModelPatcher) -> ModelPatcher:
    """A clone of `model` with our compilation taken off, and its LoRAs and patches kept."""
    clone = model.clone()
    clone.remove_attachments(KEY)
    for kind in (WrappersMP.OUTER_SAMPLE, WrappersMP.SAMPLER_SAMPLE, WrappersMP.APPLY_MODEL):
        clone.remove_wrappers_with_key(kind, KEY)
    return clone


def node_state_of(model: ModelPatcher) -> NodeState | None:
    node: NodeState | None = model.get_attachment(KEY)
    return node


def _forecast(model: ModelPatcher, settings: Settings) -> Forecast:
    module: Any = getattr(model.model, "diffusion_model", None)
    device = model.load_device
    try:
        if reason := _other_runner(module, model.wrappers):
            raise Unsupported(*reason)
        if is_unet(module):
            require_unet_layers(module)
            patches_in(model.model_options.get("transformer_options", {}))
        elif reason := why_never_fast(settings, module, device):
            raise Unsupported(*reason)
    except Unsupported as refusal:
        return Forecast(False, refusal.reason.words)
    return forecast(settings, device, module, by_blocks=not is_unet(module))


def _other_runner(module: object, wrappers: Options) -> Reason | None:
    if not isinstance(module, nn.Module):
        return Reason(f"the model is a {type(module).__name__}, which runs in its own way", Cause.FOREIGN_CODE)
    if wrappers.get(WrappersMP.APPLY_MODEL, {}).get(_OTHER_COMPILERS_KEY) or hasattr(module, "_orig_mod"):
        return Reason("another compile node is in charge; keep only one", Cause.FOREIGN_CODE)
    return None


def _sample(node: NodeState, executor: Executor, *args: object, **kwargs: object) -> object:
    status = node.status
    node.begin_for(running_job_id())
    calls = status.routes.total()
    try:
        with Run(expects_its_sizes_again=not calls) as run, node.within(run):
            result = on_a_roomy_stack(partial(executor, *args, **kwargs))
        with logging_errors():
            if status.routes.total() == calls:
                node.stay_plain("another node runs the model in its own way", Cause.FOREIGN_CODE)
            status.reckon_gain(wait=True)
        return result
    finally:
        with logging_errors():
            status.times.end_run()
            status.is_stopped |= not status.routes
            status.publish()


def _without_waits(node: NodeState, executor: Executor, guider: CFGGuider, *args: Any, **kwargs: object) -> object:
    """Removes two usual reasons for the host to wait for the GPU at every step, so that Python can work ahead."""
    with ExitStack() as joined:
        with logging_errors():
            conds = [cond for each in guider.conds.values() for cond in each or ()]
            tables = [cond["model_conds"] for cond in conds if "model_conds" in cond]
            _upload_prompts(tables, guider.model_patcher.load_device)
            for control in (link for cond in conds for link in compiled_links(cond.get("control"))):
                drop_endless_range(control)
                if node.run is not None:  # The ControlNet's weights then stay bound from step to step.
                    joined.enter_context(control.quickstep.node.within(node.run))
            args = _counting_steps(node, args)
        return executor(guider, *args, **kwargs)


def _counting_steps(node: NodeState, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A sampler's arguments, with a callback that tells us of each step's end."""
    if (run := node.run) is None or len(args) < 3:
        return args
    sigmas, extras, callback, *rest = args
    run.expect_steps(len(sigmas) - 1)

    def after_a_step(index: int, *details: object) -> object:
        with logging_errors():
            run.expect_steps(len(sigmas) - 2 - index)
            node.status.end_step()
        return None if callback is None else callback(index, *details)

    return sigmas, extras, after_a_step, *rest


def _upload_prompts(tables: list[dict[str, Any]], device: torch.device) -> None:
    """Once for the run, as under --gpu-only. `tables` are the run's own copies."""
    tables = [table for table in tables if _is_plain_prompt(table.get(_PROMPT))]
    if sum(table[_PROMPT].cond.nbytes for table in tables) <= _MOST_PROMPT_BYTES:
        for table in tables:
            table[_PROMPT] = type(table[_PROMPT])(table[_PROMPT].cond.to(device))


def _is_plain_prompt(prompt: CONDRegular) -> bool:
    return type(prompt) in (CONDRegular, CONDCrossAttn) and type(prompt.cond) is Tensor


def _apply_model(node: NodeState, executor: Executor, *args: Any, **kwargs: Any) -> object:
    """Is called for each call of the model."""
    call = partial(executor, *args, **kwargs)
    entered: AbstractContextManager[None] = nullcontext()
    with node.error_boundary():
        base_model: BaseModel = executor.class_obj
        by_position = len(args) > _OPTIONS_POSITION
        options = args[_OPTIONS_POSITION] if by_position else kwargs.get("transformer_options", {})
        module, wrappers = base_model.diffusion_model, options.get("wrappers", {})
        if node.run is None or base_model.current_patcher is None:
            raise Unsupported("the model is called outside a sampler")
        if reason := _other_runner(module, wrappers):
            raise Unsupported(*reason)
        if is_unet(module):
            # Ours is the innermost DIFFUSION_MODEL wrapper, so that other packs' wrappers stay outside graphs.
            around_model = {**wrappers.get(WrappersMP.DIFFUSION_MODEL, {}), KEY: [partial(run_unet, node, base_model)]}
            options = {**options, "wrappers": {**wrappers, WrappersMP.DIFFUSION_MODEL: around_model}}
            if by_position:
                call = partial(executor, *args[:_OPTIONS_POSITION], options, *args[_OPTIONS_POSITION + 1 :], **kwargs)
            else:
                call = partial(executor, *args, **{**kwargs, "transformer_options": options})
        else:  # Not every transformer runs such wrappers.
            entered = Interceptor(module, CALL, partial(_run_transformer, node, base_model, module, args[0].device))
    with entered:
        return call()


def _run_transformer(
    node: NodeState, base_model: BaseModel, module: nn.Module, device: torch.device, /, *args: object, **kwargs: Any
) -> object:
    call = partial(module, *args, **kwargs)
    with node.error_boundary():
        dtype, has_patches = base_model.manual_cast_dtype or base_model.get_dtype(), _has_patches(kwargs)
        call = partial(
            call_by_blocks, node, module, base_model.current_patcher, dtype, device, args, kwargs, has_patches
        )
    return call()


def _has_patches(keywords: Options) -> bool:
    """Whether the model is handed another node's code, or has wrappers of other nodes."""
    options = keywords.get("transformer_options", {})
    others = [value for name, value in options.items() if name not in ("wrappers", "callbacks")]
    return any(options.get("wrappers", {}).get(WrappersMP.DIFFUSION_MODEL, {}).values()) or any(
        map(callable, leaves_of(others))
    )
