"""Attaches Quickstep to a VAE, on a copy whose `encode` and `decode` reach our encoder and decoder."""

import copy
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from comfy.ldm.models.autoencoder import AutoencodingEngine
from comfy.ldm.modules.diffusionmodules import model as host
from comfy_execution.utils import get_executing_context
from torch import Tensor, nn

from ....config.settings import Settings
from ....modeling.blocks import ResidualBlock
from ....modeling.toolkit import Toolkit
from ....modeling.upsample import FoldedUpsample
from ....ops.preload import preload
from ....runtime.call import Call, Part
from ....runtime.run import NodeState, Run
from ....status.status import Forecast
from ....utils.outcome import Reason
from ...compat.unknown_modules import has_only, take_over
from ...host import RULES, make_call
from ...twin import Architecture
from ...ui.forecast import forecast
from ...views import real, view, with_methods
from ..transformer import call_by_blocks, why_never_fast, why_no_blocks_now
from .video import VideoKind, is_usual_call, video_call, video_kind

_HALVES = {"encode": "encoder", "decode": "decoder"}
_RESIDUAL_LAYERS = ("norm1", "conv1", "norm2", "conv2", "conv_shortcut", "nin_shortcut", "temb_proj")
_DIM_PICTURE = 0.1
"""Mid-grey is zero, beside which any rounding would look like a fault."""
_FULL_SIZE_ACTIVATIONS = {"encode": 3, "decode": 5}
"""How many tensors of the picture's size and the narrowest level's width are alive at the peak."""
_RUN_BY_ANOTHER = "another node runs the VAE in its own way"


def compile_vae(vae: Any, node: NodeState) -> Any:
    vae = plain_vae(vae)
    autoencoder = vae.first_stage_model
    axes = getattr(vae, "latent_dim", None)  # Another pack's wrapper may lack it.
    kind = video_kind(autoencoder, axes)
    if kind is None and (not isinstance(autoencoder, AutoencodingEngine) or axes != 2):
        known = "the SD, SDXL and Flux kinds of image VAE and the Wan, Hunyuan, LTX and H3 kinds of video VAE"
        node.stay_plain(f"only {known} are sped up; this is a {type(autoencoder).__name__}")
        return vae
    node.expect(_forecast(node.settings, kind, autoencoder, vae.patcher.load_device))
    methods = {name: partial(_method, node, kind, autoencoder, vae.patcher, name) for name in _HALVES}
    vae.first_stage_model = view(autoencoder, quickstep=node, **methods)
    return vae


def plain_vae(vae: Any) -> Any:
    """A copy of `vae` with our compilation taken off. It shares the weights."""
    plain = copy.copy(vae)
    plain.first_stage_model = real(vae.first_stage_model)
    if hasattr(vae, "patcher"):  # A checkpoint without a VAE gives one that has none.
        plain.patcher = vae.patcher.clone()
    return plain


def _forecast(settings: Settings, kind: VideoKind | None, autoencoder: Any, device: torch.device) -> Forecast:
    if kind is None or not kind.decodes_by_blocks:
        return forecast(settings, device, autoencoder, has_back_ends=kind is None)
    if reason := _quantised(autoencoder.decoder) or why_never_fast(settings, autoencoder.decoder, device):
        return Forecast(False, reason.words)
    if device.type == "cuda":
        preload(inductor=True)
    return forecast(settings, device, autoencoder.decoder, by_blocks=True)


def _method(
    node: NodeState, kind: VideoKind | None, autoencoder: Any, patcher: Any, task: str, *args: Any, **kwargs: Any
) -> Any:
    node.begin_for(get_executing_context())
    run = partial(_image, node) if kind is None else partial(_video, node, kind)
    if kind is not None and kind.runs_whole:
        return run(autoencoder, patcher, task, *args, **kwargs)
    forward = partial(run, getattr(autoencoder, _HALVES[task]), patcher, task)
    with ExitStack() as stack:
        if kind is not None and kind.decodes_by_blocks:  # It calls its halves tile by tile, a hundred times.
            stack.enter_context(node.within(stack.enter_context(Run())))
        result = getattr(with_methods(autoencoder, "forward", {_HALVES[task]: forward}), task)(*args, **kwargs)
    if not node.status.routes:
        node.stay_plain(_RUN_BY_ANOTHER)
    return result


