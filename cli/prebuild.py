"""Builds our kernels to PTX, for machines without Triton. It needs Triton, and no GPU."""

import hashlib
import json
import lzma
import re
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch

from ..compile.ops import fused
from ..compile.ops.kernels import Shapes, prebuilt
from ..compile.ops.kernels.launch import Kernel

DIGEST = prebuilt.FOLDER / "source.sha256"
_PTX_VERSION = "7.8"
"""That of CUDA 11.8. A driver refuses any later than its own, and these builds use nothing newer."""
_SHAPES = Shapes(
    transformers={(width, width // head) for width in (320, 640, 1280) for head in (64, width // 8)}
    | {(768, 12), (1536, 24)},
    group_sizes={4, 8, 16, 32, *(narrowest * times for narrowest in (10, 12) for times in (1, 2, 3, 4, 6, 8))},
    rms_norms={2**power for power in range(5, 12)},
    has_epilogues=True,
)
"""Of SD1.5, SD2.1, SDXL, its refiner, their ControlNets, the VAEs and the upscale models."""
_NOT_SOURCE = ("driver.py", "prebuilt.py", "reference.py", "linear_geglu_tma.py")


def source_digest() -> str:
    files = sorted(file for file in prebuilt.FOLDER.parent.glob("*.py") if file.name not in _NOT_SOURCE)
    return hashlib.sha256("".join(file.read_text("utf-8") for file in files).encode()).hexdigest()


def write_kernels() -> None:
    prebuilt.FOLDER.mkdir(exist_ok=True)
    for architecture in prebuilt.ARCHITECTURES:
        builds = {name: _ptx(build(), architecture) for name, build in sorted(variants(architecture).items())}
        file = prebuilt.file_for(architecture)
        file.write_bytes(lzma.compress(json.dumps(builds).encode()))
        print(f"{file.name}: {len(builds)} kernels in {file.stat().st_size // 1024} KiB", flush=True)
    DIGEST.write_text(f"{source_digest()}\n", "utf-8")


def variants(architecture: int) -> dict[str, Any]:
    """By name, a function that builds each variant which a card of that architecture asks for."""
    from triton.backends.compiler import GPUTarget

    found: dict[str, Any] = {}

    def note(kernel: Kernel, programs: int, *arguments: Any, warps: int, stages: int = 1, **constants: int) -> None:
        details = (arguments, warps, stages, constants)
        found[kernel.variant(*details)] = partial(kernel.build, *details, GPUTarget("cuda", architecture, 32))

    with mock.patch.object(Kernel, "launch", note):
        for dtype in (torch.float16, torch.bfloat16, torch.float32):
            for sample in _samples(fused.Card(True, architecture // 10), dtype):
                sample()
    return found


def _samples(card: fused.Card, dtype: torch.dtype) -> Iterator[Any]:
    def zeros(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype)

    for entry in (*fused.DIRECT, *(each for each in fused.AUTOTUNED if each.runs_on(card))):
        module = fused.kernels(entry.module)
        yield from (
            each for each in module.samples(_SHAPES, zeros) if entry in fused.DIRECT or module.variant(*each.args)
        )
    yield from fused.kernels("gguf").samples(_SHAPES, zeros)
    if card.has_fast_matmuls():
        yield from fused.kernels("int8_matmul").samples(_SHAPES, zeros)
        yield from fused.kernels("gguf").lora_samples(zeros) if dtype.itemsize == 2 else ()


def _ptx(built: Any, architecture: int) -> dict[str, Any]:
    """Without the line tables, which name the files of the machine that built it."""
    assert not (built.metadata.global_scratch_size or built.metadata.profile_scratch_size)
    text = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", built.asm["ptx"].partition(".section")[0], flags=re.MULTILINE)
    text = re.sub(r"\.version \S+", f".version {_PTX_VERSION}", text)
    text = re.sub(r"\.target .*", f".target sm_{architecture}", text)
    signature = text.partition(".entry")[2].partition(")")[0]
    return {
        "name": built.name,
        "warps": built.metadata.num_warps,
        "shared": built.metadata.shared,
        "parameters": signature.count(".param"),
        "ptx": "\n".join(line.strip() for line in text.splitlines() if line.strip()) + "\n",
    }
