"""The host's int8 attention is one of comfy-kitchen's operators, so a block that uses that attention is one graph."""

from types import CodeType
from typing import Any

import comfy_kitchen
from comfy.ldm.modules import attention as host
from torch import Tensor, nn

from ....ops.operators import operator
from ...attention import INT8_ATTENTION, functions_held_by
from ...host import RULES

TOLERANCE = 0.08
"""Of a self-check. A last bit that differs in a query can change how the query is rounded to int8."""


def _kitchens_functions() -> list[object]:
    names = ("int8_attention", "prequantize_int8_attention", "int8_attention_from_prequantized")
    return [getattr(comfy_kitchen, name, None) for name in names]


_STOCK_FUNCTIONS = [each if RULES.is_stock(each) else None for each in _kitchens_functions()]


def _contiguous_result(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    result: Tensor = comfy_kitchen.int8_attention(query, key, value, attn_mask=mask, scale=scale)
    return result.contiguous()


contiguous_int8_attention = operator(
    "int8_attention",
    "(Tensor query, Tensor key, Tensor value, Tensor? mask, float? scale) -> Tensor",
    _contiguous_result,
    lambda query, *_: query.new_empty(query.shape),
)
"""For Inductor, which trusts a fake function's strides. Those of kitchen's operator are wrong for padded heads."""


def is_named_in(block: nn.Module) -> bool:
    """In later ComfyUI versions a model's file can name the attention, which a module of the block then holds."""
    attention = getattr(host, INT8_ATTENTION, None)
    return any(each is attention for module in block.modules() for each in functions_held_by(module))


def code_that_frees_its_inputs() -> CodeType | None:
    """The variant of the int8 attention that takes containers. That variant's kernels are not operators."""
    attention = getattr(host, INT8_ATTENTION, None)
    variant = getattr(attention, "container_function", None)
    return getattr(variant, "__code__", None) if RULES.is_stock(attention) and RULES.is_stock(variant) else None


def attend_with_the_operator(usual: Any, q: Any, k: Any, v: Any, *rest: object, **options: object) -> Any:
    """Is traced in place of that variant, unless another pack has replaced a function that either variant calls."""
    attention = getattr(host, INT8_ATTENTION)
    is_stock = all(now is stock for now, stock in zip(_kitchens_functions(), _STOCK_FUNCTIONS, strict=True))
    if is_stock and getattr(attention, "container_function", None) is usual:
        return attention.__wrapped__(q.take(), k.take(), v.take(), *rest, **options)
    return usual(q, k, v, *rest, **options)
