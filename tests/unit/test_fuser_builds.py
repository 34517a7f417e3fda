"""NVRTC is found, builds the fuser's kernels for every card that we name, and is not asked twice for one kernel."""

import ctypes
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from comfyui_quickstep.compile.backends.fuser import nvrtc
from comfyui_quickstep.compile.backends.fuser.codegen import Kernel, Launch
from comfyui_quickstep.compile.backends.fuser.record import record
from comfyui_quickstep.compile.backends.fuser.schedule import schedule
from comfyui_quickstep.compile.cache.store import Cache
from comfyui_quickstep.compile.ops.kernels import driver
from comfyui_quickstep.compile.utils.outcome import BackendError
from fuser.blocks import int8_layer, int8_layer_inputs, packed_block, packed_inputs
from fuser.graphs import ALL_SIZES, DEVICE, noise

needs_nvrtc = pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
ELF = b"\x7fELF"
STUB_DRIVER = """
#include <string.h>
unsigned sizes[7]; void* stream; char operand[24];
int cuModuleLoadData() { return 0; }
int cuModuleGetFunction() { return 0; }
int cuLaunchKernel(void* function, unsigned x, unsigned y, unsigned z, unsigned a, unsigned b, unsigned c,
                   unsigned shared, void* on, void** parameters, void** extra) {
  unsigned given[] = {x, y, z, a, b, c, shared};
  memcpy(sizes, given, sizeof sizes); memcpy(operand, parameters[0], sizeof operand); stream = on;
  return extra != 0;
}
"""


def kernels_of(graph, *inputs):
    steps = schedule(record(graph, inputs), DEVICE, ALL_SIZES).steps
    return {step.kernel for step in steps if isinstance(step, Launch)}


def fp8_input(x):
    return [F.gelu(F.layer_norm(x, x.shape[1:])).clamp(-448, 448).to(torch.float8_e4m3fn)]


@needs_nvrtc
@pytest.mark.parametrize("architecture", [75, 86, 89, 120])
def test_kernels_build_for_each_card(architecture, tmp_path):
    """Between them, these kernels use every conversion that differs from card to card."""
    kernels = kernels_of(packed_block, *packed_inputs(0, 4, 21))
    kernels |= kernels_of(int8_layer, *int8_layer_inputs(torch.float16))
    kernels |= kernels_of(fp8_input, noise(3, 512))
    binaries, built = nvrtc.cubins(kernels, architecture, Cache(tmp_path))
    assert built == len(kernels) >= 7 and all(each.startswith(ELF) for each in binaries)


@needs_nvrtc
def test_a_build_is_cached_by_its_source_card_and_compiler(tmp_path, monkeypatch):
    kernels, cache = kernels_of(fp8_input, noise(3, 512)), Cache(tmp_path)
    binaries, built = nvrtc.cubins(kernels, 86, cache)
    assert built == 1 and nvrtc.cubins(kernels, 86, Cache(tmp_path)) == (binaries, 0)
    assert nvrtc.cubins(kernels, 89, cache)[1] == nvrtc.cubins(kernels_of(fp8_input, noise(3, 256)), 86, cache)[1] == 1
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0))
    assert nvrtc.cubins(kernels, 86, cache)[1] == 1


@needs_nvrtc
@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-9], lambda old: old[:99] + b"?!" + old[101:]])
def test_a_damaged_build_is_made_again(damage, tmp_path):
    kernels, cache = kernels_of(fp8_input, noise(3, 512)), Cache(tmp_path)
    binaries, _ = nvrtc.cubins(kernels, 86, cache)
    (file,) = tmp_path.rglob("nvrtc/*/*")
    file.write_bytes(damage(file.read_bytes()))
    assert nvrtc.cubins(kernels, 86, cache) == (binaries, 1) and nvrtc.cubins(kernels, 86, cache)[1] == 0


@needs_nvrtc
@pytest.mark.parametrize(("body", "architecture", "cause"), [("nonsense", 86, "error"), ("", 999, "architecture")])
def test_a_failed_build_names_its_cause(body, architecture, cause):
    with pytest.raises(BackendError, match=f"NVRTC could not build.*{cause}"):
        nvrtc.build(Kernel(32, body).source, architecture)


@pytest.mark.parametrize(
    ("platform", "major", "file"),
    [
        ("win32", "12", "torch/lib/nvrtc64_120_0.dll"),
        ("win32", "13", "torch/lib/nvrtc64_130_0.dll"),
        ("win32", "13", "nvidia/cu13/bin/x86_64/nvrtc64_130_0.dll"),
        ("linux", "12", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
        ("linux", "13", "nvidia/cu13/lib/libnvrtc.so.13"),
        ("linux", "12", "torch/lib/libnvrtc.so.12"),
    ],
)
def test_the_library_is_found_in_torchs_own_folders(platform, major, file, tmp_path):
    site = tmp_path / "My ComfyUI [portable]"
    for name in (file, "torch/lib/nvrtc64_112_0.dll", "nvidia/a/lib/libnvrtc.so.11.2"):
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).touch()
    assert list(nvrtc.library_paths(site / "torch", major, platform)) == [site / file, Path(Path(file).name)]


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_the_driver_is_handed_the_operands_whole(tmp_path, monkeypatch):
    """A null byte does not end them, and a stream's handle keeps all of its 64 bits."""
    library, operand = tmp_path / "driver.so", struct.pack("QIIIi", 2**47, 0, 1, 2, -3)
    subprocess.run(["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", library], input=STUB_DRIVER, text=True, check=True)
    stub = ctypes.CDLL(str(library))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: stub)
    monkeypatch.setattr(driver, "cuda_driver", driver.cuda_driver.__wrapped__)
    monkeypatch.setattr(driver, "_use_torchs_context", lambda _: None)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 2**40 + 1, raising=False)
    nvrtc._launch(driver.Function(ELF, "name", 0, 96), (70000, 2, 3), operand)
    assert list((ctypes.c_uint * 7).in_dll(stub, "sizes")) == [70000, 2, 3, 96, 1, 1, 0]
    assert ctypes.c_void_p.in_dll(stub, "stream").value == 2**40 + 1
    assert (ctypes.c_char * 24).in_dll(stub, "operand").raw == operand
