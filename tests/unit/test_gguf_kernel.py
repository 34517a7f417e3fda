"""The unpacking kernel against the gguf library's own."""

import pytest
import torch

pytest.importorskip("triton")
pytest.importorskip("gguf")

import gguf
from comfyui_quickstep.bench.random_gguf import random_blocks
from comfyui_quickstep.compile.ops.kernels.gguf import BLOCKS, unpack, unpack_with_lora

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("packing", BLOCKS)
@pytest.mark.parametrize(("blocks", "dtype"), [(1, torch.float32), (147, torch.float32), (147, torch.float16)])
def test_it_unpacks_as_the_library_does(packing, blocks, dtype):
    data = random_blocks(packing, 0.5)
    expected = torch.from_numpy(gguf.quants.dequantize(data[1 : 1 + blocks], gguf.GGMLQuantizationType[packing]))
    unaligned = torch.from_numpy(data).to(DEVICE)[1 : 1 + blocks]
    for stored in (unaligned, unaligned.clone()):
        torch.testing.assert_close(unpack(stored, packing, dtype).cpu(), expected.flatten().to(dtype))


@pytest.mark.parametrize("packing", BLOCKS)
@pytest.mark.parametrize("rank", [3, 40])
def test_it_adds_a_lora_in_the_same_pass(packing, rank):
    rows, columns, random = 64, 512, torch.Generator().manual_seed(rank)
    blocks = random_blocks(packing, 0.5)
    data = blocks[torch.randint(len(blocks), (rows * columns // BLOCKS[packing][1],), generator=random).numpy()]
    stored = torch.from_numpy(gguf.quants.dequantize(data, gguf.GGMLQuantizationType[packing])).view(rows, columns)
    up, down = (torch.randn(shape, generator=random).half() / rank**0.25 for shape in ((rows, rank), (rank, columns)))
    actual = unpack_with_lora(torch.from_numpy(data).to(DEVICE), packing, up.to(DEVICE), down.to(DEVICE), -0.7)
    torch.testing.assert_close(actual.cpu().float(), stored - 0.7 * up.float() @ down.float(), atol=5e-3, rtol=2e-3)
