"""Turns a call of ComfyUI's UNet into a `Call`."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from comfy.ldm.modules import attention
from comfy.ldm.modules.diffusionmodules import openaimodel
from torch import Tensor

from ....runtime.call import Call, Patches
from ....utils.mirror import Mirrored, mirrored
from ....utils.nested import fresh_containers, leaves_of
from ....utils.outcome import Cause, Unsupported
from ...attention import why_attention_cannot_replay
from ...weights.gguf import without_gguf_types
from .patches import KNOWN_PATCHES, OVERRIDE
from .twin import UNET, UNetTwin

_KNOWN_OPTIONS = {
    *("patches", "patches_replace", OVERRIDE, "block", "block_index", "transformer_index"),
    *("original_shape", "activations_shape", "n_heads", "dim_head", "attn_precision"),
}


def is_unet(module: Any) -> bool:
    return type(module) is openaimodel.UNetModel


def unet_call(base_model: Any, module: Any, fall_back: Callable[[], Any], *args: Any, **kwargs: Any) -> Call:
    """`args` and `kwargs` are those of a DIFFUSION_MODEL wrapper. Raises `Unsupported`."""
    names = _argument_names(type(module)._forward)
    if len(args) > len(names):
        raise Unsupported("this ComfyUI calls the UNet in a new way; update Quickstep")
    inputs = {**dict(zip(names, args, strict=False)), **kwargs}
    options = inputs.pop("transformer_options", {})
    inputs = without_gguf_types(inputs)
    image, context = inputs["x"], inputs.get("context")
    if type(context) is not Tensor or type(image) is not Tensor or image.ndim != 4:
        raise Unsupported("the model is called without the usual image and prompt")
    patches = patches_in(options)
    options["original_shape"] = list(image.shape)  # As the host's forward leaves it for the wrappers around it.

    def with_patches(twin: UNetTwin, fresh: dict[str, Any]) -> Any:
        with twin.one_forward(patches) as twin_module, _sigmas_without_waits(options):
            return twin_module._forward(**fresh, transformer_options=options)

    return Call(
        module=module,
        part=UNET,
        patcher=base_model.current_patcher,
        dtype=image.dtype,
        device=image.device,
        working_bytes=base_model.memory_required(image.shape),
        inputs=fresh_containers(inputs),
        on_plain=lambda fresh: without_gguf_types(module._forward(**fresh, transformer_options={})),
        on_twin=_without_patches,
        fall_back=fall_back,
        patches=Patches(patches, with_patches) if patches else None,
        why_no_graph=why_attention_cannot_replay(),
    )


@contextmanager
def _sigmas_without_waits(options: dict[str, Any]) -> Iterator[None]:
    """A patch such as IPAdapter's reads the sigma in every block, which would leave the GPU idle each time."""
    sigmas = options.get("sigmas")
    if type(sigmas) is Tensor:
        options["sigmas"] = mirrored(sigmas)
    try:
        yield
    finally:
        if isinstance(options.get("sigmas"), Mirrored):
            options["sigmas"] = sigmas


@functools.lru_cache(maxsize=8)
def _argument_names(forward: Any) -> list[str]:
    return inspect.getfullargspec(forward).args[1:]


def _without_patches(twin: UNetTwin, inputs: dict[str, Any]) -> Any:
    with twin.one_forward() as module:
        return module._forward(**inputs, transformer_options=twin.plain_options())


def patches_in(options: dict[str, Any]) -> list[str]:
    patches = [name for name, each in options.get("patches", {}).items() if each]
    replaced = [name for name, each in options.get("patches_replace", {}).items() if each]
    unknown = [name for name in options if name in _words_the_host_reads() and name not in _KNOWN_OPTIONS]
    # Unknown code may be handed the twin's layers, which are not of the classes that it expects.
    with_code = (name for name in unknown if any(map(callable, leaves_of(options[name]))))
    if strange := [*(name for name in patches + replaced if name not in KNOWN_PATCHES), *with_code]:
        raise Unsupported(f"a node added {strange[0]}, which only ComfyUI's own code can run", Cause.FOREIGN_CODE)
    return patches + replaced + [OVERRIDE] * (OVERRIDE in options) + unknown


@functools.cache
def _words_the_host_reads() -> frozenset[str]:
    """Every text in the code that we replace or replay. A newer host's new options are among them."""
    functions: tuple[Any, ...] = (
        openaimodel.UNetModel._forward,
        openaimodel.forward_timestep_embed,
        attention.attention_pytorch,
        *(
            getattr(each, "forward", None)
            for home in (attention, openaimodel)
            for each in vars(home).values()
            if isinstance(each, type)
        ),
    )
    codes = [function.__code__ for function in functions if hasattr(function, "__code__")]
    return frozenset(word for code in codes for word in code.co_consts if isinstance(word, str))
