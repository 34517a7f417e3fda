"""Describes a call of the encoder or the decoder of an image VAE, and puts our blocks into its twin."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from comfy.ldm.modules.diffusionmodules import model as host
from torch import Tensor, nn

from ....modeling.blocks import ResidualBlock
from ....modeling.pieces import Pieces
from ....modeling.toolkit import Toolkit
from ....modeling.upsample import FoldedUpsample
from ....runtime.call import Call, Twin
from ...compat.unknown_modules import has_only, take_over
from ...protocols import Patcher
from ...twin import Architecture

_RESIDUAL_LAYERS = ("norm1", "conv1", "norm2", "conv2", "conv_shortcut", "nin_shortcut", "temb_proj")
_DIM_PICTURE = 0.1
"""Mid-grey is zero, beside which any rounding would look like a fault."""
_FULL_SIZE_ACTIVATIONS = {"encode": 3, "decode": 5}
"""How many tensors of the picture's size and the narrowest level's width are alive at the peak."""


@dataclass(frozen=True, kw_only=True)
class ImageCall(Call[nn.Module, Tensor]):
    runs_at_each_step = False

    @classmethod
    def describe(cls, module: nn.Module, patcher: Patcher, task: str, image: Tensor) -> "ImageCall":
        """`task` is "encode" or "decode", and `module` is that half of the VAE."""
        return cls(
            module=module,
            patcher=patcher,
            dtype=image.dtype,
            device=image.device,
            working_bytes=_working_bytes(module, task, image) if isinstance(module, host.Encoder | host.Decoder) else 0,
            inputs=image,
            least_magnitude=_DIM_PICTURE if task == "decode" else 0.0,
        )

    def build_twin(self, kit: Toolkit) -> Twin[nn.Module]:
        return _ARCHITECTURE.build_twin(self.module, kit)

    def run_twin(self, model: nn.Module, inputs: Tensor, pieces: Pieces) -> object:
        return model(inputs).contiguous()

    def run_reference(self, inputs: Tensor) -> object:
        return self.module.forward(inputs)

    def run_host(self) -> object:
        return self.module(self.inputs)


def _working_bytes(module: Any, task: str, image: Tensor) -> int:
    """A later host decodes some VAEs in strips, and then makes less room than our whole pictures need."""
    scale = 4 ** (module.num_resolutions - 1) if task == "decode" else 1
    pixels = len(image) * image.shape[2] * image.shape[3] * scale
    return int(pixels * module.ch * _FULL_SIZE_ACTIVATIONS[task] * image.itemsize)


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


_ARCHITECTURE: Architecture[nn.Module] = Architecture(
    (host.Encoder, host.Decoder, host.ResnetBlock, host.AttnBlock, host.Upsample, host.Downsample),
    _rewrite,
    allows_unknown_modules=True,
)
