"""Triton's language where it loads. Without it a kernel's module still imports, and launches what was prebuilt."""

from types import SimpleNamespace
from typing import Any

tl: Any
jit: Any
try:
    import triton.language as tl  # type: ignore[no-redef]
    from triton import jit  # type: ignore[no-redef]
except Exception:  # On Windows a Triton for another torch fails with an OSError.
    tl, jit = SimpleNamespace(tensor=Any, constexpr=Any), lambda function: function
