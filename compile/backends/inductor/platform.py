"""What Inductor needs on Windows and on older releases of torch."""

import importlib.util
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...utils.outcome import BackendError, Cause, Unsupported

# Their static launcher reads a stream's handle as a C long, which has 32 bits on Windows.
_OVERFLOWING_LAUNCHER = ("2.8.", "2.9.")

_lock = threading.Lock()
_limits_found: list[int] = []


def require_inductor() -> None:
    """Raises `BackendError` before torch 2.6, whose Inductor cannot cache a build that has a pass of ours."""
    if importlib.util.find_spec("torch._inductor.custom_graph_pass") is None:
        raise BackendError(f"PyTorch {torch.__version__} is too old for Inductor; for more speed update PyTorch")


def require_stand_ins() -> None:
    """Raises `Unsupported` before torch 2.8, where Dynamo would compile anew for each object that a block calls."""
    if torch.__version__ < "2.8":
        words = f"PyTorch {torch.__version__} is too old to compile blocks that call other code; update PyTorch"
        raise Unsupported(words, Cause.FOREIGN_CODE)


@contextmanager
def shape_limit(most: int) -> Iterator[None]:
    """Lets Dynamo compile a function for `most` shapes.

    In older torch all threads share the limit, so the last card's thread to leave puts back what the first one found.
    """
    from torch._dynamo import config

    name = "recompile_limit" if hasattr(config, "recompile_limit") else "cache_size_limit"
    with _lock:
        _limits_found.append(getattr(config, name))
        setattr(config, name, most)
    try:
        yield
    finally:
        with _lock:
            found = _limits_found.pop()
            if not _limits_found:
                setattr(config, name, found)


def platform_options() -> dict[str, Any]:
    """Inductor's options that this system needs, whatever the user has set."""
    if sys.platform != "win32":
        return {}
    # A kernel's files are named after every operation in it, and a path ends at 260 characters.
    options = {"triton.descriptive_names": False}
    if torch.__version__.startswith(_OVERFLOWING_LAUNCHER):
        options["use_static_cuda_launcher"] = False
    return options
