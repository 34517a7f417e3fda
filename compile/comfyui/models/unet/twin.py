"""Puts our blocks into a twin of ComfyUI's UNet. Its top-level forward stays the host's own."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from comfy.ldm.modules import attention
from comfy.ldm.modules.diffusionmodules import openaimodel
from torch import Tensor, nn

from ....modeling.blocks import AttentionLayers, ResidualBlock, SharedProjection, TokenBridge, TransformerBlock
from ....modeling.copying import with_globals
from ....modeling.layers import Conv
from ....modeling.pieces import Pieces
from ....modeling.toolkit import Toolkit, as_image, as_pixels
from ....modeling.upsample import FoldedUpsample
from ....ops.attention import Attention
from ....utils.scoped import attributes
from ... import attention as attention_policy
from ...compat.unknown_modules import has_only, leave_to_the_host, take_over
from ...protocols import Options
from ...twin import Architecture
from .patches import BLOCK_PATCHES, KNOWN_PATCHES, PatchedBlock, Stream

_RESIDUAL_LAYERS = ("in_layers.0", "in_layers.2", "emb_layers.1", "out_layers.0", "out_layers.3", "skip_connection")
_TRANSFORMER_LAYERS = (
    *(f"attn{number}.{name}" for number in (1, 2) for name in ("to_q", "to_k", "to_v", "to_out.0")),
    *("norm1", "norm2", "norm3", "ff.net.0.proj", "ff.net.2"),
)
_WITHOUT_PATCHES = (openaimodel.ResBlock, openaimodel.Upsample, openaimodel.Downsample, Conv)


class _Handover(nn.Module):
    """Ends each stage. Block patches expect the host's memory layout, and get it here."""

    contiguous = False

    def forward(self, image: Tensor) -> Tensor:
        return image.contiguous() if self.contiguous else image


class _TorchWithJoinsAsPieces:
    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces

    def __getattr__(self, name: str) -> object:
        return getattr(torch, name)

    def cat(self, tensors: list[Tensor], dim: int = 0) -> Tensor:
        return self._pieces.run(partial(torch.cat, dim=dim), tensors)


