"""Runs the fuser's generated CUDA C on a CPU, built by g++. A misaligned load or store stops the process."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

SHIM = Path(__file__).with_name("cuda_on_cpu.h").read_text("utf-8")
ENTRY = """
extern "C" int launch(const unsigned* grid, const void* operands) {
  return run_grid(quickstep_rows, THREADS, grid, operands);
}
"""
FLAGS = ("-O1", "-std=c++17", "-fno-strict-aliasing", "-fno-gnu-unique", "-fcf-protection=none", "-shared", "-fPIC")
CHECKS = ("-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error")
FOLDER = Path(tempfile.gettempdir(), "quickstep-test-kernels")
SOURCES = set()
"""Of all kernels that this process has run."""


@functools.cache
def on_the_cpu(source):
    text = SHIM + source + ENTRY
    library = FOLDER / f"{hashlib.sha256(repr((text, FLAGS, CHECKS)).encode()).hexdigest()[:24]}.so"
    if not library.exists():
        FOLDER.mkdir(exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        command = ["g++", *FLAGS, *CHECKS, "-x", "c++", "-", "-o", draft]
        done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        draft.replace(library)
    launch = ctypes.CDLL(str(library)).launch

    def run(grid, operands):
        assert launch((ctypes.c_uint * 3)(*grid), operands) == 0, "the threads of a block diverged"

    return run


def load_on_the_cpu(kernels, *_):
    """Stands in for `nvrtc.load`."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    sources = [kernel.source for kernel in kernels]
    new = len(set(sources) - SOURCES)
    SOURCES.update(sources)
    with ThreadPoolExecutor(2) as pool:
        return dict(zip(kernels, pool.map(on_the_cpu, sources), strict=True)), new


def fuse_on_the_cpu(monkeypatch, loaded):
    """Makes the pack that `loaded` imports from take a CPU for an NVIDIA card."""
    monkeypatch.setattr(loaded("compile.backends.fuser.nvrtc"), "load", load_on_the_cpu)
    monkeypatch.setattr(loaded("compile.backends.fuser.nvrtc"), "library", lambda: None)
    for home in ("compile.backends", "compile.comfyui.models.transformer", "compile.diffusers.parts"):
        monkeypatch.setattr(loaded(home), "can_fuse", lambda _: True)
