"""Tells Dynamo of all the sizes that may change, so that no change compiles anew."""

import math
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from ...utils.nested import holds_state, replace_leaves, tensors_in


def open_token_counts(inputs: Any) -> None:
    """In a transformer block's inputs, all axes but the widths. Dynamo fixes again any that a weight decides."""
    tensors = tensors_in(inputs)
    grids = [tensor.shape[tensor.ndim > 2 : -1] for tensor in tensors if tensor.ndim in (2, 3, 5)]
    streams = list(map(math.prod, grids))
    counts = {*streams, *map(sum, combinations(streams, 2))}
    for tensor in tensors:
        is_a_rope_table = tensor.ndim > 5
        for axis, size in enumerate(tensor.shape[: 3 if is_a_rope_table else None]):
            is_a_width = axis == tensor.ndim - 1 and size not in counts  # A mask's last axis counts tokens.
            if size > 1 and not is_a_width:
                torch._dynamo.maybe_mark_dynamic(tensor, axis)


def open_number(number: int) -> int:
    """Before torch 2.9 it opens when it first changes."""
    from torch.fx.experimental import sym_node

    opened: int = getattr(sym_node, "DynamicInt", int)(number)
    return opened


def with_open_numbers(inputs: Any) -> Any:
    """`inputs` itself if it has none, or may be written to."""
    return inputs if holds_state(inputs) else replace_leaves(_is_count, open_number, inputs)


def open_image_sizes(tensor: Tensor) -> None:
    """Every axis but the channels: axis 1 of an image, and the last of anything else."""
    channels = 1 if tensor.ndim == 4 else tensor.ndim - 1
    for axis in range(tensor.ndim):
        if axis != channels:
            torch._dynamo.maybe_mark_dynamic(tensor, axis)


def _is_count(leaf: Any) -> bool:
    """A whole number among a block's inputs is a size too, such as where its prompt's tokens end."""
    return type(leaf) is int
