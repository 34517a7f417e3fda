"""Builds every kernel for one GPU target, with no GPU, and prints the size of each binary."""

import importlib
import importlib.util
import sys
from pathlib import Path

import torch
from triton.backends.compiler import GPUTarget

spec = importlib.util.spec_from_file_location("pack", Path(__file__).parents[2] / "__init__.py")
sys.modules["pack"] = importlib.util.module_from_spec(spec)
name, dtype = sys.argv[1], getattr(torch, sys.argv[2])
target = GPUTarget("hip", name, 32) if name.startswith("gfx") else GPUTarget("cuda", int(name[3:]), 32)


def build_instead(self, programs, *arguments, warps, stages=1, **constants):
    built = self.build(arguments, warps, stages, constants, target)
    print(built.name, len(built.kernel))


importlib.import_module("pack.compile.ops.kernels.launch").Kernel.launch = build_instead
fused = importlib.import_module("pack.compile.ops.fused")
shapes = importlib.import_module("pack.compile.ops.kernels").Shapes({(320, 8)}, {10}, {96}, True)
card = fused.Card(False, int(name[3:5])) if name.startswith("gfx") else fused.Card(True, target.arch // 10)
for entry in (*fused.DIRECT, *fused.AUTOTUNED):
    module = fused.kernels(entry.module)
    for sample in module.samples(shapes, lambda *shape: torch.zeros(shape, dtype=dtype)):
        if entry in fused.DIRECT or (entry.runs_on(card) and module.variant(*sample.args)):
            sample()
for sample in fused.kernels("gguf").samples(shapes, lambda *shape: torch.zeros(shape, dtype=dtype))[1::3]:
    sample()
if card.has_fast_matmuls():
    fused.kernels("int8_matmul").samples(shapes, lambda *shape: torch.zeros(shape, dtype=dtype))[0]()
    if dtype.itemsize == 2:
        fused.kernels("gguf").lora_samples(lambda *shape: torch.zeros(shape, dtype=dtype))[7]()
