"""Puts our blocks into twins of diffusers' UNet, VAE and transformers. The outer forwards stay its own."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..modeling.blocks import AttentionLayers, ResidualBlock, TokenBridge, TransformerBlock
from ..modeling.repeated_blocks import BlockArguments, WholeBlock, repeated_blocks
from ..modeling.toolkit import Toolkit
from ..ops.attention import Attention, flash_first_attention
from ..ops.kernels import reference
from ..utils.outcome import Unsupported

_PLAIN_PROCESSORS = ("AttnProcessor", "AttnProcessor2_0", "FusedAttnProcessor2_0", "XFormersAttnProcessor")
_MORE_THAN_ANY_SIDE = 30


def rewrite_unet(twin: Any, kit: Toolkit) -> None:
    if _kind(twin) == "UNet2DModel":
        _require_diffusers_processors(twin)
        _give_a_type(twin, kit)
        _rewrite_convolutions(twin, kit)
        return
    if _kind(twin) != "UNet2DConditionModel":
        raise Unsupported(f"only UNet2DConditionModel and UNet2DModel are sped up, and this is a {_kind(twin)}")
    usual = flash_first_attention if kit.buffers.device.type == "cuda" else reference.attention
    attend = kit.ops.attention(usual, "flash", True)
    for module in list(twin.modules()):
        if _kind(module) == "Transformer2DModel":
            _rewrite_transformer(module, kit, attend)
    # Makes the forward name each upsampled size, as it does for odd sizes, so that one export serves all.
    twin.num_upsamplers = _MORE_THAN_ANY_SIDE
    _rewrite_convolutions(twin, kit)


def rewrite_vae(twin: Any, kit: Toolkit) -> None:
    if _kind(twin) not in ("Encoder", "Decoder"):
        raise Unsupported(f"only the SD, SDXL and Flux kinds of image VAE gain; this one has a {_kind(twin)}")
    _require_diffusers_processors(twin)
    if hasattr(twin, "up_blocks"):  # Older releases ask these blocks for their type.
        _give_a_type(twin.up_blocks, kit)
    _rewrite_convolutions(twin, kit)


def _give_a_type(module: nn.Module, kit: Toolkit) -> None:
    """diffusers reads a module's type from its first parameter, and a twin has none."""
    sample = nn.Parameter(torch.empty(0, dtype=kit.buffers.dtype), requires_grad=False)
    vars(module)["_parameters"] = {"sample": sample}


def _rewrite_convolutions(twin: Any, kit: Toolkit) -> None:
    for module in list(twin.modules()):
        if _kind(module) == "ResnetBlock2D" and _is_usual_residual(module):
            norms, convs = (module.norm1, module.norm2), (module.conv1, module.conv2)
            block = ResidualBlock(kit, norms, convs, module.conv_shortcut)
            module.forward = partial(_residual, block, module.time_emb_proj)
    if _kind(twin.conv_norm_out) == "GroupNorm":
        twin.conv_norm_out.forward = lambda image, norm=twin.conv_norm_out: kit.group_norm(norm, kit.arrange(image))


def _is_usual_residual(block: Any) -> bool:
    unusual = block.up or block.down or block.skip_time_act or block.output_scale_factor != 1
    return not unusual and block.time_embedding_norm in ("default", "group") and type(block.nonlinearity) is nn.SiLU


def _residual(block: ResidualBlock, projection: Any, image: Tensor, temb: Tensor | None = None) -> Any:
    return block.compiled(image, None if projection is None else projection.forward(F.silu(temb)))  # type: ignore[arg-type]


def _rewrite_transformer(module: Any, kit: Toolkit, attend: Attention) -> None:
    bridge = TokenBridge(kit, module.norm, module.proj_in, module.proj_out)
    blocks = [_transformer_block(each, kit, attend) for each in module.transformer_blocks]

    def forward(image: Tensor, encoder_hidden_states: Tensor, **_: Any) -> tuple[Tensor]:
        image = kit.arrange(image)
        tokens = bridge.to_tokens(image)
        for block in blocks:
            context = (layer.forward(encoder_hidden_states) for layer in (block.cross.key, block.cross.value))
            tokens = block.compiled(tokens, *context)
        return (bridge.to_image(tokens, image),)

    module.forward = forward


def _transformer_block(block: Any, kit: Toolkit, attend: Attention) -> TransformerBlock:
    widen, _, narrow, *_ = block.ff.net
    unusual = block.norm_type != "layer_norm" or block.only_cross_attention or block.pos_embed is not None
    if unusual or block.attn2 is None or not block.attn2.is_cross_attention or _kind(widen) != "GEGLU":
        raise Unsupported("the model has a kind of transformer block that cannot be sped up")
    own, cross = _attention_layers(block.norm1, block.attn1), _attention_layers(block.norm2, block.attn2)
    return TransformerBlock(kit, attend, own, cross, (block.norm3, widen.proj, narrow))


def _attention_layers(norm: Any, attention: Any) -> AttentionLayers:
    processor = type(attention.processor)
    if processor.__name__ not in _PLAIN_PROCESSORS or not processor.__module__.startswith("diffusers."):
        raise Unsupported(f"the model has an attention processor of its own ({processor.__name__})")
    if any(getattr(attention, name, None) is not None for name in ("norm_q", "norm_k", "norm_cross", "group_norm")):
        raise Unsupported("the model has a kind of attention that cannot be sped up")
    return AttentionLayers(norm, attention.to_q, attention.to_k, attention.to_v, attention.to_out[0], attention.heads)


def _require_diffusers_processors(twin: nn.Module) -> None:
    for module in twin.modules():
        # It may keep state or count its calls, which a self-check would upset and a graph would freeze.
        processor = getattr(module, "processor", None)
        if processor is not None and not type(processor).__module__.startswith("diffusers.models."):
            raise Unsupported(f"the model has an attention processor of its own ({_kind(processor)})")


def rewrite_transformer(twin: Any, kit: Toolkit) -> None:
    _require_diffusers_processors(twin)
    for path, kind in repeated_blocks(twin).items():
        module = twin.get_submodule(path)
        vars(module)["forward"] = partial(_whole, WholeBlock(kit, (module.__class__, kind), module))
    if not kit.blocks:
        raise Unsupported(f"this kind of model ({_kind(twin)}) has no repeated blocks to compile")


def _whole(block: WholeBlock, /, *args: Any, **kwargs: Any) -> Any:
    return block.compiled(BlockArguments(args, kwargs))


def _kind(module: Any) -> str:
    """Only diffusers' classes and ours get this far, so a name is enough, and diffusers need not be imported."""
    return type(module).__name__
