"""What a compiled transformer block is given: steady options, our attention and marked sizes."""

import dataclasses
from collections.abc import Collection
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from ....core.outcome import Obstacle
from ....ops.operators import tuned_attention
from ..unet.patches import OVERRIDE

OPTIONS = "transformer_options"
# Set anew for each call or block. A compiled block that was handed them would be compiled anew too.
_BOOKKEEPING = {
    *("cond_or_uncond", "uuids", "sigmas", "sample_sigmas", "wrappers", "callbacks", "prefetch_dynamic_vbars"),
    *("block_index", "block_type", "total_blocks", "img_slice", "original_shape", "patches", "patches_replace"),
}


def steady_options(
    options: dict[str, Any], block_words: Collection[str], model_words: Collection[str]
) -> dict[str, Any]:
    """`options` without what the block never reads. Raises `Obstacle` if a patch would run in it."""
    patches = [name for kind in ("patches", "patches_replace") for name, each in options.get(kind, {}).items() if each]
    inside = [name for name in patches if name in block_words or name not in model_words]
    if inside or OVERRIDE in options:
        raise Obstacle(f"{[*inside, OVERRIDE][0]} runs inside the blocks, so they are not compiled")
    unread = {name for name in _BOOKKEEPING if name not in block_words} | {"patches", "patches_replace", "img_slice"}
    return {name: value for name, value in options.items() if name not in unread}


def attend(usual: Any, query: Tensor, key: Tensor, value: Tensor, heads: int, *rest: Any, **options: Any) -> Any:
    """An attention override: plain attention goes to the fastest kernel, anything more to the host."""
    known = ("mask", "skip_reshape", "attn_precision", "low_precision_attention", OPTIONS, "_inside_attn_wrapper")
    masked = (rest[0] if rest else options.get("mask")) is not None
    split = options.get("skip_reshape", False)
    flat = [(tokens.transpose(1, 2) if split else tokens).flatten(2) for tokens in (query, key, value)]
    equally_wide = flat[0].shape[2] == flat[1].shape[2] == flat[2].shape[2]
    if masked or len(rest) > 1 or not equally_wide or any(name not in known for name in options):
        return usual(query, key, value, heads, *rest, **options)
    return tuned_attention(flat[0], flat[1], flat[2], heads)


def block_tensors(nest: Any) -> list[Tensor]:
    """The tensors among a block's arguments. Raises `Obstacle` on an object that could hold state."""
    if isinstance(nest, Tensor):
        return [nest]
    if nest is None or isinstance(nest, bool | int | float | str):
        return []
    if dataclasses.is_dataclass(nest):
        nest = vars(nest)
    if not isinstance(nest, list | tuple | dict):
        raise Obstacle(f"a block is given a {type(nest).__name__}, which cannot be compiled")
    return [tensor for item in (nest.values() if isinstance(nest, dict) else nest) for tensor in block_tensors(item)]


def mark_token_counts(tensors: list[Tensor]) -> None:
    """Make batch and all token counts dynamic at once, so that only the first change compiles."""
    streams = [tensor.shape[1] for tensor in tensors if tensor.ndim == 3]
    counts = {*streams, *(first + second for first, second in combinations(streams, 2))}
    for tensor in tensors:
        for axis, size in enumerate(tensor.shape[:-1][:3]):
            if size > 1 and (axis == 0 or size in counts):
                torch._dynamo.maybe_mark_dynamic(tensor, axis)
