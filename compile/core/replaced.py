"""Finds a method that was replaced on one module."""

from collections.abc import Callable
from typing import Any


def replacement(state: dict[str, Any], kind: type, name: str) -> Callable[..., Any] | None:
    """`state` is the module's `vars`. Undoing a replacement often stores the module's own method, which is none."""
    method: Any = state.get(name)
    is_own = getattr(method, "__func__", None) is getattr(kind, name) and vars(method.__self__) is state
    return None if is_own else method  # type: ignore[no-any-return]
