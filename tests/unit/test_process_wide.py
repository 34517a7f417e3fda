"""What Quickstep prepares for its own builds leaves the rest of the process alone."""

import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from comfyui_quickstep.bench.places import PACK
from comfyui_quickstep.compile.backends.inductor.capturable import capturable
from torch._inductor.codecache import PyCodeCache

GENERATED = """
from types import SimpleNamespace
triton_kernel = original = SimpleNamespace(run=lambda: "ran")
def call(): return triton_kernel.run()
"""

PRELOADER = """
import importlib.util, sys, psutil
sys.modules["pack"] = importlib.util.module_from_spec(importlib.util.spec_from_file_location("pack", sys.argv[1]))
from pack.compile.ops.preload import preload
preload(inductor=True).join()
print("torch._inductor.compile_fx" in sys.modules, len(psutil.Process().children()))
"""


def load_generated_code():
    return PyCodeCache.load(f"{GENERATED}# {uuid.uuid4()}")


def test_a_build_edits_no_module_that_another_thread_loads_meanwhile(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    listed = PyCodeCache.modules
    with capturable(), ThreadPoolExecutor(1) as other:
        ours, theirs = load_generated_code(), other.submit(load_generated_code).result()
    assert ours.triton_kernel is not ours.original and theirs.triton_kernel is theirs.original
    assert PyCodeCache.modules is listed and listed[-2:] == [ours, theirs]


def test_preloading_imports_inductor_and_starts_no_process():
    pytest.importorskip("triton")
    environment = {**os.environ, "TORCHINDUCTOR_COMPILE_THREADS": "2"}
    command = [sys.executable, "-B", "-c", PRELOADER, PACK / "__init__.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["True", "0"], done.stderr
