"""An int8 layer's arithmetic. ConvRot's rotation and the matmul are operators, so that a compiler knows them."""

import functools
import importlib.metadata

import torch
from torch import Tensor

from ..cache.store import Cache
from ..ops.fused import kernels
from ..ops.kernels import reference
from ..ops.operators import cache_for_timings, operator
from ..ops.tuning import Autotuner, Candidate, size_class

TYPE_CODES = (torch.float32, torch.float16, torch.bfloat16)
"""In the order of comfy-kitchen's numbers for them."""


@functools.cache
def hadamard_matrix(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """ConvRot's matrix, a Kronecker power of this one."""
    matrix = smallest = 0.5 - torch.eye(4, dtype=torch.float32, device="cpu").flip(0).contiguous()
    while len(matrix) < size:
        matrix = torch.kron(matrix, smallest)
    return matrix.to(device, dtype)


def quantised(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows in int8, and a scale for each."""
    exact = rows.float()
    scales = (exact.abs().amax(-1) / 127).clamp(min=1e-30)
    return (exact * (1 / scales)[:, None]).round().to(torch.int8).contiguous(), scales


@functools.cache
def kitchen_name() -> str:
    """With the version, so that an update is timed anew."""
    return f"comfy-kitchen {importlib.metadata.version('comfy_kitchen')}"


def _kitchen_matmul(
    rows: Tensor, row_scales: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """comfy-kitchen offers its matmul only together with its own rounding, so this calls a private function.

    If a later version changes that function, the tuner finds that it fails or differs, and does without it.
    """
    from comfy_kitchen.backends import cuda

    output = rows.new_empty((len(rows), len(weight)), dtype=dtype)
    offset = output.new_empty(0) if bias is None else cuda._gemm_vector_arg(bias, rows.device, dtype)
    operands = map(cuda._wrap_for_dlpack, (rows.contiguous(), weight, row_scales[:, None], scales, offset, output))
    stream = torch._C._cuda_getCurrentRawStream(rows.device.index)
    if cuda._C.cutlass_int8_dequant(*operands, TYPE_CODES.index(dtype), stream):
        return output
    product: Tensor = kernels("int8_matmul").int8_matmul(rows, row_scales, weight, scales, bias, dtype)
    return product


@functools.cache
def _tuner(cache: Cache) -> Autotuner:
    kernel = kernels("int8_matmul")
    tiles: dict[str, Candidate] = {
        repr(tile): functools.partial(kernel.int8_matmul, tile=tile) for tile in kernel.TILES
    }
    return Autotuner("int8_matmul", {**tiles, kitchen_name(): _kitchen_matmul}, cache)


def _int8_matmul(
    rows: Tensor, row_scales: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    inputs = (rows, row_scales, weight, scales, bias if bias is None else bias.to(dtype), dtype)
    if not rows.is_cuda:
        return reference.int8_matmul(*inputs)
    return _tuner(cache_for_timings())((weight.shape, size_class(rows.shape[0]), dtype), *inputs)


int8_matmul = operator(
    "int8_matmul",
    "(Tensor rows, Tensor row_scales, Tensor weight, Tensor scales, Tensor? bias, ScalarType dtype) -> Tensor",
    _int8_matmul,
    lambda rows, _, weight, scales, bias, dtype: rows.new_empty((rows.shape[0], weight.shape[0]), dtype=dtype),
)
convrot = operator(
    "convrot",
    "(Tensor rows, Tensor matrix) -> Tensor",
    lambda rows, matrix: (rows.reshape(-1, len(matrix)) @ matrix.to(rows.dtype)).view(rows.shape),
    lambda rows, _: rows.new_empty(rows.shape),
)
"""`matrix` must be `hadamard_matrix`'s. The fuser does not read it."""
