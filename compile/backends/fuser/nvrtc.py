"""Builds kernels with NVRTC, the CUDA compiler library that comes with torch, and loads them on the card."""

import ctypes
import functools
import hashlib
import os
import sys
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from ...cache.store import Cache
from ...ops.kernels.driver import Function
from ...utils.outcome import BackendError
from .codegen import KERNEL_NAME, Kernel
from .indexing import Grid
from .program import BuiltKernel

_OPTIONS = ("--std=c++17", "--ftz=true")
_loaded: dict[tuple[Kernel, torch.device], BuiltKernel] = {}


def library_paths(torch_folder: Path, cuda_major: str, platform: str) -> Iterator[Path]:
    """Where NVRTC may be, beside that torch. A library of another major version would not match torch's CUDA."""
    name = f"nvrtc64_{cuda_major}0_0.dll" if platform == "win32" else f"libnvrtc.so.{cuda_major}"
    yield from (torch_folder / "lib").glob(name)
    yield from sorted((torch_folder.parent / "nvidia").glob(f"*/*/**/{name}"))
    yield Path(name)  # With conda or a system-wide CUDA, the loader knows the folder.


@functools.cache
def library() -> ctypes.CDLL:
    """Raises `BackendError` if it does not load."""
    if torch.version.cuda is None:
        raise BackendError("only the builds of PyTorch for NVIDIA cards have NVRTC; nothing to do")
    path = next(library_paths(Path(torch.__file__).parent, torch.version.cuda.partition(".")[0], sys.platform))
    try:
        # NVRTC opens this second library by its name alone, which finds only one that is already loaded.
        for builtins in path.parent.glob("*nvrtc-builtins*") if path.is_absolute() else ():
            if ".alt." not in builtins.name and builtins.suffix not in (".a", ".lib"):
                ctypes.CDLL(str(builtins))
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BackendError(f"torch's compiler library {path.name} does not load; reinstall PyTorch") from error


def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def build(source: str, architecture: int) -> bytes:
    """A cubin for `sm_<architecture>`. It needs no card. Raises `BackendError`."""
    nvrtc, program = library(), ctypes.c_void_p()
    options = [each.encode() for each in (f"--gpu-architecture=sm_{architecture}", *_OPTIONS)]

    def fetched(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{what}")(program, content := ctypes.create_string_buffer(size.value))
        return content.raw

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"rows.cu", 0, None, None)
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
            log = fetched("ProgramLog").decode(errors="replace").strip("\0\n")
            first_line = log.partition("\n")[0]
            raise BackendError(f"NVRTC could not build a kernel ({first_line}); update PyTorch") from RuntimeError(log)
        return fetched("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def cubins(kernels: Collection[Kernel], architecture: int, cache: Cache) -> tuple[list[bytes], int]:
    """Those that the cache lacks are built side by side. Also returns how many those were."""

    def cubin_of(kernel: Kernel) -> tuple[bytes, bool]:
        key = hashlib.sha256(repr((kernel.source, architecture, version(), _OPTIONS)).encode()).hexdigest()[:32]
        if (stored := cache.recall_kernel(key)) is not None:
            return stored, False
        cache.remember_kernel(key, cubin := build(kernel.source, architecture))
        return cubin, True

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        results = list(pool.map(cubin_of, kernels))
    return [cubin for cubin, _ in results], sum(is_new for _, is_new in results)


def load(kernels: Collection[Kernel], device: torch.device, cache: Cache) -> tuple[dict[Kernel, BuiltKernel], int]:
    """The kernels, ready to launch on `device`, and how many of them had to be built."""
    missing = [each for each in kernels if (each, device) not in _loaded]
    major, minor = torch.cuda.get_device_capability(device)
    binaries, built = cubins(missing, 10 * major + minor, cache)
    for kernel, cubin in zip(missing, binaries, strict=True):
        _loaded[kernel, device] = functools.partial(_launch, Function(cubin, KERNEL_NAME, device.index, kernel.threads))
    return {each: _loaded[each, device] for each in kernels}, built


def _launch(function: Function, grid: Grid, operands: bytes) -> None:
    function.launch(grid, ctypes.byref(ctypes.c_char_p(operands)))
