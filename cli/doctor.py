"""Says what works with this Python, and how to get the rest. It downloads and changes nothing."""

import importlib
import os
import platform
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ..bench.places import CommandError, typed_path
from ..compile.comfyui.ui import diagnostics
from ..compile.status.status import Status
from .environment import given_host
from .install import custom_nodes_of, installed_copies


def doctor(host: str | None) -> None:
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}: {sys.executable}")
    checks: dict[str, Callable[[], str]] = {
        "ComfyUI": partial(_comfyui, host),
        "its version": partial(_version, host),
        "PyTorch": diagnostics.pytorch,
        "CUDA graphs": diagnostics.gpu,
        "fused": _fused,
        "NVRTC": diagnostics.nvrtc,
        "inductor": diagnostics.inductor,
        "nexfort": _nexfort,
        "onnxruntime": _onnxruntime,
        "diffusers": _diffusers,
    }
    for name, check in checks.items():
        print(f"{name:13}{diagnostics.answer(check)}", flush=True)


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
    return diagnostics.host_version(comfy)


def _comfyui(folder: str | None) -> str:
    host = _host(folder)
    copies = installed_copies(custom_nodes_of(host))
    if not copies:
        raise CommandError(f'{host} lacks the nodes; run: quickstep install "{host}"')
    if len(copies) > 1:
        raise CommandError(f"{host} has the nodes more than once; keep one of {', '.join(c.name for c in copies)}")
    return f"the nodes are in {copies[0]}"


def _fused() -> str:
    """Loads or builds the kernels, and runs them."""
    import torch

    from ..compile.cache.store import Cache
    from ..compile.config.settings import Settings
    from ..compile.config.target import Target
    from ..compile.ops.fused import FusedOperations
    from ..compile.ops.triton_support import why_no_triton

    diagnostics.gpu()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        target = Target(Settings(), torch.float16, torch.device("cuda", 0), Cache(Path(scratch)), lambda: None)
        FusedOperations(target).build(Status())
    if reason := why_no_triton():
        return f"the prebuilt kernels run. {reason}"
    return f"the kernels build with Triton {importlib.import_module('triton').__version__}"


def _nexfort() -> str:
    from ..compile.backends.nexfort import require_nexfort

    require_nexfort()
    return str(importlib.import_module("nexfort").__version__)


def _onnxruntime() -> str:
    from ..compile.backends.onnx.providers import available_providers, require_runtime

    return f"{require_runtime().__version__}, providers: {', '.join(available_providers())}"


def _diffusers() -> str:
    for name in ("torch", "transformers", "diffusers"):
        module = importlib.import_module(name)
    return str(module.__version__)
