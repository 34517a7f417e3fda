"""What Inductor needs of torch, and on Windows."""

import sys

import torch

from ...utils.outcome import BackendError

# Their static launcher reads a stream's handle as a C long, which has 32 bits on Windows.
_OVERFLOWING_LAUNCHER = ("2.8.", "2.9.")


def require_inductor() -> None:
    """nexfort needs an old torch, in which our other back ends must stay off."""
    if torch.__version__ < "2.8":
        raise BackendError(f"PyTorch {torch.__version__} is too old for Inductor; update PyTorch")


def platform_options() -> dict[str, object]:
    """Inductor's options that this system needs, whatever the user has set."""
    if sys.platform != "win32":
        return {}
    # A kernel's files are named after every operation in it, and a path ends at 260 characters.
    options: dict[str, object] = {"triton.descriptive_names": False}
    if torch.__version__.startswith(_OVERFLOWING_LAUNCHER):
        options["use_static_cuda_launcher"] = False
    return options
