"""Writes GGUF files of random weights, as ComfyUI-GGUF reads them. Needs the gguf library."""

import functools
import itertools
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

FORMATS = {"q4k": ("Q4_K",), "gguf": ("Q4_0", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "IQ4_NL", "F16")}
"""The types of the matrices in a file's blocks, in turn."""
SCALES = {
    **{name: {0: 1.0} for name in ("Q4_0", "Q5_0", "Q8_0", "IQ4_NL")},
    "Q4_1": {0: 1.0, 2: -7.5},
    "Q5_1": {0: 1.0, 2: -15.5},
    "Q2_K": {80: 1.0, 82: 1.5},
    "Q3_K": {108: 1.0},
    "Q4_K": {0: 1.0, 2: 7.5},
    "Q5_K": {0: 1.0, 2: 15.5},
    "Q6_K": {208: 1.0},
}
"""Where a block has its fp16 numbers, and the ratios between them that centre its values on zero."""
_POOL_BLOCKS = 8191


@functools.lru_cache(maxsize=32)
def random_blocks(packing: str, spread: float) -> Any:
    """A row of bytes for each block. Their values have the standard deviation `spread`."""
    kind, random = gguf.GGMLQuantizationType[packing], np.random.default_rng(0)
    blocks = random.integers(0, 256, (_POOL_BLOCKS, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    scales = random.uniform(0.5, 1.5, (_POOL_BLOCKS, 1))
    for _ in range(2):
        for place, ratio in SCALES[packing].items():
            blocks[:, place : place + 2] = (scales * ratio).astype(np.float16).view(np.uint8)
        scales *= spread / gguf.quants.dequantize(blocks, kind).std()
    return blocks


def write_gguf(file: Path, shapes: dict[str, torch.Size], form: str) -> None:
    writer, random = gguf.GGUFWriter(file, "sd1" if "out.0.weight" in shapes else "flux"), np.random.default_rng(0)
    turns = itertools.count()
    for name, shape in shapes.items():
        spread, packing = (shape[0] / shape.numel()) ** 0.5 if len(shape) > 1 else 0.1, "F16"
        if "blocks." in name and len(shape) == 2:
            fitting = [each for each in FORMATS[form] if shape[1] % 256 == 0 or not each.endswith("K")] or ["Q4_0"]
            packing = fitting[next(turns) % len(fitting)]
        if packing == "F16":
            values = random.standard_normal(shape, dtype=np.float32) * spread
            values += len(shape) < 2 and name.endswith(("weight", "scale"))
            writer.add_tensor(name, values.astype(np.float16 if len(shape) > 1 else np.float32))
            continue
        kind = gguf.GGMLQuantizationType[packing]
        chosen = random.integers(_POOL_BLOCKS, size=shape.numel() // gguf.GGML_QUANT_SIZES[kind][0])
        writer.add_tensor(name, random_blocks(packing, spread)[chosen].reshape(shape[0], -1), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
