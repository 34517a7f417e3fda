"""Tells when a model has been dropped."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn


def when_dropped(module: nn.Module, patcher: Any, forget: Callable[[], object]) -> None:
    """Calls `forget` when `module` dies, and when the loader's patcher, which all its clones hold, does.

    The first alone may never happen: we hold the module's attributes, and another pack's may refer back to it.
    """
    while getattr(patcher, "parent", None) is not None:
        patcher = patcher.parent
    for owner in (module, patcher):
        weakref.finalize(owner, forget).atexit = False
