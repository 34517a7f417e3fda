"""Attaches Quickstep to a MODEL, through keyed wrappers on a clone of its patcher."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from comfy.conds import CONDCrossAttn, CONDRegular
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch import Tensor, nn

from ...config.settings import Settings
from ...ops.preload import preload
from ...runtime.run import NodeState, Run
from ...status.status import Forecast
from ...utils.outcome import Cause, Reason, Unsupported
from ...utils.stack import on_a_roomy_stack
from ..host import make_call
from ..twin import require_plain_layers
from ..ui.forecast import forecast
from .controlnet import compiled_links, drop_endless_range
from .transformer import call_transformer, transformer_obstacle, why_never_fast
from .unet import is_unet, patches_in, unet_call

KEY = "quickstep"
_OTHER_COMPILERS_KEY = "torch.compile"
_OPTIONS_POSITION = 5
_PROMPT = "c_crossattn"
_MOST_PROMPT_BYTES = 32 * 1024**2  # Training passes every caption of its data set.


def compile_model(model: Any, node: NodeState) -> Any:
    """A clone of `model` that runs through Quickstep. It replaces an earlier Compile node's work."""
    if model.load_device.type == "cuda":
        preload(inductor=node.settings.wants_inductor or not is_unet(getattr(model.model, "diffusion_model", None)))
    node.status.unit = "step"
    node.expect(_forecast(model, node.settings))
    clone = plain_model(model)
    clone.set_attachments(KEY, node)
    clone.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, partial(_sample, node))
    clone.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, KEY, partial(_without_waits, node))
    clone.add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, partial(_apply_model, node))
    return clone


def plain_model(model: Any) -> Any:
    """A clone of `model` with our compilation taken off, and its LoRAs and patches kept."""
    clone = model.clone()
    clone.remove_attachments(KEY)
    for kind in (WrappersMP.OUTER_SAMPLE, WrappersMP.SAMPLER_SAMPLE, WrappersMP.APPLY_MODEL):
        clone.remove_wrappers_with_key(kind, KEY)
    return clone


def node_state_of(model: Any) -> NodeState | None:
    node: NodeState | None = model.get_attachment(KEY)
    return node


def _forecast(model: Any, settings: Settings) -> Forecast:
    module: Any = getattr(model.model, "diffusion_model", None)
    device = model.load_device
    try:
        if reason := _other_runner(module, model.wrappers):
            raise Unsupported(*reason)
        if is_unet(module):
            require_plain_layers(module)
            patches_in(model.model_options.get("transformer_options", {}))
        elif reason := why_never_fast(settings, module, device):
            raise Unsupported(*reason)
    except Unsupported as obstacle:
        return Forecast(False, obstacle.reason.words)
    return forecast(settings, device, module, by_blocks=not is_unet(module))


def _other_runner(module: Any, wrappers: Any) -> Reason | None:
    if not isinstance(module, nn.Module):
        return Reason(f"the model is a {type(module).__name__}, which runs in its own way", Cause.FOREIGN_CODE)
    if wrappers.get(WrappersMP.APPLY_MODEL, {}).get(_OTHER_COMPILERS_KEY) or hasattr(module, "_orig_mod"):
        return Reason("another compile node is in charge; keep only one", Cause.FOREIGN_CODE)
    return None


def _sample(node: NodeState, executor: Any, *args: Any, **kwargs: Any) -> Any:
    node.status.begin()
    try:
        with Run() as run, node.within(run):
            result = on_a_roomy_stack(partial(executor, *args, **kwargs))
        if not node.status.routes:
            node.stay_plain("another node runs the model in its own way", Cause.FOREIGN_CODE)
        node.status.reckon_gain(wait=True)
        return result
    finally:
        node.status.is_stopped |= not node.status.routes
        node.status.publish()


def _without_waits(node: NodeState, executor: Any, guider: Any, *args: Any, **kwargs: Any) -> Any:
    """Removes two usual reasons for the host to wait for the GPU at every step, so that Python can work ahead."""
    conds = [cond for each in guider.conds.values() for cond in each or ()]
    _upload_prompts([cond["model_conds"] for cond in conds if "model_conds" in cond], guider.model_patcher.load_device)
    with ExitStack() as joined:
        for control in (link for cond in conds for link in compiled_links(cond.get("control"))):
            drop_endless_range(control)
            if node.run is not None:  # Its weights then stay borrowed from step to step.
                joined.enter_context(control.control_model.quickstep.within(node.run))
        return executor(guider, *_counting_steps(node, args), **kwargs)


