"""The blocks of a Stable Diffusion UNet, written over a `Toolkit`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..ops.attention import Attention
from .layers import Conv, GroupNorm, LayerNorm, Linear, per_token, with_bias_apart
from .packs import Pack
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
        if not self._pack.is_joined or not self.enabled:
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
        kit.ops.shapes.group_sizes.update(norm.shape[0] // norm.groups for norm in norms)

    def __call__(self, image: Tensor, shift: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """`shift` is the projected timestep embedding."""
        kit = self.kit
        image = kit.arrange(image)
        hidden = kit.without_bias(self.conv1, kit.arrange(kit.group_norm(self.norm1, image, silu=True)))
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
    """Self-attention, cross-attention and a GEGLU feed-forward."""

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
        kit.ops.shapes.transformers.add((self.norm.shape[0], own.heads))

    def __call__(self, tokens: Tensor, key: Tensor, value: Tensor) -> Tensor:  # type: ignore[override]
        """`key` and `value` are the projected context."""
        cross = self.cross

        def attend(normed: Tensor) -> Tensor:
            return self.attend(cross.query.forward(normed), key, value, cross.heads)

        tokens = self.kit.add_branch(self.attend_to_self(tokens), cross.norm, attend, cross.output)
        return self.feed_forward(tokens)

    def attend_to_self(self, tokens: Tensor) -> Tensor:
        def attend(normed: Tensor) -> Tensor:
            query, key, value = self.qkv(normed)
            return self.attend(query, key, value, self.own.heads)

        return self.kit.add_branch(tokens, self.own.norm, attend, self.own.output)

    def feed_forward(self, tokens: Tensor) -> Tensor:
        def gate(normed: Tensor) -> Tensor:
            if not self.widen.is_dense:
                return self.kit.ops.geglu(self.widen.forward(normed), None)
            return self.kit.ops.linear_geglu(normed, self.widen.weight, self.widen.bias)

        return self.kit.add_branch(tokens, self.norm, gate, self.narrow)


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

    def to_image(self, tokens: Tensor, image: Tensor) -> Tensor:
        projected, bias = with_bias_apart(self.project_out, tokens)
        total = self.kit.ops.bias_residual(projected.unflatten(1, image.shape[2:]), bias, as_pixels(image))
        return self.kit.arrange(as_image(total))
