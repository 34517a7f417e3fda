"""The kernels build for every card that we name, though no such card is here."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

TARGETS = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_120", "gfx1100")
KERNELS = {
    "_measure",
    "_normalise",
    "_normalise_group",
    "_layer_norm",
    "_gate",
    "_add",
    "_conv_epilogue",
    "_interleave_upsample",
    "_unfold",
    "_unfold_by_channel",
    "_rms_norm",
    "_unpack_gguf",
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "dtype", ["float16", *(pytest.param(each, marks=pytest.mark.slow) for each in ("bfloat16", "float32"))]
)
@pytest.mark.thorough
def test_every_kernel_builds(target, dtype, tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, str(Path(__file__).parents[1] / "support" / "build_for_target.py"), target, dtype]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    sizes = dict(line.split() for line in done.stdout.splitlines())
    matmuls = {"_multiply_and_gate", "_attend", "_unpack_gguf_with_lora"}
    matmuls |= {"_multiply_and_gate_tiles"} if target == "sm_90" else set()
    int8 = set() if target == "sm_75" else {"_multiply_int8"}
    tf32 = {"_convolve_joined"} if dtype == "float32" and target not in ("sm_75", "gfx1100") else set()
    assert set(sizes) == KERNELS | int8 | tf32 | (set() if dtype == "float32" or target == "sm_75" else matmuls)
    assert all(int(size) > 1000 for size in sizes.values())
