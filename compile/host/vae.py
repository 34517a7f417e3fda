"""Attaches Quickstep to a VAE, on a copy whose `encode` and `decode` reach our encoder and decoder."""

import copy
from functools import partial
from typing import Any

from comfy.ldm.models.autoencoder import AutoencodingEngine
from comfy.ldm.modules.diffusionmodules import model as host
from torch import Tensor

from ..blocks import ResidualBlock
from ..toolkit import Toolkit
from ..upsample import FoldedUpsample
from .call import Call
from .reloading import reload_as_usual, skip_idle_reloads
from .run import Compiled, Run
from .runner import make_call
from .twin import Family
from .views import real, view, with_forwards
from .wan_vae import is_wan_vae, wan_call

_HALVES = {"encode": "encoder", "decode": "decoder"}


def compile_vae(vae: Any, compiled: Compiled) -> Any:
    vae = plain_vae(vae)
    autoencoder = vae.first_stage_model
    wan = is_wan_vae(autoencoder)
    if not wan and (not isinstance(autoencoder, AutoencodingEngine) or vae.latent_dim != 2):
        kind = type(autoencoder).__name__
        compiled.stay_on_host(f"only the SD, SDXL and Flux kinds of image VAE and Wan's are sped up; this is a {kind}")
        return vae
    skip_idle_reloads(vae.patcher)
    methods = {
        name: partial(_wan_method if wan else _method, compiled, autoencoder, vae.patcher, name) for name in _HALVES
    }
    vae.first_stage_model = view(autoencoder, quickstep=compiled, **methods)
    return vae


def plain_vae(vae: Any) -> Any:
    """A copy of `vae` with our compilation taken off. It shares the weights."""
    plain = copy.copy(vae)
    plain.first_stage_model = real(vae.first_stage_model)
    if hasattr(vae, "patcher"):  # A checkpoint without a VAE gives one that has none.
        plain.patcher = vae.patcher.clone()
        reload_as_usual(plain.patcher)
    return plain


def _wan_method(compiled: Compiled, autoencoder: Any, patcher: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    compiled.begin_once_per_node()
    if kwargs or len(args) != 1 or getattr(args[0], "ndim", 0) != 5 or method in vars(autoencoder):
        compiled.stay_on_host("another node runs the VAE in its own way")
        return getattr(autoencoder, method)(*args, **kwargs)
    if compiled.settings.backend not in ("auto", "fused"):
        compiled.status.note(f"the {compiled.settings.backend} back end is for image VAEs, so fused runs")
    with Run() as run:
        return make_call(wan_call(autoencoder, patcher, method, args[0]), compiled, run)


def _method(compiled: Compiled, autoencoder: Any, patcher: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    compiled.begin_once_per_node()
    half = _HALVES[method]
    forward = partial(_forward, compiled, getattr(autoencoder, half), patcher)
    result = getattr(with_forwards(autoencoder, {half: forward}), method)(*args, **kwargs)
    if not compiled.status.calls:
        compiled.stay_on_host("another node runs the VAE in its own way")
    return result


def _forward(compiled: Compiled, module: Any, patcher: Any, image: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or image.ndim != 4:
        compiled.stay_on_host("the VAE is called with options that only its own code knows")
        return module.forward(image, *args, **kwargs)
    call = Call(
        module=module,
        family=_VAE,
        patcher=patcher,
        dtype=image.dtype,
        device=image.device,
        working_bytes=0,  # It needs less than the host's forward, which the host has made room for.
        inputs=image,
        on_host=module.forward,
        on_twin=lambda twin, image: twin(image).contiguous(),
        fall_back=partial(module.forward, image),
        graph_obstacle="",  # A graph would hold gigabytes, to save a call that the GPU bounds anyway.
    )
    with Run() as run:
        return make_call(call, compiled, run)


def _rewrite(twin: Any, kit: Toolkit) -> Any:
    for module in twin.modules():
        if isinstance(module, host.ResnetBlock):
            skip = getattr(module, "conv_shortcut", getattr(module, "nin_shortcut", None))
            block = ResidualBlock(kit, (module.norm1, module.norm2), (module.conv1, module.conv2), skip)
            module.forward = partial(_residual, block)
        elif isinstance(module, host.AttnBlock):
            module.norm.forward = partial(kit.group_norm, module.norm)
            module.optimized_attention = partial(_attention, kit, module.optimized_attention)
        elif _is_doubling(module) and FoldedUpsample.suits(kit, module.conv):
            module.forward = FoldedUpsample(kit, module.conv, module.forward)
    twin.norm_out.forward = partial(kit.group_norm, twin.norm_out)
    return twin


def _is_doubling(module: Any) -> bool:
    return isinstance(module, host.Upsample) and module.with_conv and module.scale_factor == 2


def _residual(block: ResidualBlock, image: Tensor, *_: Any) -> Any:
    return block.compiled(image)


def _attention(kit: Toolkit, attend: Any, *images: Tensor) -> Tensor:
    """The host's own, which slices its work when memory runs out, and expects the host's layout."""
    return kit.arrange(attend(*(image.contiguous() for image in images)))


_VAE = Family(
    classes=(host.Encoder, host.Decoder, host.ResnetBlock, host.AttnBlock, host.Upsample, host.Downsample),
    functions=((host, "nonlinearity"), (host, "conv_carry_causal_3d")),
    rewrite=_rewrite,
)
