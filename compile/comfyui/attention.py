"""Respects the attention that the user picked, and replaces one that the host merely defaulted to."""

from collections.abc import Iterator
from functools import partial

from comfy import model_patcher
from comfy.cli_args import args
from comfy.ldm.modules import attention as host
from torch import Tensor, nn

from ..config.target import Target
from ..ops.attention import Attention
from ..ops.operations import Operations
from .host import RULES
from .protocols import Options

ATTENTION_OVERRIDE = "optimized_attention_override"
INT8_ATTENTION = "attention_comfy_kitchen_int8"
_FLAGS = (
    "use_split_cross_attention",
    "use_quad_cross_attention",
    "use_pytorch_cross_attention",
    "use_sage_attention",
    "use_flash_attention",
    "use_ck_attention",
)


def host_attention(
    query: Tensor, key: Tensor, value: Tensor, heads: int, precision: object, options: Options
) -> Tensor:
    result: Tensor = host.optimized_attention(
        query, key, value, heads, attn_precision=precision, transformer_options=options
    )
    return result


def plain_attention(precision: object, query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    return host_attention(query, key, value, heads, precision, {})


def attention_for(ops: Operations, precision: object) -> Attention:
    """`precision` is what the model asks for. The host's fused attentions ignore it, as ours do."""
    usual = partial(plain_attention, precision)
    return ops.attention(usual, host.optimized_attention.__name__, attention_is_replaceable(ops.target))


def attention_is_replaceable(target: Target) -> bool:
    """Whether the user picked none, and the host's does the same arithmetic as ours."""
    on_cpu_in_fp32 = target.device.type == "cpu" and target.dtype.itemsize == 4
    return (_is_fused() or on_cpu_in_fp32) and not any(getattr(args, flag, False) for flag in _FLAGS)


def hosts_chosen_attention(options: Options) -> str | None:
    """The name of the attention that a node or a flag has picked, if that attention is one of the host's own."""
    if (override := options.get(ATTENTION_OVERRIDE)) is None:
        usual = host.optimized_attention
        return usual.__name__ if usual is not host.attention_pytorch and RULES.is_stock(usual) else None
    if getattr(override, "__globals__", None) is not vars(model_patcher):
        return None
    chosen = [cell.cell_contents for cell in override.__closure__ or ()]
    is_the_hosts = len(chosen) == 1 and getattr(chosen[0], "__globals__", None) is vars(host)
    return chosen[0].__name__ if is_the_hosts and RULES.is_stock(chosen[0]) else None


def why_attention_cannot_replay(in_a_block: bool = False) -> str | None:
    """The host's other attentions may size their work by the free memory, which a graph would freeze."""
    if _is_fused() or (in_a_block and hosts_chosen_attention({}) == INT8_ATTENTION):
        return None
    return f"{host.optimized_attention.__name__} cannot be replayed"


def _is_fused() -> bool:
    return host.optimized_attention in (host.attention_pytorch, host.attention_xformers)


def functions_held_by(module: nn.Module) -> Iterator[object]:
    """Those in the module's attributes, without a `partial` around them. A model's file can name an attention there."""
    return (getattr(each, "func", each) for each in vars(module).values() if callable(each))


def is_chosen_attention(function: object) -> bool:
    """Whether `function` is one of the host's attentions other than the default."""
    is_usual = function in (host.optimized_attention, host.optimized_attention_masked)
    return getattr(function, "__module__", None) == host.__name__ and hasattr(function, "__wrapped__") and not is_usual
