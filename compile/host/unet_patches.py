"""Runs other nodes' attention patches inside our transformer blocks, as ComfyUI's blocks would."""

from typing import Any

from torch import Tensor

from ..blocks import AttentionLayers, TransformerBlock
from .attention import host_attention

OVERRIDE = "optimized_attention_override"
ATTENTION_PATCHES = frozenset(
    ("attn1_patch", "attn1_output_patch", "middle_patch", "attn2_patch", "attn2_output_patch")
)
BLOCK_PATCHES = frozenset(
    ("emb_patch", "input_block_patch", "input_block_patch_after_skip", "middle_block_after_patch", "output_block_patch")
)
REPLACEMENTS = frozenset(("attn1", "attn2"))


class PatchedBlock:
    """One call of one transformer block. `options` is the host's `transformer_options`."""

    def __init__(self, block: TransformerBlock, precision: Any, options: dict[str, Any]) -> None:
        self._block = block
        self._options = options
        self._precision = precision
        self._patches = options.get("patches", {})

    def is_touched(self) -> bool:
        replaced = any(self._replacement(name) is not None for name in REPLACEMENTS)
        return replaced or OVERRIDE in self._options or not ATTENTION_PATCHES.isdisjoint(self._patches)

    def __call__(self, tokens: Tensor, update: Tensor | None, context: Tensor) -> tuple[Tensor, Tensor]:
        block, own = self._block, self._block.own
        extra = {name: value for name, value in self._options.items() if name not in ("patches", "patches_replace")}
        extra.update(n_heads=own.heads, dim_head=own.query.shape[0] // own.heads, attn_precision=self._precision)
        # Patches may change the batch or the type, which the fused add does not follow.
        tokens, normed = block.kit.layer_norm(own.norm, *_addable(tokens, update))
        update = self._attend("attn1", own, normed, normed, extra)
        if "middle_patch" in self._patches:
            tokens, update = update + tokens, None
            for patch in self._patches["middle_patch"]:
                tokens = patch(tokens, extra)
        tokens, normed = block.kit.layer_norm(block.cross.norm, *_addable(tokens, update))
        return block.feed_forward(*_addable(tokens, self._attend("attn2", block.cross, normed, context, extra)))

    def _attend(self, name: str, layers: AttentionLayers, normed: Tensor, source: Tensor, extra: Any) -> Tensor:
        patches, replacement = self._patches.get(f"{name}_patch", ()), self._replacement(name)
        if name == "attn1" and not patches and replacement is None and OVERRIDE not in self._options:
            result = self._block.attend_to_self(normed)
        else:
            keys, values = source, source
            for patch in patches:
                normed, keys, values = patch(normed, keys, values, extra)
            keys = normed if keys is None else keys
            projected = layers.query(normed), layers.key(keys), layers.value(keys if values is None else values)
            result = layers.output(self._mix(projected, layers.heads, replacement, extra))
        for patch in self._patches.get(f"{name}_output_patch", ()):
            result = patch(result, extra)
        return result

    def _mix(self, projected: tuple[Tensor, Tensor, Tensor], heads: int, replacement: Any, extra: Any) -> Any:
        if replacement is not None:
            return replacement(*projected, extra)
        return host_attention(*projected, heads, self._precision, self._options)

    def _replacement(self, name: str) -> Any:
        by_place = self._options.get("patches_replace", {}).get(name, {})
        place = self._options.get("block")
        exact = place and (place[0], place[1], self._options["block_index"])
        return by_place.get(exact, by_place.get(place))


def _addable(tokens: Tensor, update: Tensor | None) -> tuple[Tensor, Any]:
    if update is None or (update.shape, update.dtype) == (tokens.shape, tokens.dtype):
        return tokens, update
    return update + tokens, None
