"""What other nodes have put into a UNet's `transformer_options`, and harmless stand-ins for our own trial runs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ....utils.nested import leaves_of
from ....utils.outcome import Cause, Unsupported
from ...attention import ATTENTION_OVERRIDE, plain_attention
from ...protocols import Options
from .patches import KNOWN_PATCHES

_KNOWN = {
    *("patches", "patches_replace", ATTENTION_OVERRIDE, "block", "block_index", "transformer_index"),
    *("original_shape", "activations_shape", "n_heads", "dim_head", "attn_precision"),
}
_GAIN = 0.75
"""Each stand-in scales something, so the self-check fails if we leave one out or call it at the wrong place."""

_asked: set[str] = set()
"""The options that the host's UNet code has asked for in any self-check. A newer host's are among them."""


class NotingOptions(dict[str, Any]):
    """Notes each option that is asked for and is not there."""

    def __contains__(self, name: object) -> bool:
        if not (is_there := super().__contains__(name)) and isinstance(name, str):
            _asked.add(name)
        return is_there

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def unknown_options(options: Options) -> list[str]:
    """Those that the host's blocks read and ours do not. With one of them the twin runs the host's blocks."""
    return [name for name in options if name in _asked and name not in _KNOWN]


def patches_in(options: Options) -> list[str]:
    """Raises `Unsupported` for a kind of patch that we do not know."""
    tables = (options.get("patches", {}), options.get("patches_replace", {}))
    patches, unknown = [name for table in tables for name, each in table.items() if each], unknown_options(options)
    # Unknown code may be handed the twin's layers, which are not of the classes that it expects.
    with_code = (name for name in unknown if any(map(callable, leaves_of(options[name]))))
    if strange := [*(name for name in patches if name not in KNOWN_PATCHES), *with_code]:
        raise Unsupported(f"a node added {strange[0]}, which only ComfyUI's own code can run", Cause.FOREIGN_CODE)
    return patches + [ATTENTION_OVERRIDE] * (ATTENTION_OVERRIDE in options) + unknown


def with_stand_ins(options: Options) -> Options:
    """Options that have a patch of ours wherever `options` has another node's."""
    patches = {kind: [_STAND_INS.get(kind, _scaled)] for kind, each in options.get("patches", {}).items() if each}
    replaced = {kind: dict.fromkeys(each, _attend) for kind, each in options.get("patches_replace", {}).items()}
    override = {ATTENTION_OVERRIDE: _override} if ATTENTION_OVERRIDE in options else {}
    unknown = {name: options[name] for name in unknown_options(options)}
    return {"patches": patches, "patches_replace": replaced, **override, **unknown}


def with_attention_left_out(options: Options) -> Options:
    """Options with no code of other nodes. Each attention that a node has taken over is skipped."""
    replaced = {kind: dict.fromkeys(each, _query) for kind, each in options.get("patches_replace", {}).items()}
    override = {ATTENTION_OVERRIDE: lambda _, *args, **kwargs: _query(*args)} if ATTENTION_OVERRIDE in options else {}
    return {"patches_replace": replaced, **override}


def _query(query: Tensor, *_: object) -> Tensor:
    return query


def _scaled(tensor: Tensor, *_: object) -> Tensor:
    return tensor * _GAIN


def _scaled_values(query: Tensor, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return query, key, value * _GAIN


def _attend(query: Tensor, key: Tensor, value: Tensor, extra: Options) -> Tensor:
    """A replacement may sit on a single block, where a mild change would hide within fp16's tolerance."""
    return -plain_attention(extra["attn_precision"], query, key, value, extra["n_heads"])


def _override(usual: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
    return usual(*args, **kwargs) * _GAIN


_STAND_INS: dict[str, Callable[..., object]] = {
    "attn1_patch": _scaled_values,
    "attn2_patch": _scaled_values,
    "output_block_patch": lambda image, skip, *_: (image * _GAIN, skip),
    "middle_block_after_patch": lambda given: {"h": given["h"] * _GAIN},
}
