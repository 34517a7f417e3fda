"""Runs other nodes' attention patches inside our transformer blocks, as ComfyUI's blocks would."""

import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ....modeling.blocks import AttentionLayers, TransformerBlock
from ....modeling.pieces import Pieces
from ...attention import ATTENTION_OVERRIDE, host_attention
from ...protocols import Options

Patch = Callable[..., Tensor]

_EARLIER_PATCHES = frozenset(("attn1_patch", "attn1_output_patch", "middle_patch"))
_CROSS_PATCHES = frozenset(("attn2_patch", "attn2_output_patch"))
ATTENTION_PATCHES = _EARLIER_PATCHES | _CROSS_PATCHES
BLOCK_PATCHES = frozenset(
    ("emb_patch", "input_block_patch", "input_block_patch_after_skip", "middle_block_after_patch", "output_block_patch")
)
REPLACEMENTS = frozenset(("attn1", "attn2"))
KNOWN_PATCHES = ATTENTION_PATCHES | BLOCK_PATCHES | REPLACEMENTS | {ATTENTION_OVERRIDE}


class Stream(NamedTuple):
    """Tokens on their way through a stack of blocks."""

    tokens: Tensor
    update: Tensor | None = None
    """The result of a patched cross-attention, still to be added."""
    unfinished: TransformerBlock | None = None
    """The block whose feed-forward comes after that."""
    is_projected: bool = True
    """Whether `update` has been through the cross-attention's last layer."""

    def finish(self) -> Tensor:
        if self.update is None or self.unfinished is None:
            return self.tokens
        update = self.update if self.is_projected else self.unfinished.cross.output.forward(self.update)
        return self.unfinished.feed_forward(update + self.tokens)


class PatchedBlock:
    """One call of one transformer block. All that lies between two patches runs as a piece."""

    def __init__(self, block: TransformerBlock, precision: object, options: Options, pieces: Pieces) -> None:
        self._block, self._precision, self._options = block, precision, options
        self._pieces, self._run = pieces, pieces.run
        self._patches = options.get("patches", {})

    def is_touched(self) -> bool:
        around_cross_attention = self._replacement("attn2") is not None or not _CROSS_PATCHES.isdisjoint(self._patches)
        return around_cross_attention or self._is_touched_earlier()

    def up_to_feed_forward(
        self, stream: Stream, context: Tensor, project_context: Callable[[], tuple[Tensor, Tensor]]
    ) -> Stream:
        """The rest is left to the next block, so that all between two patched cross-attentions is one piece."""
        block, own, cross = self._block, self._block.own, self._block.cross
        extra = {name: value for name, value in self._options.items() if name not in ("patches", "patches_replace")}
        extra.update(n_heads=own.heads, dim_head=own.query.shape[0] // own.heads, attn_precision=self._precision)
        is_bare, earlier = _CROSS_PATCHES.isdisjoint(self._patches), stream[2:]

        def with_query(tokens: Tensor) -> tuple[Tensor, Tensor]:
            normed = cross.norm.forward(tokens)
            return tokens, cross.query.forward(normed) if is_bare else normed

        if self._is_touched_earlier():
            tokens, query = self._run(with_query, self._attend_to_self(self._run(Stream.finish, stream), extra))
        else:
            tokens, query = self._run(
                lambda inputs: with_query(block.attend_to_self(Stream(inputs[0], inputs[1], *earlier).finish())),
                stream[:2],
                graph_name=(*earlier, block, is_bare),
            )
        if not is_bare:
            return Stream(tokens, self._attend("attn2", cross, query, context, extra), block)
        key, value = self._run(lambda _: [each.contiguous() for each in project_context()], None)
        mixed = self._mix((query, key, value), cross.heads, self._replacement("attn2"), extra)
        return Stream(tokens, mixed, block, is_projected=False)

    def _is_touched_earlier(self) -> bool:
        replaced = self._replacement("attn1") is not None or ATTENTION_OVERRIDE in self._options
        return replaced or not _EARLIER_PATCHES.isdisjoint(self._patches)

    def _attend_to_self(self, tokens: Tensor, extra: Options) -> Tensor:
        own = self._block.own
        normed = self._run(own.norm.forward, tokens)
        tokens = self._run(tokens.add, self._attend("attn1", own, normed, normed, extra))
        for patch in self._patches.get("middle_patch", ()):
            tokens = patch(tokens, extra)
        return tokens

    def _attend(self, name: str, layers: AttentionLayers, normed: Tensor, source: Tensor, extra: Options) -> Tensor:
        keys, values, usual_sizes = source, source, (*normed.shape, *source.shape)
        for patch in self._patches.get(f"{name}_patch", ()):
            normed, keys, values = patch(normed, keys, values, extra)
        keys = normed if keys is None else keys
        values = keys if values is None else values
        if any(map(operator.gt, (*normed.shape, *keys.shape), usual_sizes)):
            self._pieces.note_added_work()
        projected = self._run(lambda _: (layers.query(normed), layers.key(keys), layers.value(values)), None)
        result = self._run(layers.output.forward, self._mix(projected, layers.heads, self._replacement(name), extra))
        for patch in self._patches.get(f"{name}_output_patch", ()):
            result = patch(result, extra)
        return result

    def _mix(
        self, projected: tuple[Tensor, Tensor, Tensor], heads: int, replacement: Patch | None, extra: Options
    ) -> Tensor:
        if replacement is not None:
            return replacement(*projected, extra)
        attend = partial(host_attention, *projected, heads, self._precision)
        return attend(self._options) if ATTENTION_OVERRIDE in self._options else self._run(attend, self._options)

    def _replacement(self, name: str) -> Patch | None:
        by_place = self._options.get("patches_replace", {}).get(name, {})
        place = self._options.get("block")
        exact = place and (place[0], place[1], self._options["block_index"])
        patch: Patch | None = by_place.get(exact, by_place.get(place))
        return patch
