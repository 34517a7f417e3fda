"""Runs other nodes' attention patches inside our transformer blocks, as ComfyUI's blocks would."""

from typing import Any

from torch import Tensor

from ..blocks import AttentionLayers, TransformerBlock
from .attention import host_attention

OVERRIDE = "optimized_attention_override"
_EARLIER_PATCHES = frozenset(("attn1_patch", "attn1_output_patch", "middle_patch"))
_CROSS_PATCHES = frozenset(("attn2_patch", "attn2_output_patch"))
ATTENTION_PATCHES = _EARLIER_PATCHES | _CROSS_PATCHES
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
        around_cross_attention = self._replacement("attn2") is not None or not _CROSS_PATCHES.isdisjoint(self._patches)
        return around_cross_attention or self._is_touched_earlier()

    def up_to_feed_forward(
        self, tokens: Tensor, update: Tensor | None, context: Tensor, unfinished: TransformerBlock | None
    ) -> tuple[Tensor, Tensor]:
        """`unfinished` is the block before, if its feed-forward has still to run. Ours is left likewise.

        So all that lies between two patched cross-attentions is one piece, which a graph can replay.
        """
        block, own = self._block, self._block.own
        extra = {name: value for name, value in self._options.items() if name not in ("patches", "patches_replace")}
        extra.update(n_heads=own.heads, dim_head=own.query.shape[0] // own.heads, attn_precision=self._precision)
        if self._is_touched_earlier():
            tokens, normed = self._up_to_cross_attention(*finish(unfinished, tokens, update), extra)
        else:
            tokens, normed = block.kit.pieces.run(
                (unfinished, block),
                lambda inputs: block.up_to_cross_attention(*finish(unfinished, *inputs)),
                (tokens, update),
            )
        return tokens, self._attend("attn2", block.cross, normed, context, extra)

    def _is_touched_earlier(self) -> bool:
        replaced = self._replacement("attn1") is not None or OVERRIDE in self._options
        return replaced or not _EARLIER_PATCHES.isdisjoint(self._patches)

    def _up_to_cross_attention(self, tokens: Tensor, update: Tensor | None, extra: Any) -> tuple[Tensor, Tensor]:
        block = self._block
        tokens, normed = block.kit.layer_norm(block.own.norm, tokens, update)
        update = self._attend("attn1", block.own, normed, normed, extra)
        if "middle_patch" in self._patches:
            tokens, update = update + tokens, None
            for patch in self._patches["middle_patch"]:
                tokens = patch(tokens, extra)
        return block.kit.layer_norm(block.cross.norm, *_addable(tokens, update))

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


def finish(block: TransformerBlock | None, tokens: Tensor, update: Tensor | None) -> tuple[Tensor, Any]:
    """Run the feed-forward that `up_to_feed_forward` left, if there is one."""
    return (tokens, update) if block is None else block.feed_forward(*_addable(tokens, update))


def _addable(tokens: Tensor, update: Tensor | None) -> tuple[Tensor, Any]:
    """Patches may change the batch or the type, which the fused add does not follow."""
    if update is None or (update.shape, update.dtype) == (tokens.shape, tokens.dtype):
        return tokens, update
    return update + tokens, None
