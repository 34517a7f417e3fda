"""What a compiled transformer block is given: steady options, and our attention."""

from collections.abc import Hashable
from typing import Any

from comfy.ldm.modules import attention as host
from torch import Tensor

from ....modeling.call_outs import StandIn, take
from ....ops.operators import tuned_attention
from ....utils.nested import PLAIN_TYPES, leaves_of
from ....utils.outcome import Unsupported

OPTIONS = "transformer_options"
# Set anew for each call or block. A compiled block that was handed them would be compiled anew too.
_BOOKKEEPING = {
    *("cond_or_uncond", "uuids", "sigmas", "sample_sigmas", "wrappers", "callbacks", "prefetch_dynamic_vbars"),
    *("block_index", "block_type", "total_blocks", "img_slice", "original_shape", "patches", "patches_replace"),
}


def steady_options(options: dict[str, Any], read: frozenset[str]) -> dict[str, Any]:
    """`options` without the patches, and without the bookkeeping that the block's code never names."""
    unread = (_BOOKKEEPING - read) | {"patches", "patches_replace", "img_slice"}
    steady = {name: value for name, value in options.items() if name not in unread}
    # Krea 2 only asks whether it is there. Some versions of Dynamo would compile the block for each value.
    return steady | {name: 0 for name in _BOOKKEEPING if name in steady and f"[{name}]" not in read}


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


def attend_as_usual(usual: Any, *args: Any, **kwargs: Any) -> Any:
    """An attention override that changes nothing. The host's int8 attention has a variant that frees its inputs."""
    chosen = host.optimized_attention
    frees_its_inputs = getattr(chosen, "container_function", None)
    if frees_its_inputs is None or usual is not getattr(chosen, "__wrapped__", None):
        return usual(*args, **kwargs)
    return frees_its_inputs(*(host.AttentionTensorContainer(take(each)) for each in args[:3]), *args[3:], **kwargs)


def shapes_of(inputs: Any) -> Hashable:
    """Of the tensors among a block's arguments. Raises `Unsupported` on an object that could hold state."""
    leaves = leaves_of(inputs)
    for leaf in leaves:
        if not isinstance(leaf, (Tensor, StandIn, *PLAIN_TYPES)):
            raise Unsupported(f"a block is given a {type(leaf).__name__}, which cannot be compiled")
    return tuple((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf is None for leaf in leaves)
