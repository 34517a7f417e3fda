"""Loads and launches kernels through NVIDIA's driver, on torch's current stream."""

import ctypes
import functools
import sys

import torch

_SHARED_WITHOUT_ASKING = 48 * 1024
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_NO_CONTEXT = 201


class Function:
    """One kernel on one device, which must be the current one. `image` is PTX or a cubin."""

    def __init__(self, image: bytes, name: str, device: int, threads: int, shared_bytes: int = 0) -> None:
        self._device, self._block = device, (threads, 1, 1, shared_bytes)
        self._function, module, driver = ctypes.c_void_p(), ctypes.c_void_p(), cuda_driver()
        _use_torchs_context(device)
        _check(driver.cuModuleLoadData(ctypes.byref(module), image))
        _check(driver.cuModuleGetFunction(ctypes.byref(self._function), module, name.encode()))
        if shared_bytes > _SHARED_WITHOUT_ASKING:
            _check(driver.cuFuncSetAttribute(self._function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes))

    def launch(self, grid: tuple[int, ...], parameters: object) -> None:
        """`parameters` points to the address of each of the kernel's parameters."""
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        launch = (self._function, *grid, *self._block, stream, parameters, None)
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
