"""Learns which linear layers a block calls with keywords, such as an activation for the host to fold into them.

Only the host's own layer knows what a keyword means. So such a layer is not borrowed, and loads its weight itself.
"""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import nn

_paths: "weakref.WeakKeyDictionary[type, frozenset[str]]" = weakref.WeakKeyDictionary()


def layers_given_keywords(block: nn.Module) -> frozenset[str]:
    """Their paths, as far as the self-checks of this class of block have shown them."""
    return _paths.get(type(block), frozenset())


@contextmanager
def noting_keywords(block: nn.Module, layers: dict[str, nn.Module]) -> Iterator[None]:
    """Surrounds a call of the host's `block`. `layers` are its linear ones, by their paths."""

    def note(path: str, layer: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if args and kwargs:
            _paths[type(block)] = layers_given_keywords(block) | {path}

    with ExitStack() as hooks:
        for path, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(note, path), with_kwargs=True))
        yield
