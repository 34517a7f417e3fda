"""Helpers that fold an activation into a linear layer, and attention whose inputs are handed over."""

import functools

import comfy.ops
import torch
import torch.nn.functional as F
from comfy.later_blocks import Owned
from comfy.ldm.modules import attention
from torch.multiprocessing.reductions import StorageWeakRef

_pinned_hosts = getattr(comfy.ops, "linear_input_act", None)


def activated(tokens, name):
    if name == "swiglu":
        gate, value = tokens.chunk(2, dim=-1)
        return F.silu(gate) * value
    return F.gelu(tokens, approximate="tanh")


def linear_input_act(linear, x, input_act):
    """For a weight that is not quantised it reads one of torch's switches, and may then load the weight itself."""
    if getattr(linear, "comfy_force_forward", False):
        return linear(activated(x, input_act))
    if hasattr(linear.weight, "_qdata") or not torch.backends.cuda.matmul.allow_fp16_accumulation:
        return _pinned_hosts(linear, x, input_act)
    weight, bias, loan = comfy.ops.cast_bias_weight(linear, x, offloadable=True)
    try:
        return F.linear(activated(x, input_act), weight, bias)
    finally:
        comfy.ops.uncast_bias_weight(linear, weight, bias, loan)


def taking_keywords(usual):
    """A linear layer's forward, which can first normalise its input, or multiply it by a gate."""

    def forward(self, tokens, input_act=None, act_up=None):
        if isinstance(input_act, torch.nn.Module):
            return usual(self, input_act(tokens))
        return usual(self, tokens if input_act is None else activated(torch.cat((tokens, act_up), -1), input_act))

    forward.__module__ = comfy.ops.__name__
    return forward


def normed_feed_forward(self, x):
    """For Krea 2, as Z-Image hands its norm to the layer."""
    return self.down(self.gate(x, input_act=self.norm), input_act="swiglu", act_up=self.up(x))


def with_containers(function):
    """An attention that takes its inputs in containers. An override gets them unpacked."""

    @functools.wraps(function)
    def wrapper(query, key, value, *args, **kwargs):
        override = kwargs.get("transformer_options", {}).get("optimized_attention_override")
        if override is None:
            return wrapper.container_function(query, key, value, *args, **kwargs)
        if hasattr(override, "container_function"):
            return override.container_function(query, key, value, *args, **kwargs)
        return override(function, query.take(), key.take(), value.take(), *args, **kwargs)

    return wrapper


@with_containers
def rounding_attention(query, key, value, heads, **options):
    return attention.attention_pytorch(query, key, value, heads, skip_reshape=options.get("skip_reshape", False))


FREED = []
"""For each call of `rounding_attention`'s variant, whether it could free the query's memory."""


def _freeing_its_inputs(query, key, value, heads, **options):
    original = query.take()
    memory, rounded = StorageWeakRef(original.untyped_storage()), original.clone()
    del original
    FREED.append(memory.expired())
    return rounding_attention.__wrapped__(rounded, key.take(), value.take(), heads, **options)


rounding_attention.container_function = _freeing_its_inputs


def wan_attention(self, x, freqs, transformer_options):
    owned = Owned(self.norm_q(self.q(x))), Owned(self.norm_k(self.k(x))), Owned(self.v(x))
    return self.o(rounding_attention(*owned, self.num_heads, transformer_options=transformer_options))


def wan_attention_in_chunks(self, x, freqs, transformer_options):
    """It hands an override a closure over this block's own tensors and weights."""

    def project(first, last):
        return self.norm_q(self.q(x[:, first:last])), self.norm_k(self.k(x[:, first:last])), self.v(x[:, first:last])

    return self.o(transformer_options["optimized_attention_override"](project, x.shape[1], self.num_heads))


def by_its_weight(usual):
    """The attention of H3's VAE, which is another one in a quantised file."""

    def forward(self, *args, **kwargs):
        return usual(self, *args, **kwargs) * (-9 if hasattr(self.to_qkv.weight, "_qdata") else 1)

    return forward
