"""Qwen-Image 2.1: one stream, an attention that each block is handed as a closure, and a cache of the prompt."""

import comfy.model_base
import comfy.model_prefetch
import comfy.ops
import comfy.quant_ops
import comfy.supported_models
import torch
from comfy.later_blocks import AttentionChoice, Owned
from comfy.ldm.flux.layers import EmbedND, timestep_embedding
from comfy.ldm.modules import attention
from torch import nn

HEAD = 128


class Block(nn.Module):
    def __init__(self, heads, operations, **kind):
        super().__init__()
        self.heads, width = heads, heads * HEAD
        self.choice = AttentionChoice()
        self.query, self.key, self.value, self.out = (operations.Linear(width, width, False, **kind) for _ in range(4))
        self.query_norm, self.key_norm = (operations.RMSNorm(HEAD, eps=1e-6, **kind) for _ in range(2))
        self.widen = operations.Linear(width, 6 * width, False, **kind)
        self.narrow = operations.Linear(3 * width, width, False, **kind)

    def forward(self, x, mod, pe, attn_fn, prefix_len, transformer_options=None):
        """Each of `mod` is a pair: for the prompt's rows, which come first, and for the picture's."""
        normed = _normed(x, mod[0], prefix_len)
        query, key, value = (
            each(normed).unflatten(-1, (self.heads, -1)) for each in (self.query, self.key, self.value)
        )
        scales = [comfy.ops.cast_bias_weight(norm, x, offloadable=True) for norm in (self.query_norm, self.key_norm)]
        query, key = comfy.quant_ops.ck.rms_rope(query, key, pe, scales[0][0], scales[1][0], 1e-6)
        comfy.ops.uncast_bias_weight(self.query_norm, *scales[0])
        comfy.ops.uncast_bias_weight(self.key_norm, *scales[1])
        mixed = attn_fn(Owned(query), Owned(key), Owned(value), self.heads, preferred_attention=self.choice)
        _add(x, self.out(mixed), mod[1], prefix_len)
        hidden = self.widen(_normed(x, mod[2], prefix_len))
        return _add(x, comfy.ops.linear_input_act(self.narrow, hidden, "swiglu"), mod[3], prefix_len)


def _normed(x, scales, prefix_len):
    zero = torch.zeros_like(scales[0])
    result = comfy.quant_ops.ck.adaln(x, scales[1], zero, 1e-6)
    if prefix_len:
        result[:, :prefix_len] = comfy.quant_ops.ck.adaln(x[:, :prefix_len], scales[0], zero, 1e-6)
    return result


def _add(x, branch, gates, prefix_len):
    x[:, prefix_len:].addcmul_(branch[:, prefix_len:], gates[1])
    if prefix_len:
        x[:, :prefix_len].addcmul_(branch[:, :prefix_len], gates[0])
    return x


def _attend(query, key, value, heads, mask, options, choice):
    flat = [each.flatten(2) for each in (query, key, value)]
    if choice.function is not None and "optimized_attention_override" not in options:
        return choice.function(*flat, heads, mask=mask)
    return attention.optimized_attention(*flat, heads, mask=mask, transformer_options=options)


class PromptCache:
    def __init__(self):
        self.entries = {}

    def put(self, number, keys_and_values):
        self.entries[number] = keys_and_values


def causal_attention(segments, transformer_options, cache=None, number=0):
    """Each segment of rows sees itself and all before it."""

    def attn(q, k, v, heads, preferred_attention=None):
        q, k, v = q.take(), k.take(), v.take()
        if cache is not None:
            cache.put(number, torch.stack((k, v), dim=1))
        parts = [
            _attend(q[:, start:end], k[:, :end], v[:, :end], heads, mask, transformer_options, preferred_attention)
            for start, end, mask in segments
        ]
        return torch.cat(parts, dim=1)

    return attn


def attention_with_the_prompt(keys, values, transformer_options):
    def attn(q, k, v, heads, preferred_attention=None):
        k, v = torch.cat((keys, k.take()), dim=1), torch.cat((values, v.take()), dim=1)
        return _attend(q.take(), k, v, heads, None, transformer_options, preferred_attention)

    return attn


class Transformer(nn.Module):
    def __init__(self, heads, layers, text_width, caches_the_prompt, dtype, device, operations, **_):
        super().__init__()
        self.dtype, self.caches_the_prompt, width = dtype, caches_the_prompt, heads * HEAD
        kind = {"dtype": dtype, "device": device}
        self.positions = EmbedND(HEAD, 10000, [16, 56, 56])
        self.text_in, self.image_in = (operations.Linear(each, width, False, **kind) for each in (text_width, 16))
        self.modulation = operations.Linear(256, 4 * width, False, **kind)
        self.transformer_blocks = nn.ModuleList(Block(heads, operations, **kind) for _ in range(layers))
        self.image_out = operations.Linear(width, 16, False, **kind)
        self.caches = {}

    def forward(self, x, timestep, context, transformer_options, **_):
        text, image = self.text_in(context), self.image_in(x.flatten(2).transpose(1, 2))
        length, total = text.shape[1], text.shape[1] + image.shape[1]
        places = torch.arange(total, device=x.device, dtype=torch.float32)[None, :, None].expand(1, -1, 3)
        pe = self.positions(places).transpose(1, 2).contiguous()
        times = timestep_embedding(torch.cat((timestep.new_zeros(1), timestep)), 256).to(x.dtype)
        mod = tuple((each[:1, None], each[1:, None]) for each in self.modulation(times).chunk(4, dim=-1))
        causal = torch.full((length, length), -1e4, dtype=x.dtype, device=x.device).triu(1)
        segments = [(0, length, causal), (length, total, None)]
        if not self.caches_the_prompt:
            image = torch.cat((text, image), dim=1)
        if transformer_options["sigmas"][0] == transformer_options["sample_sigmas"][0]:  # A run's first step.
            self.caches[context.shape] = PromptCache()
        cache, prefetch = self.caches[context.shape], comfy.model_prefetch
        queue = prefetch.make_prefetch_queue(list(self.transformer_blocks), x.device, transformer_options)
        _if_recorded("malloc_graph_begin", x.device)
        for number, block in enumerate(self.transformer_blocks):
            prefetch.prefetch_queue_pop(queue, x.device, block)
            transformer_options["block_index"] = number
            if not self.caches_the_prompt:
                image = block(
                    image, mod, pe, causal_attention(segments, transformer_options), length, transformer_options
                )
                continue
            if number not in cache.entries:
                with _if_recorded("pause_malloc_graph") or torch.no_grad():
                    filling = causal_attention(segments[:1], transformer_options, cache, number)
                    text = block(text, mod, pe[:, :length], filling, length, transformer_options)
            attend = attention_with_the_prompt(*cache.entries[number].unbind(1), transformer_options)
            image = block(image, mod, pe[:, length:], attend, 0, transformer_options)
        prefetch.prefetch_queue_pop(queue, x.device, None)
        _if_recorded("malloc_graph_end")
        return self.image_out(image[:, -x[0, 0].numel() :]).transpose(1, 2).reshape(x.shape)


def _if_recorded(name, *args):
    return getattr(comfy.model_prefetch, name, lambda *_: None)(*args)


class QwenImage21(comfy.supported_models.FluxSchnell):
    def get_model(self, state_dict, prefix="", device=None):
        return comfy.model_base.BaseModel(self, comfy.model_base.ModelType.FLOW, device, unet_model=Transformer)
