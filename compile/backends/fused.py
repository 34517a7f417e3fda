"""The back end of our own Triton kernels."""

import functools
import importlib
import os
import shutil
import sys
import sysconfig
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import torch

from ..cache import Cache
from ..status import Status, summary
from .base import Backend, BackendError, Target

_KERNELS = ("group_norm", "layer_norm", "geglu", "bias_residual")
_SAMPLE_WIDTH = 256


def interpreting() -> bool:
    """Whether Triton runs kernels in Python on the CPU, as the tests do without a GPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"


class FusedBackend(Backend):
    name = "fused"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        _require_triton()
        settings = target.settings
        self._kernels = [name for name in _KERNELS if getattr(settings.fusions, name)]
        if not settings.channels_last and "group_norm" in self._kernels:
            self._kernels.remove("group_norm")
        for name in self._kernels:
            setattr(self, name, getattr(importlib.import_module(f"..kernels.{name}", __package__), name))

    def build(self, status: Status) -> None:
        if interpreting():
            return
        cache = self.target.cache
        with status.working("Building kernels"):
            try:
                self._build_in(cache, status)
            except torch.OutOfMemoryError:
                raise
            except Exception as first_error:
                try:
                    self._build_in(cache.spare(), status, even_over_users=True)
                except Exception as error:
                    raise BackendError(_explain(error)) from error
                cache.clear_builds()
                status.note(f"the build cache failed ({summary(first_error)}); check that {cache.root} is writable")

    def _build_in(self, cache: Cache, status: Status, even_over_users: bool = False) -> None:
        """Run each kernel once on a small sample, all at the same time."""
        from ..kernels.launch import Kernel

        with cache.in_use(even_over_users), ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            builds, loads = Kernel.builds, Kernel.cache_loads
            importlib.import_module("triton").runtime.driver.active.get_current_target()
            units = [pool.submit(self._on_device, sample) for sample in self._samples()]
            try:
                while wait(units, timeout=0.1).not_done:
                    self.target.poll_cancel()
            finally:
                pool.shutdown(cancel_futures=True)
            for unit in units:
                unit.result()
        status.builds += Kernel.builds - builds
        status.cache_loads += Kernel.cache_loads - loads
        if Kernel.builds > builds:
            cache.trim()

    def _on_device(self, sample: Callable[[], object]) -> None:
        with torch.cuda.device(self.target.device):
            sample()
            torch.cuda.synchronize()

    def _samples(self) -> list[Callable[[], object]]:
        zeros = functools.partial(torch.zeros, dtype=self.target.dtype, device=self.target.device)

        def layer_norm(width: int) -> object:
            return self.layer_norm(zeros(1, width), zeros(width), zeros(width), 1.0)

        width = _SAMPLE_WIDTH
        samples: dict[str, list[Callable[[], object]]] = {
            "group_norm": [lambda: self.group_norm(zeros(1, width, 2, 2), 32, zeros(width), zeros(width), 1.0)],
            "layer_norm": [functools.partial(layer_norm, each) for each in sorted(self.layer_norm_widths)],
            "geglu": [lambda: self.geglu(zeros(1, width))],
            "bias_residual": [lambda: self.bias_residual(zeros(1, width), zeros(width))],
        }
        return [sample for name in self._kernels for sample in samples[name]]


def _require_triton() -> None:
    package = "triton-windows" if sys.platform == "win32" else "triton"
    try:
        version = importlib.import_module("triton").__version__
    except Exception as error:
        state = "is not installed" if isinstance(error, ModuleNotFoundError) else f"does not load ({summary(error)})"
        raise BackendError(f"Triton {state}; for more speed install {package} into ComfyUI's Python") from error
    if tuple(int(part) for part in version.split(".")[:2]) < (3, 3):
        raise BackendError(f"Triton {version} is too old; for more speed update PyTorch and {package}")


def _explain(error: Exception) -> str:
    compilers = (os.environ["CC"],) if "CC" in os.environ else ("gcc", "clang", "cl")
    if not Path(sysconfig.get_paths()["include"], "Python.h").exists():
        return "Triton needs Python's headers; install python3-dev, or add include and libs to the portable Python"
    if sys.platform != "win32" and not any(map(shutil.which, compilers)):
        return "Triton needs a C compiler; install gcc or clang, or set CC to one"
    if torch.version.hip is None and torch.cuda.get_device_capability() < (7, 5):
        return "Triton does not support this card; nothing to do"
    return f"the kernels did not build ({summary(error)}); reinstall the Triton that matches your PyTorch"