def _counting_steps(node: NodeState, args: Any) -> Any:
    """A sampler's arguments, with a callback that tells us of each step's end."""
    if (run := node.run) is None or len(args) < 3:
        return args
    sigmas, extras, callback, *rest = args
    run.steps_left = len(sigmas) - 1

    def after_a_step(index: int, *details: Any) -> Any:
        run.steps_left = len(sigmas) - 2 - index
        node.status.end_step()
        return None if callback is None else callback(index, *details)

    return sigmas, extras, after_a_step, *rest


def _upload_prompts(tables: list[dict[str, Any]], device: torch.device) -> None:
    """Once for the run, as under --gpu-only. `tables` are the run's own copies."""
    tables = [table for table in tables if _is_plain_prompt(table.get(_PROMPT))]
    if sum(table[_PROMPT].cond.nbytes for table in tables) <= _MOST_PROMPT_BYTES:
        for table in tables:
            table[_PROMPT] = type(table[_PROMPT])(table[_PROMPT].cond.to(device))


def _is_plain_prompt(prompt: Any) -> bool:
    return type(prompt) in (CONDRegular, CONDCrossAttn) and type(prompt.cond) is Tensor


def _apply_model(node: NodeState, executor: Any, *args: Any, **kwargs: Any) -> Any:
    base_model = executor.class_obj
    module = getattr(base_model, "diffusion_model", None)
    by_position = len(args) > _OPTIONS_POSITION
    options = args[_OPTIONS_POSITION] if by_position else kwargs.get("transformer_options", {})
    wrappers = options.get("wrappers", {})
    if node.run is None or base_model.current_patcher is None:
        node.stay_plain("the model is called outside a sampler")
    elif reason := _other_runner(module, wrappers):
        node.stay_plain(*reason)
    elif is_unet(module):
        # Ours is the innermost DIFFUSION_MODEL wrapper, so that other packs' wrappers stay outside graphs.
        innermost = [partial(_diffusion_model, node, base_model)]
        around_model = {**wrappers.get(WrappersMP.DIFFUSION_MODEL, {}), KEY: innermost}
        options = {**options, "wrappers": {**wrappers, WrappersMP.DIFFUSION_MODEL: around_model}}
        if by_position:
            return executor(*args[:_OPTIONS_POSITION], options, *args[_OPTIONS_POSITION + 1 :], **kwargs)
        return executor(*args, **{**kwargs, "transformer_options": options})
    elif reason := transformer_obstacle(node, base_model, args[0].device):
        node.stay_plain(*reason)
    else:
        return _apply_transformer(node, executor, args, kwargs, options)
    return executor(*args, **kwargs)


def _apply_transformer(node: NodeState, executor: Any, args: Any, kwargs: Any, options: Any) -> Any:
    """Not every transformer runs DIFFUSION_MODEL wrappers, so the rest of the call is made on a view."""

    def call(model: Any) -> Any:
        rest = WrapperExecutor.new_class_executor(model._apply_model, model, executor.wrappers, executor.idx + 1)
        return rest.execute(*args, **kwargs)

    inner = executor.wrappers[executor.idx + 1 :] or options.get("wrappers", {}).get(WrappersMP.DIFFUSION_MODEL)
    is_patched = inner or options.get("patches") or options.get("patches_replace")
    return call_transformer(node, executor.class_obj, call, args[0].device, repeatable=not is_patched)


def _diffusion_model(node: NodeState, base_model: Any, executor: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        if executor.idx + 1 < len(executor.wrappers) or not is_unet(executor.class_obj):
            raise Unsupported("another node wraps the model's forward on every step", Cause.FOREIGN_CODE)
        call = unet_call(base_model, executor.class_obj, partial(executor, *args, **kwargs), *args, **kwargs)
    except Unsupported as obstacle:
        node.stay_plain(*obstacle.reason)
    else:
        return make_call(call, node)
    return executor(*args, **kwargs)
