"""Builds a small block under each set of Inductor's options given as JSON. Prints a digest of each build's code."""

import hashlib
import json
import re
import sys

import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code


def block(image, kernel, weight):
    tokens = F.silu(F.conv2d(F.group_norm(image, 4), kernel)).flatten(2).mT
    return F.gelu(F.layer_norm(tokens, (16,)) @ weight).softmax(-1) + tokens


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
inputs = [torch.randn(shape, device=device) / 4 for shape in ((2, 16, 24, 24), (16, 16, 1, 1), (16, 16))]
for options in map(json.loads, sys.argv[1:]):
    torch.compiler.reset()
    with torch.no_grad():
        result, code = run_and_get_code(torch.compile(block, options=options), *inputs)
    torch.testing.assert_close(result, block(*inputs), atol=5e-3, rtol=0)
    without_names = re.sub(r"(#|//) .*|arg\d+_\d+", "", code[0])
    print(hashlib.sha256(without_names.encode()).hexdigest())
