"""Other spellings of torch's activations and norms, for which Inductor writes faster kernels.

Each is given proxies, and adds its operations to a traced graph.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

_LONGEST_SHORT_SUM = 64
_HEAD_WIDTHS = (128, 256)


def example_of(value: Any) -> Any:
    return getattr(value, "node", value).meta.get("example_value")


def torch_decomposition(node: fx.Node) -> Callable[..., Any] | None:
    rule = _RULES.get(node.target)
    if rule is None or not node.args or not _keeps_its_type(node):
        return None
    is_in_place = rule is _silu and any((*node.args[1:], *node.kwargs.values()))
    is_exact_gelu = rule is _gelu and node.kwargs != {"approximate": "tanh"}
    return None if is_in_place or is_exact_gelu or _has_an_open_width(node) else rule


def _has_an_open_width(node: fx.Node) -> bool:
    shape: Any = node.args[1] if node.args[1:] else node.kwargs.get("normalized_shape")
    return isinstance(shape, fx.Node) or (isinstance(shape, Sequence) and not all(type(each) is int for each in shape))


def _keeps_its_type(node: fx.Node) -> bool:
    """Under autocast a norm does not."""
    given, result = (getattr(example_of(each), "dtype", None) for each in (node.args[0], node))
    return given == result and given in (torch.float16, torch.bfloat16, torch.float32)


def _gelu(tokens: Any, approximate: str) -> Any:
    """The same function as that with `tanh`, which takes longer to compute than its input takes to read."""
    exact, slope = tokens.float(), math.sqrt(8 / math.pi)
    return (exact * torch.sigmoid(exact * (slope + slope * 0.044715 * exact * exact))).type_as(tokens)


def _silu(tokens: Any, inplace: bool = False) -> Any:
    exact = tokens.float()
    return (exact * torch.sigmoid(exact)).type_as(tokens)


def layer_norm(
    tokens: Any,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    """With two plain sums. Inductor's running variance divides for every value."""
    exact, axes = tokens.float(), _last_axes(normalized_shape)
    centred = exact - exact.mean(axes, keepdim=True)
    normed = centred * torch.rsqrt(centred.square().mean(axes, keepdim=True) + eps)
    scaled = normed if weight is None else normed * weight
    return (scaled if bias is None else scaled + bias).type_as(tokens).contiguous()


def rms_norm(tokens: Any, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Any:
    """A head's sum is split. Inductor starts a program for every second row of a longer one."""
    exact, example = tokens.float(), example_of(tokens)
    is_a_head = (
        example is not None and example.ndim == 4 and len(normalized_shape) == 1 and normalized_shape[0] in _HEAD_WIDTHS
    )
    if not is_a_head:
        return torch.rms_norm(tokens, normalized_shape, weight, eps).type_as(tokens)
    squares = exact.square().unflatten(-1, (-1, _LONGEST_SHORT_SUM)).sum(-1).sum(-1, keepdim=True)
    normed = exact * torch.rsqrt(
        squares / normalized_shape[0] + (torch.finfo(torch.float32).eps if eps is None else eps)
    )
    return (normed if weight is None else normed * weight).type_as(tokens)


def _last_axes(shape: Sequence[int]) -> list[int]:
    return list(range(-len(shape), 0))


_RULES: dict[Any, Callable[..., Any]] = {
    F.gelu: _gelu,
    F.silu: _silu,
    **dict.fromkeys((F.layer_norm, torch.layer_norm), layer_norm),
    **dict.fromkeys((F.rms_norm, torch.rms_norm), rms_norm),
}