def _video(node: NodeState, kind: VideoKind, module: Any, patcher: Any, task: str, *args: Any, **kwargs: Any) -> Any:
    usual = is_usual_call(kind, args, kwargs)
    if usual and task == "decode" and kind.decodes_by_blocks:
        return _by_blocks(node, module, patcher, args[0], kwargs)
    if not usual or (args[0].shape[2] == 1 and not kind.gains_on_one_frame):
        node.stay_plain("this VAE gains nothing on a single frame" if usual else _RUN_BY_ANOTHER)
        return getattr(module, kind.method(task))(*args, **kwargs)
    if node.settings.backend not in ("auto", "fused"):
        node.status.note(f"the {node.settings.backend} back end is for image VAEs, so fused runs")
    return make_call(video_call(kind, module, patcher, task, args[0], kwargs), node)


def _by_blocks(node: NodeState, decoder: Any, patcher: Any, latent: Tensor, options: dict[str, Any]) -> Any:
    def decode(model: Any) -> Any:
        return model.forward(latent, **options)

    if reason := _quantised(decoder) or why_no_blocks_now(node, decoder, latent.device):
        node.stay_plain(*reason)
        return decode(decoder)
    is_repeatable = not (patcher.object_patches or RULES.runs_other_code(decoder))
    return call_by_blocks(node, decoder, patcher, latent.dtype, latent.device, decode, is_repeatable)


def _quantised(decoder: nn.Module) -> Reason | None:
    """For such a decoder the host picks int8 attention, and folds the norms and residuals into its int8 layers."""
    is_quantised = any(hasattr(each, "_qdata") for each in decoder.parameters())
    return Reason("ComfyUI has its own fast path for a quantised decoder") if is_quantised else None


def _working_bytes(module: Any, task: str, image: Tensor) -> int:
    """A later host decodes some VAEs in strips, and then makes less room than our whole pictures need."""
    scale = 4 ** (module.num_resolutions - 1) if task == "decode" else 1
    pixels = len(image) * image.shape[2] * image.shape[3] * scale
    return int(pixels * module.ch * _FULL_SIZE_ACTIVATIONS[task] * image.itemsize)


def _image(node: NodeState, module: Any, patcher: Any, task: str, image: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or image.ndim != 4:
        node.stay_plain("the VAE is called with options that only its own code knows")
        return module.forward(image, *args, **kwargs)
    call = Call(
        module=module,
        part=_VAE,
        patcher=patcher,
        dtype=image.dtype,
        device=image.device,
        working_bytes=_working_bytes(module, task, image) if isinstance(module, host.Encoder | host.Decoder) else 0.0,
        inputs=image,
        on_plain=module.forward,
        on_twin=lambda twin, image: twin(image).contiguous(),
        fall_back=partial(module.forward, image),
        least_magnitude=_DIM_PICTURE if task == "decode" else 0.0,
    )
    return make_call(call, node)


def _rewrite(twin: Any, kit: Toolkit) -> Any:
    for module in twin.modules():
        if getattr(module, "fused_norm", False):  # A later host's own fast path, which loads the layers by itself.
            module.fused_norm = False
        if type(module) is host.ResnetBlock and has_only(kit, module, *_RESIDUAL_LAYERS):
            skip = getattr(module, "conv_shortcut", getattr(module, "nin_shortcut", None))
            block = ResidualBlock(kit, (module.norm1, module.norm2), (module.conv1, module.conv2), skip)
            take_over(kit, module, partial(_residual, block))
        elif type(module) is host.AttnBlock:
            module.norm.forward = partial(kit.group_norm, module.norm)
            module.optimized_attention = partial(_attention, kit, module.optimized_attention)
        elif _is_doubling(module) and has_only(kit, module, "conv") and FoldedUpsample.suits(kit, module.conv):
            take_over(kit, module, partial(_doubled, FoldedUpsample(kit, module.conv, module.forward)))
    twin.norm_out.forward = partial(kit.group_norm, twin.norm_out)
    return twin


def _is_doubling(module: Any) -> bool:
    return isinstance(module, host.Upsample) and module.with_conv and module.scale_factor == 2


def _residual(
    block: ResidualBlock, x: Tensor, temb: None = None, conv_carry_in: Any = None, conv_carry_out: Any = None
) -> Any:
    return block.compiled(x)


def _doubled(upsample: FoldedUpsample, x: Tensor, conv_carry_in: Any = None, conv_carry_out: Any = None) -> Tensor:
    return upsample(x)


def _attention(kit: Toolkit, attend: Any, *images: Tensor) -> Tensor:
    """The host's own, which slices its work when memory runs out, and expects the host's layout."""
    return kit.arrange(attend(*(image.contiguous() for image in images)))


# A graph would hold gigabytes.
_VAE = Part(
    Architecture(
        (host.Encoder, host.Decoder, host.ResnetBlock, host.AttnBlock, host.Upsample, host.Downsample),
        _rewrite,
        takes_news=True,
    ),
    functions=((host, "nonlinearity"), (host, "conv_carry_causal_3d")),
    replays=False,
)
