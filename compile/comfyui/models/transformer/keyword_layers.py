"""Learns which linear layers a block calls with keywords, such as an activation for the host to fold into them.

Only the host's own layer knows what a keyword means. So in the next twin such a layer is opaque, and loads its weight
by itself.
"""

import weakref

from torch import Tensor, nn

from ...weights.block import BlockBinder
from ...weights.formats import Weight

_paths: "weakref.WeakKeyDictionary[type, frozenset[str]]" = weakref.WeakKeyDictionary()


def layers_given_keywords(block: nn.Module) -> frozenset[str]:
    """Their paths, as far as the calls of this class of block have shown them."""
    return _paths.get(type(block), frozenset())


class KeywordLayers:
    """Serves the call in which a layer is first given keywords."""

    def __init__(self, block: nn.Module, originals: dict[nn.Module, nn.Module], binder: BlockBinder) -> None:
        """`originals` has the host's module for each module of the twin."""
        self._block, self._originals, self._binder = block, originals, binder

    def on_the_host(self, weight: Weight, tokens: Tensor, keywords: dict[str, object]) -> Tensor:
        layer = self._originals[weight]
        paths = {path for path, each in self._block.named_modules() if each is layer}
        _paths[type(self._block)] = layers_given_keywords(self._block) | paths
        self._binder.leave_scratch_memory()
        modules = {
            name: self._originals.get(each, each) for name, each in keywords.items() if isinstance(each, nn.Module)
        }
        result: Tensor = layer(tokens, **keywords | modules)
        return result
