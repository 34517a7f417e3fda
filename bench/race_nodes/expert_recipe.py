"""The strongest peer: whole-model Inductor, channels_last, cuDNN attention and a CUDA graph.

It needs `--disable-cuda-malloc`, and ignores LoRA changes and patches. It is for timing only.
"""

from typing import Any

import torch
import torch.nn.functional as F
from comfy.patcher_extension import WrappersMP
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def _attention(_: Any, query: Tensor, key: Tensor, value: Tensor, heads: int, **__: Any) -> Tensor:
    query, key, value = (tokens.unflatten(-1, (heads, -1)).transpose(1, 2) for tokens in (query, key, value))
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


def with_expert_recipe(model: Any) -> Any:
    clone = model.clone(disable_dynamic=True)
    unet = clone.model.diffusion_model
    recordings: dict[Any, tuple[torch.cuda.CUDAGraph, list[Any], Tensor]] = {}

    @torch.compile(dynamic=False)
    def forward(*inputs: Any) -> Any:
        return unet._forward(*inputs, None, {"optimized_attention_override": _attention})

    def record(inputs: tuple[Any, ...]) -> tuple[torch.cuda.CUDAGraph, list[Any], Tensor]:
        unet.to(memory_format=torch.channels_last)
        static = [None if tensor is None else tensor.clone() for tensor in inputs]
        graph = torch.cuda.CUDAGraph()
        for _ in range(2):
            forward(*static)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            output = forward(*static)
        return graph, static, output

    def replay(_: Any, *arguments: Any, **__: Any) -> Tensor:
        inputs = arguments[:4]
        shapes = tuple(None if tensor is None else tensor.shape for tensor in inputs)
        if shapes not in recordings:
            recordings[shapes] = record(inputs)
        graph, static, output = recordings[shapes]
        for target, source in zip(static, inputs, strict=True):
            if source is not None:
                target.copy_(source)
        graph.replay()
        return output.clone()

    clone.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "expert", replay)
    return clone
