"""Whether Triton can run here, and what to tell the user when it cannot."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import torch

from ..status.status import summary
from ..utils.outcome import BackendError
from ..utils.version import release_of
from .preload import preload

_OLDEST = (3, 3)
_TRITON_MINOR: dict[tuple[int, ...], int] = {
    (2, torch_minor): minor for torch_minor, minor in {8: 4, 9: 5, 10: 6, 11: 6, 12: 7, 13: 7, 14: 8}.items()
}


def interpreting() -> bool:
    """Whether Triton runs kernels in Python on the CPU, as the tests do without a GPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def require_triton() -> None:
    if reason := why_no_triton():
        raise BackendError(reason)


def why_no_triton() -> str | None:
    """Why Triton cannot build here, with the steps that mend it."""
    preload(inductor=False).join()
    try:
        version = importlib.import_module("triton").__version__
    except Exception as error:
        state = "is not installed" if isinstance(error, ModuleNotFoundError) else f"does not load ({summary(error)})"
        return f"Triton {state}; for more speed {_install_steps()}"
    if release_of(version) < _OLDEST:
        return f"Triton {version} is too old; for more speed {_install_steps()}"
    return None if interpreting() else _missing_tool()


def why_triton_is_evidently_missing() -> str | None:
    """As much of `why_no_triton` as shows without importing Triton, which takes seconds."""
    is_there = sys.modules.get("triton") or importlib.util.find_spec("triton")
    return _missing_tool() if is_there else f"Triton is not installed; for more speed {_install_steps()}"


def explain_build_failure(error: Exception) -> str:
    if torch.cuda.is_available() and torch.version.hip is None and torch.cuda.get_device_capability() < (7, 5):
        return "Triton does not support this card; nothing to do"
    return (
        _missing_tool()
        or f"the kernels did not build ({summary(error)}); reinstall the Triton that matches your PyTorch"
    )


def _install_steps() -> str:
    """Each torch needs its own Triton."""
    torch_release, package = release_of(torch.__version__), "triton-windows" if sys.platform == "win32" else "triton"
    if torch_release < min(_TRITON_MINOR):  # As in nexfort's environment.
        return f"update PyTorch to 2.8 or later, and install {package}"
    minor = _TRITON_MINOR.get(torch_release)
    wanted = f"{package}>=3.{minor},<3.{minor + 1}" if minor else package
    steps = f'install {package}: "{sys.executable}" -m pip install "{wanted}"'
    steps += "" if minor else f", in the version made for PyTorch {torch.__version__}"
    return steps if _has_headers() else f"{steps}, and {_header_steps()}"


def _missing_tool() -> str | None:
    compilers = (os.environ["CC"],) if "CC" in os.environ else ("gcc", "clang", "cl")
    if not _has_headers():
        return f"Triton needs Python's headers; {_header_steps()}"
    if sys.platform != "win32" and not any(map(shutil.which, compilers)):
        return "Triton needs a C compiler; install gcc or clang, or set CC to one"
    return None


def _has_headers() -> bool:
    return Path(sysconfig.get_paths()["include"], "Python.h").exists()


def _header_steps() -> str:
    python = "{}.{}".format(*sys.version_info)
    if sys.platform == "win32":
        return f"copy the include and libs folders of a full Python {python} into {sys.base_prefix}"
    return f"install python{python}-dev"
