"""ONNX Runtime's execution providers: which are here, and how a session is opened on each."""

import importlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from ...status.status import summary
from ...utils.outcome import BackendError
from .tensorrt import Profile, tensorrt_options

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

# Its CUDA must be torch's, whose libraries it uses. Releases from 1.27 are built for CUDA 13.
_FOR_CUDA = {"12": '"onnxruntime-gpu>=1.24,<1.27"', "13": '"onnxruntime-gpu>=1.27"'}


@dataclass(frozen=True)
class Provider:
    name: str
    """ONNX Runtime's name for it."""
    package: str
    """What to hand to pip."""
    opset: int = 20
    reads_gpu_memory: bool = True
    """Whether it can work on torch's GPU tensors where they lie."""
    has_unet_kernels: bool = True
    """Whether it runs ONNX Runtime's own attention, and the operators that its UNet optimiser puts in."""
    has_graphs: bool = False
    """Whether we have it record CUDA graphs."""


# Opset 23 has attention as one operator. With it, the CUDA provider gives SD1.5 values that are not finite.
PROVIDERS = {
    "cpu": Provider("CPUExecutionProvider", "onnxruntime", 23, reads_gpu_memory=False, has_unet_kernels=False),
    "cuda": Provider("CUDAExecutionProvider", "{runtime}", has_graphs=True),
    "tensorrt": Provider("TensorrtExecutionProvider", '{runtime} "tensorrt-cu{cuda}==10.*"', has_unet_kernels=False),
    "rocm": Provider("ROCMExecutionProvider", "onnxruntime-rocm 1.22 or older"),
    "migraphx": Provider("MIGraphXExecutionProvider", "onnxruntime-migraphx", has_unet_kernels=False),
    "directml": Provider("DmlExecutionProvider", "onnxruntime-directml", reads_gpu_memory=False),
}


def packages_for(key: str) -> str:
    cuda = (torch.version.cuda or "13").partition(".")[0]
    return PROVIDERS[key].package.format(runtime=_FOR_CUDA.get(cuda, "onnxruntime-gpu"), cuda=cuda)


def _how_to_install() -> str:
    key = ("migraphx" if torch.version.hip else "cuda") if torch.cuda.is_available() else "cpu"
    python = "Python 3.11 or newer, then " * (sys.version_info < (3, 11))
    return f"{python}pip install onnx onnxscript {packages_for(key)}"


def require_runtime() -> ModuleType:
    """The `onnxruntime` module, with its telemetry off. Raises `BackendError`."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read on import.
    for name in ("onnx", "onnxscript", "onnxruntime"):
        try:
            module = importlib.import_module(name)
        except Exception as error:
            state = "is not installed" if isinstance(error, ModuleNotFoundError) else f"fails ({summary(error)})"
            raise BackendError(f"{name} {state}; the onnxruntime back end needs: {_how_to_install()}") from error
    module.disable_telemetry_events()
    return module


def available_providers() -> list[str]:
    built_in = require_runtime().get_available_providers()
    return [key for key, provider in PROVIDERS.items() if provider.name in built_in]


def choose_provider(wanted: str, device: torch.device) -> str:
    """For a model on a GPU, "auto" never means the CPU. Raises `BackendError`."""
    on_gpu = ["migraphx", "rocm", "directml"] if torch.version.hip else ["cuda", "directml"]
    candidates = [wanted] if wanted != "auto" else on_gpu if device.type == "cuda" else ["directml", "cpu"]
    available = available_providers()
    for key in candidates:
        if key in available:
            return key
    raise BackendError(
        f"this ONNX Runtime has no {candidates[0]} provider; install {packages_for(candidates[0])} "
        f"in its place, or set provider to {' or '.join(available)}"
    )


def provider_options(
    key: str, device: torch.device, dtype: torch.dtype, export: Path, profile: Profile
) -> dict[str, dict[str, object]]:
    """The providers of a session, the first choice first."""
    card: dict[str, object] = {} if key == "cpu" else {"device_id": device.index or 0}
    # An exhaustive search would be repeated for each new size.
    cuda = {**card, "cudnn_conv_algo_search": "HEURISTIC"}
    if key != "tensorrt":
        return {PROVIDERS[key].name: cuda if key == "cuda" else card}
    return {PROVIDERS[key].name: card | tensorrt_options(export, profile, device, dtype), PROVIDERS["cuda"].name: cuda}


def open_session(
    file: Path, key: str, device: torch.device, dtype: torch.dtype, profile: Profile, with_graphs: bool
) -> "InferenceSession":
    runtime = require_runtime()
    options = runtime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs the cores in between.
    if key == "directml":
        options.enable_mem_pattern = False
        options.execution_mode = runtime.ExecutionMode.ORT_SEQUENTIAL
    providers = provider_options(key, device, dtype, file.parent, profile)
    if with_graphs:
        providers[PROVIDERS[key].name]["enable_cuda_graph"] = "1"
    session = runtime.InferenceSession(str(file), options, providers=list(providers.items()))
    # Left alone, ONNX Runtime would go on without a word on the CPU.
    session.disable_fallback()
    if session.get_providers()[0] != PROVIDERS[key].name:
        raise BackendError(
            f"ONNX Runtime's {key} provider did not start; with this PyTorch it needs {packages_for(key)}"
        )
    return session
