"""The unpacking kernel against the gguf library's own."""

import pytest
import torch

pytest.importorskip("triton")
pytest.importorskip("gguf")

import gguf
from comfyui_quickstep.bench.random_gguf import random_blocks
from comfyui_quickstep.compile.ops.kernels.gguf import BLOCKS, unpack

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("packing", BLOCKS)
@pytest.mark.parametrize(("blocks", "dtype"), [(1, torch.float32), (147, torch.float32), (147, torch.float16)])
def test_it_unpacks_as_the_library_does(packing, blocks, dtype):
    data = random_blocks(packing, 0.5)
    expected = torch.from_numpy(gguf.quants.dequantize(data[1 : 1 + blocks], gguf.GGMLQuantizationType[packing]))
    unaligned = torch.from_numpy(data).to(DEVICE)[1 : 1 + blocks]
    for stored in (unaligned, unaligned.clone()):
        torch.testing.assert_close(unpack(stored, packing, dtype).cpu(), expected.flatten().to(dtype))