class UNetTwin:
    def __init__(self, module: Any, kit: Toolkit) -> None:
        self.module = module
        self.attributes_read: set[str] = set()
        self._kit = kit
        self._timesteps = SharedProjection(F.silu)
        self._contexts = SharedProjection()
        self._handover = _Handover()
        self._patched = self._has_unknown_option = False
        self._pieces = Pieces()
        self._latent_shape = torch.Size()
        self._attentions: dict[object, Attention] = {}
        self._precisions: dict[TransformerBlock, object] = {}
        for child in list(module.modules()):
            if type(child) is openaimodel.ResBlock:
                self._rewrite_residual(child)
            elif type(child) is attention.SpatialTransformer:
                self._rewrite_transformer(child)
            elif type(child) is openaimodel.Upsample:
                if child.use_conv and has_only(kit, child, "conv") and FoldedUpsample.suits(kit, child.conv):
                    take_over(kit, child, FoldedUpsample(kit, child.conv, child.forward))
            elif isinstance(child, openaimodel.TimestepEmbedSequential):
                child.append(self._handover)
        if hasattr(module, "out") and has_only(kit, module.out, "0", "2") and type(module.out[1]) is nn.SiLU:
            norm, _, conv = module.out
            module.out.forward = lambda image: conv(kit.group_norm(norm, image, silu=True)).contiguous()
        stages = [each for each in module.modules() if isinstance(each, openaimodel.TimestepEmbedSequential)]
        outer = [getattr(module, name, None) for name in ("time_embed", "label_emb", "out")]
        for child in filter(None, (*outer, self._handover)):
            self._make_a_piece(child)
        halvings = 0
        for child in (child for stage in stages for child in stage if isinstance(child, _WITHOUT_PATCHES)):
            self._make_a_piece(child, halvings)
            halvings += isinstance(child, openaimodel.Downsample) - isinstance(child, openaimodel.Upsample)
        self._timesteps.pack(kit, kit.fusions.packed_timestep)
        self._contexts.pack(kit, kit.fusions.packed_qkv)

    def note_attribute_reads(self) -> None:
        """From now on `attributes_read` has the name of each attribute that is read of the outermost module."""
        kind, read = type(self.module), self.attributes_read

        def get_attribute(module: nn.Module, name: str) -> object:
            read.add(name)
            return object.__getattribute__(module, name)

        self.module.__class__ = type(kind.__name__, (kind,), {"__getattribute__": get_attribute})

    def forward(self, **inputs: object) -> object:
        """The host's own, within `one_forward`. Between patches, each join of a skip connection is a piece too."""
        if not self._patched:
            return self.module._forward(**inputs)
        self._latent_shape = cast(Tensor, inputs["x"]).shape
        return with_globals(self.module._forward, th=_TorchWithJoinsAsPieces(self._pieces))(**inputs)

    def plain_options(self) -> Options:
        """The `transformer_options` of a forward that no other node has patched."""
        kit = self._kit
        return {"patches": {"output_block_patch": [_join]}} if kit.channels_last and kit.fusions.skip_concat else {}

    @contextmanager
    def one_forward(self, pieces: Pieces, patches: Collection[str] = ()) -> Iterator[Any]:
        """Yields the module, ready for a forward with the named kinds of patch."""
        self._patched = bool(patches)
        self._has_unknown_option = not KNOWN_PATCHES.issuperset(patches)
        self._handover.contiguous = self._has_unknown_option or not BLOCK_PATCHES.isdisjoint(patches)
        # These patches are handed the shared inputs, and may change them in place.
        shared = not self._has_unknown_option and not any(
            name in patches for name in ("attn2_patch", "middle_block_after_patch")
        )
        self._timesteps.enabled = self._contexts.enabled = shared
        try:
            with attributes(self, _pieces=pieces):
                yield self.module
        finally:
            self._timesteps.forget()
            self._contexts.forget()

    @contextmanager
    def on_the_hosts_attention(self) -> Iterator[None]:
        with ExitStack() as scope:
            for block, precision in self._precisions.items():
                scope.enter_context(attributes(block, attend=partial(attention_policy.plain_attention, precision)))
            yield

    def _make_a_piece(self, module: nn.Module, halvings: int | None = None) -> None:
        """For a module in which no patch runs. If that module fails, it can be run again.

        `halvings` says how often the UNet has halved the latent, if the module's input is an image.
        """
        forward = module.forward

        def as_a_piece(tensor: Tensor, /, *args: object, **kwargs: object) -> object:
            if self._patched and halvings is not None and self._is_enlarged(tensor, halvings):
                self._pieces.note_added_work()
            return self._pieces.run(lambda _: forward(tensor, *args, **kwargs), None)

        vars(module)["forward"] = as_a_piece

    def _is_enlarged(self, image: Tensor, halvings: int) -> bool:
        batch, _, height, width = self._latent_shape
        usual_pixels = batch * math.ceil(height / 2**halvings) * math.ceil(width / 2**halvings)
        return image.numel() > usual_pixels * image.shape[1]

    def _rewrite_residual(self, host: openaimodel.ResBlock) -> None:
        if host.updown or host.use_scale_shift_norm or host.skip_t_emb or host.exchange_temb_dims:
            return
        if not has_only(self._kit, host, *_RESIDUAL_LAYERS):
            return
        skip = host.skip_connection if isinstance(host.skip_connection, Conv) else None
        norms, convs = (host.in_layers[0], host.out_layers[0]), (host.in_layers[2], host.out_layers[3])
        block = ResidualBlock(self._kit, norms, convs, skip)
        index = self._timesteps.add(host.emb_layers[1])
        take_over(self._kit, host, lambda x, emb: block.compiled(x, self._timesteps(emb, index)))

    def _rewrite_transformer(self, host: attention.SpatialTransformer) -> None:
        if not has_only(self._kit, host, "norm", "proj_in", "proj_out", "transformer_blocks."):
            return
        bridge = TokenBridge(self._kit, host.norm, host.proj_in, host.proj_out)
        stages: list[Any] = [
            (
                self._transformer_block(each),
                each.attn_precision,
                *map(self._contexts.add, (each.attn2.to_k, each.attn2.to_v)),
            )
            if _is_usual(self._kit, each)
            else (each, None, None, None)
            for each in host.transformer_blocks
        ]

        def forward(x: Tensor, context: Tensor, transformer_options: Options) -> Any:
            image, options = x, transformer_options
            if self._has_unknown_option:
                return type(host).forward(host, image, context, options)
            if self._patched:
                options["activations_shape"] = list(image.shape)
            run = self._pieces.run
            image = run(self._kit.arrange, image)
            stream = Stream(run(bridge.to_tokens, image))
            for index, (block, precision, key, value) in enumerate(stages):
                projected = partial(self._projected, context, key, value)
                if self._patched:
                    options["block_index"] = index
                if not isinstance(block, TransformerBlock):
                    stream = Stream(block(run(Stream.finish, stream), context=context, transformer_options=options))
                elif self._patched and (call := PatchedBlock(block, precision, options, self._pieces)).is_touched():
                    stream = call.up_to_feed_forward(stream, context, projected)
                else:
                    stream = Stream(run(partial(_whole_block, block, projected), stream))
            return run(lambda last: bridge.to_image(last.finish(), image), stream)

        take_over(self._kit, host, forward)

    def _projected(self, context: Tensor, key: int, value: int) -> tuple[Tensor, Tensor]:
        return self._contexts(context, key), self._contexts(context, value)

    def _transformer_block(self, host: attention.BasicTransformerBlock) -> TransformerBlock:
        precision = host.attn_precision
        if precision not in self._attentions:
            self._attentions[precision] = attention_policy.attention_for(self._kit.ops, precision)
        own, cross = (
            AttentionLayers(norm, part.to_q, part.to_k, part.to_v, part.to_out[0], part.heads)
            for norm, part in ((host.norm1, host.attn1), (host.norm2, host.attn2))
        )
        feed_forward = (host.norm3, host.ff.net[0].proj, host.ff.net[2])
        block = TransformerBlock(self._kit, self._attentions[precision], own, cross, feed_forward)
        self._precisions[block] = precision
        return block


