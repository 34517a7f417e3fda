"""What Inductor needs on Windows and on older releases of torch."""

import importlib.util
import sys
from contextlib import AbstractContextManager
from typing import Any

import torch

from ...core.outcome import BackendError

# Their static launcher reads a stream's handle as a C long, which has 32 bits on Windows.
_OVERFLOWING_LAUNCHER = ("2.8.", "2.9.")


def require_inductor() -> None:
    """Raises `BackendError` before torch 2.6, whose Inductor cannot cache a build that has a pass of ours."""
    if importlib.util.find_spec("torch._inductor.custom_graph_pass") is None:
        raise BackendError(f"PyTorch {torch.__version__} is too old for Inductor; for more speed update PyTorch")


def shape_limit(most: int) -> AbstractContextManager[Any]:
    """Lets Dynamo compile a function for `most` shapes."""
    from torch._dynamo import config

    name = "recompile_limit" if hasattr(config, "recompile_limit") else "cache_size_limit"
    limit: AbstractContextManager[Any] = config.patch({name: most})
    return limit


def platform_options() -> dict[str, Any]:
    """Inductor's options that this system needs, whatever the user has set."""
    if sys.platform != "win32":
        return {}
    # A kernel's files are named after every operation in it, and a path ends at 260 characters.
    options = {"triton.descriptive_names": False}
    if torch.__version__.startswith(_OVERFLOWING_LAUNCHER):
        options["use_static_cuda_launcher"] = False
    return options
