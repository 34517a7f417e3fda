"""The int8 attention that came with ComfyUI 0.33."""

import comfy_kitchen
from comfy.later_blocks import Owned
from comfy.ldm.modules import attention


def _by_head(tensors, heads, are_split):
    return tensors if are_split else [each.unflatten(-1, (heads, -1)).transpose(1, 2) for each in tensors]


@attention.wrap_attn
def attention_comfy_kitchen_int8(query, key, value, heads, mask=None, skip_reshape=False, **_):
    split = _by_head((query, key, value), heads, skip_reshape)
    return comfy_kitchen.int8_attention(*split, attn_mask=mask).transpose(1, 2).flatten(2)


def _in_two_stages(query, key, value, heads, skip_reshape=False, **_):
    split = _by_head((query.take(), key.take(), value.take()), heads, skip_reshape)
    rounded = comfy_kitchen.prequantize_int8_attention(*split)
    return comfy_kitchen.int8_attention_from_prequantized(rounded).transpose(1, 2).flatten(2)


attention_comfy_kitchen_int8.container_function = _in_two_stages


def wan_attention(self, x, freqs, transformer_options):
    """As MiniMax H3's attention does, it hands its inputs over."""
    owned = map(Owned, (self.norm_q(self.q(x)), self.norm_k(self.k(x)), self.v(x)))
    return self.o(attention.attention_comfy_kitchen_int8.container_function(*owned, self.num_heads))
