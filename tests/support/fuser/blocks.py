"""Parts of real blocks, as plain functions, with inputs for them."""

from itertools import pairwise

import comfy_kitchen
import torch
import torch.nn.functional as F
from comfyui_quickstep.compile.comfyui.int8 import convrot, hadamard_matrix, int8_matmul, quantised
from comfyui_quickstep.compile.ops.operators import tuned_attention

from .graphs import DEVICE, noise


def rotations(tokens, pairs, dtype=torch.float32):
    return noise(1, tokens, 1, pairs, 2, 2, dtype=dtype)


def packed_block(x, modulation, table, head_scale, qkv, out, up, down, *bounds):
    """Like MiniMax H3's: segments of rows have their own modulation, and all is written in place."""
    segments = list(enumerate(pairwise(bounds)))

    def modulated():
        normed = F.rms_norm(x, x.shape[1:], eps=1e-5)
        for row, (start, end) in segments:
            normed[start:end].mul_(1 + modulation[row, 0]).add_(modulation[row, 1])
        return normed

    def add(branch):
        for row, (start, end) in segments:
            x[start:end].addcmul_(branch[start:end], modulation[row, 2])

    q, k, v = F.linear(modulated(), qkv)[None].chunk(3, -1)
    heads = (each.unflatten(2, (2, 128)) for each in (q, k))
    comfy_kitchen.rms_rope_split_half_(*heads, table, head_scale, head_scale, epsilon=1e-5, rot_dim=96)
    add(F.linear(tuned_attention(q, k, v.clone(), 2)[0], out))
    gate, value = F.linear(modulated(), up).chunk(2, -1)
    add(F.linear(F.silu(gate) * value, down))
    return [x]


def packed_inputs(*bounds, dtype=torch.bfloat16):
    shapes = ((768, 256), (256, 256), (1024, 256), (256, 512))
    weights = [noise(*shape, dtype=dtype) / shape[1] ** 0.5 for shape in shapes]
    small = (noise(9, 3, 256, dtype=dtype) / 3, rotations(bounds[-1], 48, dtype) / 2, noise(128, dtype=dtype))
    return (noise(bounds[-1], 256, dtype=dtype), *small, *weights, *bounds)


def int8_layer(hidden, matrix, weight, scales):
    gate, value = hidden.chunk(2, -1)
    return [int8_matmul(*quantised(convrot(F.silu(gate) * value, matrix)), weight, scales, None, hidden.dtype)]


def int8_layer_inputs(dtype, rows=7, width=1280):
    return noise(rows, 2 * width, dtype=dtype), hadamard_matrix(256, dtype, DEVICE), *quantised(noise(256, width))
