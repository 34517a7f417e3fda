"""The blocks of a Stable Diffusion UNet, written over a `Toolkit`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from .attention import Attention
from .buffers import Pack
from .layers import Conv, GroupNorm, LayerNorm, Linear, per_token
from .toolkit import Block, Toolkit, as_image, as_pixels


class SharedProjection:
    """Linear layers all over a model that read one input, run as one matmul for each forward."""

    def __init__(self, prepare: Callable[[Tensor], Tensor] = lambda source: source) -> None:
        self._prepare = prepare
        self._layers: list[Linear] = []
        self._pack = Pack([])
        self.enabled = True
        self.forget()

    def add(self, layer: Linear) -> int:
        """Returns the index to ask for."""
        self._layers.append(layer)
        return len(self._layers) - 1

    def pack(self, kit: Toolkit, wanted: bool) -> None:
        self._pack = kit.buffers.pack(self._layers, wanted)

    def forget(self) -> None:
        self._source: Tensor | None = None
        self._parts: Sequence[Tensor] = ()

    def __call__(self, source: Tensor, index: int) -> Tensor:
        if self._pack.joined is None or not self.enabled:
            return self._layers[index].forward(self._prepare(source))
        if source is not self._source:
            self._source, self._parts = source, self._pack(self._prepare(source))
        return self._parts[index]


class ResidualBlock(Block):
    def __init__(self, kit: Toolkit, norms: Sequence[GroupNorm], convs: Sequence[Conv], skip: Conv | None) -> None:
        super().__init__(kit, (convs[0].shape, skip and skip.shape))
        self.norm1, self.norm2 = norms
        self.conv1, self.conv2 = convs
        self.skip = skip

    def __call__(self, image: Tensor, shift: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """`shift` is the projected timestep embedding."""
        kit = self.kit
        image = kit.arrange(image)
        hidden = self.conv1.without_bias(kit.arrange(kit.group_norm(self.norm1, image, silu=True)))
        hidden = kit.group_norm(self.norm2, hidden, silu=True, conv_bias=self.conv1.bias, shift=shift)
        return kit.convolve(self.conv2, hidden, image if self.skip is None else kit.convolve(self.skip, image))


@dataclass(frozen=True)
class AttentionLayers:
    norm: LayerNorm
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    heads: int


class TransformerBlock(Block):
    """Self-attention, cross-attention and a GEGLU feed-forward.

    Tokens travel with an update that is still to be added, so that the next LayerNorm adds it.
    """

    def __init__(
        self,
        kit: Toolkit,
        attend: Attention,
        own: AttentionLayers,
        cross: AttentionLayers,
        feed_forward: tuple[LayerNorm, Linear, Linear],
    ) -> None:
        super().__init__(kit, (own.query.shape, own.heads))
        self.attend, self.own, self.cross = attend, own, cross
        self.norm, self.widen, self.narrow = feed_forward
        self.qkv = kit.buffers.pack((own.query, own.key, own.value), kit.fusions.packed_qkv)
        kit.backend.transformer_shapes.add((self.norm.shape[0], own.heads))

    def __call__(  # type: ignore[override]
        self, tokens: Tensor, update: Tensor | None, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`key` and `value` are the projected context."""
        tokens, normed = self.up_to_cross_attention(tokens, update)
        return self.feed_forward(tokens, self.attend_to_context(normed, key, value))

    def up_to_cross_attention(self, tokens: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
        tokens, normed = self.kit.layer_norm(self.own.norm, tokens, update)
        return self.kit.layer_norm(self.cross.norm, tokens, self.attend_to_self(normed))

    def attend_to_self(self, normed: Tensor) -> Tensor:
        query, key, value = self.qkv(normed)
        return self.own.output.forward(self.attend(query, key, value, self.own.heads))

    def attend_to_context(self, normed: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cross = self.cross
        return cross.output.forward(self.attend(cross.query.forward(normed), key, value, cross.heads))

    def feed_forward(self, tokens: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        tokens, normed = self.kit.layer_norm(self.norm, tokens, update)
        return tokens, self.narrow.forward(self.kit.backend.linear_geglu(normed, self.widen.weight, self.widen.bias))


@dataclass(frozen=True)
class TokenBridge:
    """The way from an image to the tokens of its transformer blocks, and back."""

    kit: Toolkit
    norm: GroupNorm
    project_in: Linear | Conv
    project_out: Linear | Conv

    def to_tokens(self, image: Tensor) -> Tensor:
        pixels = as_pixels(self.kit.group_norm(self.norm, image)).contiguous()
        return per_token(self.project_in, pixels.flatten(1, 2))

    def to_image(self, tokens: Tensor, update: Tensor, image: Tensor) -> Tensor:
        add = self.kit.backend.bias_residual
        pixels = per_token(self.project_out, add(tokens, None, update)).unflatten(1, image.shape[2:])
        return self.kit.arrange(as_image(add(pixels, None, as_pixels(image))))
