"""Runs the kernels that come as PTX, which NVIDIA's driver compiles by itself. `run.py kernels` writes them."""

import ctypes
import functools
import json
import lzma
import struct
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import torch

FOLDER = Path(__file__).with_name("ptx")
ARCHITECTURES = (80, 75)
"""A card takes the first that it has reached. Later ones have instructions that no other card can load."""
_SHARED_WITHOUT_ASKING = 48 * 1024
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_NO_CONTEXT = 201
_SLOTS = {"i32": "i4x", "fp32": "f4x"}

_reading = threading.Lock()


class Build(TypedDict):
    """One variant of a kernel, as its file holds it."""

    name: str
    ptx: str
    warps: int
    shared: int
    parameters: int


def file_for(architecture: int) -> Path:
    return FOLDER / f"sm_{architecture}.json.xz"


def architecture_of(device: torch.device | int) -> int | None:
    if torch.version.cuda is None or getattr(device, "type", "cuda") != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return next((each for each in ARCHITECTURES if each <= 10 * major + minor), None)


def load(variant: str, types: Sequence[str], device: int) -> "Function | None":
    """`variant` names a kernel, its arguments' `types` and its constants."""
    if (architecture := architecture_of(device)) is None:
        return None
    with _reading:
        build = builds_for(architecture).get(variant)
    return None if build is None else Function(build, types, device)


@functools.cache
def builds_for(architecture: int) -> dict[str, Build]:
    builds: dict[str, Build] = json.loads(lzma.decompress(file_for(architecture).read_bytes()))
    return builds


class Function:
    """One kernel on one device, which must be the current one."""

    def __init__(self, build: Build, types: Sequence[str], device: int) -> None:
        self._device, self._threads, self._shared = device, 32 * build["warps"], build["shared"]
        self._function, module, driver = ctypes.c_void_p(), ctypes.c_void_p(), cuda_driver()
        _use_torchs_context(device)
        _check(driver.cuModuleLoadData(ctypes.byref(module), build["ptx"].encode()))
        _check(driver.cuModuleGetFunction(ctypes.byref(self._function), module, build["name"].encode()))
        if self._shared > _SHARED_WITHOUT_ASKING:
            _check(driver.cuFuncSetAttribute(self._function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, self._shared))
        self._layout = struct.Struct("<" + "".join(_SLOTS.get(each, "Q") for each in types))
        # Triton adds parameters for scratch memory, which our kernels never use. Their slots stay null.
        self._slots = (ctypes.c_uint64 * build["parameters"])()
        first = ctypes.addressof(self._slots)
        self._pointers = (ctypes.c_void_p * len(self._slots))(*range(first, first + 8 * len(self._slots), 8))
        self._launching = threading.Lock()

    def __call__(self, programs: int, arguments: Sequence[int | float]) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        shape = (programs, 1, 1, self._threads, 1, 1, self._shared)
        with self._launching:
            self._layout.pack_into(self._slots, 0, *arguments)
            launch = (self._function, *shape, stream, self._pointers, None)
            if (code := cuda_driver().cuLaunchKernel(*launch)) == _NO_CONTEXT:
                _use_torchs_context(self._device)
                code = cuda_driver().cuLaunchKernel(*launch)
            _check(code)


def _use_torchs_context(device: int) -> None:
    """A thread has none before its first call of the CUDA runtime."""
    torch.cuda.current_stream(device).query()


@functools.cache
def cuda_driver() -> ctypes.CDLL:
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    driver.cuLaunchKernel.argtypes = [ctypes.c_void_p, *[ctypes.c_uint] * 7, *[ctypes.c_void_p] * 3]
    return driver


def _check(code: int) -> None:
    if code:
        words = ctypes.c_char_p()
        cuda_driver().cuGetErrorString(code, ctypes.byref(words))
        raise RuntimeError(f"the driver refused a kernel: {(words.value or b'').decode()} ({code})")
