"""Says what works with this Python, and how to get the rest. It downloads and changes nothing."""

import importlib
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ..bench.places import CommandError, typed_path
from ..compile.comfyui.host_source import optimisations_off
from ..compile.core.status import Status, summary
from .environment import given_host
from .install import custom_nodes_of, installed_copies


def doctor(host: str | None) -> None:
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}: {sys.executable}")
    checks: dict[str, Callable[[], str]] = {
        "ComfyUI": partial(_comfyui, host),
        "its version": partial(_version, host),
        "PyTorch": _torch,
        "CUDA graphs": _gpu,
        "fused": _fused,
        "inductor": _inductor,
        "nexfort": _nexfort,
        "onnxruntime": _onnxruntime,
        "diffusers": _diffusers,
    }
    for name, check in checks.items():
        try:
            answer = f"yes  {check()}"
        except ModuleNotFoundError as error:
            remedy = "run this with ComfyUI's Python, or: pip install" if error.name == "torch" else "pip install"
            answer = f"no   needs {error.name}; {remedy} {error.name}"
        except Exception as error:
            is_ours = type(error).__name__ in ("BackendError", "CommandError")
            answer = f"no   {error if is_ours else summary(error)}"
        print(f"{name:13}{answer}", flush=True)


def _host(folder: str | None) -> Path:
    typed = folder or os.environ.get("COMFYUI_DIR")
    host = typed_path(typed).resolve() if typed else given_host(None)
    if host is None:
        raise CommandError("none is named; pass --host DIR or set COMFYUI_DIR")
    return host


def _version(folder: str | None) -> str:
    comfy = custom_nodes_of(_host(folder)).parent / "comfy"
    if not comfy.is_dir():
        raise CommandError(f"{comfy.parent} does not hold ComfyUI's code; pass --host with the folder that has main.py")
    if losses := optimisations_off(comfy):
        raise CommandError(f"it differs from those that Quickstep knows, so {'; '.join(losses)}. Update both")
    return "every optimisation is on"


def _comfyui(folder: str | None) -> str:
    host = _host(folder)
    copies = installed_copies(custom_nodes_of(host))
    if not copies:
        raise CommandError(f'{host} lacks the nodes; run: quickstep install "{host}"')
    if len(copies) > 1:
        raise CommandError(f"{host} has the nodes more than once; keep one of {', '.join(c.name for c in copies)}")
    return f"the nodes are in {copies[0]}"


def _torch() -> str:
    return str(importlib.import_module("torch").__version__)


def _gpu() -> str:
    import torch

    if not torch.cuda.is_available():
        built_for_one = torch.version.cuda or torch.version.hip
        remedy = "check the card and its driver" if built_for_one else "install a CUDA or ROCm build of PyTorch"
        raise CommandError(f"PyTorch sees no NVIDIA or AMD GPU; {remedy}")
    return torch.cuda.get_device_name()


def _fused() -> str:
    """Loads or builds the kernels, and runs them."""
    import torch

    from ..compile.config.settings import Settings
    from ..compile.config.target import Target
    from ..compile.core.cache import Cache
    from ..compile.ops.fused import FusedOperations
    from ..compile.ops.triton_support import triton_obstacle

    _gpu()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        target = Target(Settings(), torch.float16, torch.device("cuda", 0), Cache(Path(scratch)), lambda: None)
        FusedOperations(target).build(Status())
    if obstacle := triton_obstacle():
        return f"the prebuilt kernels run. {obstacle}"
    return f"the kernels build with Triton {importlib.import_module('triton').__version__}"


def _inductor() -> str:
    import torch

    from ..compile.compilers.inductor.platform import require_inductor
    from ..compile.ops.triton_support import require_triton

    require_inductor()
    if torch.cuda.is_available():
        require_triton()
        return "with Triton"
    usual = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    compiler = shutil.which(os.environ.get("CXX", usual))
    if compiler is None:
        raise CommandError(f"on a CPU it needs a C++ compiler; install {usual}, or set CXX to one")
    return f"with {compiler}"


def _nexfort() -> str:
    from ..compile.compilers.nexfort import require_nexfort

    require_nexfort()
    return str(importlib.import_module("nexfort").__version__)


def _onnxruntime() -> str:
    from ..compile.compilers.onnx.providers import available_providers, require_runtime

    return f"{require_runtime().__version__}, providers: {', '.join(available_providers())}"


def _diffusers() -> str:
    for name in ("torch", "transformers", "diffusers"):
        module = importlib.import_module(name)
    return str(module.__version__)