def _whole_block(block: TransformerBlock, projected: Callable[[], tuple[Tensor, Tensor]], stream: Stream) -> Tensor:
    tokens: Tensor = block.compiled(stream.finish(), *projected())
    return tokens


def _join(image: Tensor, skip: Tensor, _: Options) -> tuple[Tensor, None]:
    """torch joins along the last axis three times as fast as along the channels of a channels_last image."""
    return as_image(torch.cat((as_pixels(image), as_pixels(skip)), dim=-1)), None


def _is_usual(kit: Toolkit, block: attention.BasicTransformerBlock) -> bool:
    if type(block) is not attention.BasicTransformerBlock or not has_only(kit, block, *_TRANSFORMER_LAYERS):
        return False
    unusual = block.disable_self_attn or block.switch_temporal_ca_to_sa or not block.is_res or block.attn2 is None
    if unusual := unusual or not isinstance(block.ff.net[0], attention.GEGLU):
        leave_to_the_host(kit, block)
    return not unusual


ARCHITECTURE = Architecture(
    classes=(
        openaimodel.UNetModel,
        openaimodel.TimestepEmbedSequential,
        openaimodel.ResBlock,
        openaimodel.Upsample,
        openaimodel.Downsample,
        attention.SpatialTransformer,
        attention.BasicTransformerBlock,
        attention.CrossAttention,
        attention.FeedForward,
        attention.GEGLU,
    ),
    rewrite=UNetTwin,
    takes_quantised=True,
    pages=True,
    allows_unknown_modules=True,
)
