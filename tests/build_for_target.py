"""Builds every kernel for one GPU target, with no GPU, and prints the size of each binary."""

import importlib
import importlib.util
import sys
from pathlib import Path

import torch
from triton.backends.compiler import GPUTarget

spec = importlib.util.spec_from_file_location("pack", Path(__file__).parents[1] / "__init__.py")
sys.modules["pack"] = importlib.util.module_from_spec(spec)
name, dtype = sys.argv[1], getattr(torch, sys.argv[2])
target = GPUTarget("hip", name, 32) if name.startswith("gfx") else GPUTarget("cuda", int(name[3:]), 32)


def build_instead(self, programs, *arguments, warps, stages=1, **constants):
    built = self.build(arguments, warps, stages, constants, target)
    print(built.name, len(built.kernel))


def kernel(name):
    return getattr(importlib.import_module(f"pack.compile.kernels.{name}"), name)


importlib.import_module("pack.compile.kernels.launch").Kernel.launch = build_instead
vector, tokens = torch.zeros(320, dtype=dtype), torch.zeros(4, 320, dtype=dtype)
kernel("group_norm")(torch.zeros(1, 320, 2, 2, dtype=dtype), 32, vector, vector, 1e-5)
kernel("layer_norm")(tokens, vector, vector, 1e-5)
kernel("geglu")(tokens, vector)
kernel("bias_residual")(tokens, vector)
if dtype != torch.float32:
    kernel("linear_geglu")(tokens, torch.zeros(256, 320, dtype=dtype))
    kernel("attention")(tokens[None], tokens[None], tokens[None], 8)
