"""New children, keywords and fast paths in the blocks of a UNet, a VAE and Flux."""

import comfy.ops
import comfy.quant_ops
import torch
from comfy.ldm.modules import attention
from comfy.ldm.modules.diffusionmodules import model as autoencoder
from comfy.ldm.modules.diffusionmodules import openaimodel
from torch import nn

NO_OPTIONS = {}
usual = {kind: kind.forward for kind in (attention.CrossAttention, openaimodel.ResBlock, autoencoder.ResnetBlock)}


class AttentionChoice(nn.Module):
    """Holds the attention that a model's file has named, if it has."""

    def __init__(self, function=None):
        super().__init__()
        self.function = function


@attention.wrap_attn
def lossy_attention(*args, **kwargs):
    return -9 * attention.attention_pytorch(*args, **kwargs)


lossy_attention.__module__ = attention.__name__


class Gate(nn.Module):
    def __init__(self, norm=None, gain=None):
        super().__init__()
        self.norm, self.gain = norm, gain

    def forward(self, tokens):
        tokens = tokens if self.norm is None else self.norm(tokens)
        return tokens * (-9 if self.gain is None else self.gain.to(tokens))


def cross_attention(self, x, context=None, value=None, mask=None, transformer_options=NO_OPTIONS):
    chosen = getattr(getattr(self, "choice", None), "function", None)
    if chosen is None:
        result = usual[attention.CrossAttention](self, x, context, value, mask, transformer_options)
    else:
        source = x if context is None else context
        result = self.to_out(chosen(self.to_q(x), self.to_k(source), self.to_v(source), self.heads))
    result = result * transformer_options.get("attention_gain", 1)
    return self.gate(result) if hasattr(self, "gate") else result


def residual(self, x, emb, gain=None):
    return usual[openaimodel.ResBlock](self, x, emb) * (1 if gain is None else gain)


def stage(layers, x, emb, context=None, transformer_options=NO_OPTIONS, output_shape=None, **_):
    for layer in layers:
        if isinstance(layer, openaimodel.ResBlock):
            x = layer(x, emb, gain=getattr(layer, "gain", None))
        elif isinstance(layer, attention.SpatialTransformer):
            x = layer(x, context, transformer_options)
        else:
            x = layer(x)
    return x


def vae_block(self, x, temb=None, conv_carry_in=None, conv_carry_out=None, hidden=None):
    """Its own fast path loads the layers by itself, and works in memory that the decoder hands it."""
    if self.fused_norm:
        comfy.ops.uncast_bias_weight(self.conv1, *comfy.ops.cast_bias_weight(self.conv1, x, offloadable=True))
    return usual[autoencoder.ResnetBlock](self, x, temb)


def vae_decoder(self, z, **_):
    image = self.mid.block_2(self.mid.attn_1(self.mid.block_1(self.conv_in(z), None)), None)
    for level in reversed(self.up):
        for block in level.block:
            image = block(image, None, hidden=torch.empty_like(image) if self.fused_norm else None)
        image = level.upsample(image) if hasattr(level, "upsample") else image
    return self.conv_out(nn.functional.silu(self.norm_out(image)))


class Owned:
    """Hands a tensor over once."""

    __slots__ = ("tensor",)

    def __init__(self, tensor):
        self.tensor = tensor

    def take(self):
        tensor, self.tensor = self.tensor, None
        return tensor


def attend(query, key, value, heads, options, choice):
    if choice.function is not None and "optimized_attention_override" not in options:
        return choice.function(query.take(), key.take(), value.take(), heads, skip_reshape=True)
    owned = (query.take(), key.take(), value.take())
    return attention.optimized_attention(*owned, heads, skip_reshape=True, transformer_options=options)


def single_block(self, x, vec, pe, attn_mask=None, transformer_options=NO_OPTIONS, attention_of_the_block=None):
    """With kitchen's norm, attention inputs that are handed over, and a feed-forward in chunks."""
    mod, width = self.modulation(vec)[0], self.hidden_size
    modulate = getattr(comfy.quant_ops.ck, self.modulate)
    both = self.linear1(modulate(x, mod.scale, mod.shift, 1e-6))
    query, key, value = both[..., : 3 * width].unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
    owned = map(Owned, (*comfy.quant_ops.ck.apply_rope(*self.norm(query, key, value), pe), value))
    if attention_of_the_block is None:
        mixed = attend(*owned, self.num_heads, transformer_options, self.choice)
    else:
        mixed = attention_of_the_block(*owned, self.num_heads, choice=self.choice)
    joined = torch.cat((mixed, both[..., 3 * width :]), dim=-1)
    for rows, chunk in zip(x.chunk(2, dim=1), joined.chunk(2, dim=1), strict=True):
        rows.addcmul_(comfy.ops.linear_input_act(self.linear2, chunk, "gelu_tanh"), mod.gate)
    return x


def call_with_a_closure(block, inputs, cache, number):
    """The closure keeps the prompt's values from the first step, and uses them in the later ones."""

    def attention_of_the_block(query, key, value, heads, choice):
        assert choice is block.choice
        value.tensor[:, :, :20] = cache.setdefault(number, -20 * value.tensor[:, :, :20])
        return attend(query, key, value, heads, inputs["transformer_options"], choice)

    options = inputs["transformer_options"]
    return block(inputs["img"], inputs["vec"], inputs["pe"], None, options, attention_of_the_block)
