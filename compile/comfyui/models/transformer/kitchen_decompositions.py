"""Spells out comfy-kitchen's opaque operators in our own graphs, so that Inductor can fuse them.

Those that work in place are left: they already pass over their input only once.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import fx

from .decompositions import example_of, layer_norm, rms_norm
from .int8_attention import contiguous_int8_attention


def kitchen_decomposition(node: fx.Node) -> Callable[..., Any] | None:
    name = str(node.target).removesuffix(".default").partition("comfy_kitchen.")[2]
    return _RULES[name] if name in _RULES and not node.kwargs and _covers_all_tokens(node) else None


def _covers_all_tokens(node: fx.Node) -> bool:
    """The real rotations trim a table that is longer than their input. Ours do not, so each comparison adds a guard."""
    if "rope" not in str(node.target):
        return True
    tensors = [example_of(each) for each in node.all_input_nodes if isinstance(example_of(each), torch.Tensor)]
    table = next((tensor for tensor in tensors if tensor.ndim == 6), None)
    if table is None or tensors[0].ndim != 4:
        return False
    pairs = (zip(each.shape[1:3], table.shape[1:3], strict=True) for each in tensors if each.ndim == 4)
    return all(rows in (1, tokens) for tokens, rows in chain(*pairs))


def _rotated(tokens: Any, table: Any) -> Any:
    pairs = tokens.type_as(table).unflatten(-1, (-1, 1, 2))
    return (table[..., 0] * pairs[..., 0] + table[..., 1] * pairs[..., 1]).flatten(-2).type_as(tokens)


def _rotated_by_halves(tokens: Any, table: Any) -> Any:
    halves, table = tokens.type_as(table).unflatten(-1, (2, 1, -1)), table.movedim(-3, -1)
    rotated = table[..., 0, :] * halves[..., 0, :, :] + table[..., 1, :] * halves[..., 1, :, :]
    return rotated.flatten(-2).type_as(tokens)


def _both(rotate: Callable[..., Any], query: Any, key: Any, table: Any) -> tuple[Any, Any]:
    return rotate(query, table), rotate(key, table)


def _normalised(tokens: Any, scale: Any, eps: float) -> Any:
    return rms_norm(tokens, [example_of(scale).shape[0]], scale, eps)


def _modulated(norm: Callable[..., Any], tokens: Any, scale: Any, shift: Any, eps: float) -> Any:
    return (norm(tokens, [int(example_of(tokens).shape[-1])], eps=eps) * (1 + scale) + shift).type_as(tokens)


_RULES: dict[str, Callable[..., Any]] = {
    "apply_rope1": _rotated,
    "apply_rope": partial(_both, _rotated),
    "apply_rope_split_half1": _rotated_by_halves,
    "apply_rope_split_half": partial(_both, _rotated_by_halves),
    "rms_rope1": lambda tokens, table, scale, eps: _rotated(_normalised(tokens, scale, eps), table),
    "rms_rope": lambda query, key, table, query_scale, key_scale, eps: (
        _rotated(_normalised(query, query_scale, eps), table),
        _rotated(_normalised(key, query_scale if key_scale is None else key_scale, eps), table),
    ),
    "int8_attention": lambda query, key, value, scale: contiguous_int8_attention(query, key, value, None, scale),
    "int8_attention_masked": contiguous_int8_attention,
    "adaln": partial(_modulated, layer_norm),
    "rms_adaln": partial(_modulated, rms_norm),
}
