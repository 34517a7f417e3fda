"""Multiplies fp32 tokens by a weight of 8 or 16 bits, without an fp32 copy of that weight."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cache.store import Cache
from .tuning import Autotuner, Candidate, size_class

_SLAB_ELEMENTS = 2**21
_LARGEST_FP16_TERM = 2.0**14
_LEAST_ROW = 1e-30

Terms = tuple[Tensor, Tensor | None]
"""All first terms above all second terms, and the factor that each row was divided by."""


def split(rows: Tensor, dtype: torch.dtype) -> Terms:
    """Each value as the sum of two 16-bit terms, which keep 16 of its 24 bits in bf16 and 22 in fp16."""
    factors = None
    if dtype == torch.float16:  # T5's activations exceed its range.
        largest = torch.linalg.vector_norm(rows, torch.inf, dim=1, keepdim=True)
        factors = largest.clamp_(min=_LEAST_ROW).div_(_LARGEST_FP16_TERM)
        rows = rows / factors
    terms = rows.new_empty((2 * len(rows), rows.shape[1]), dtype=dtype)
    first, second = terms.chunk(2)
    torch.sub(rows, first.copy_(rows), out=second)
    return terms, factors


def by_copy(tokens: Tensor, weight: Tensor) -> Tensor:
    return F.linear(tokens, weight.float())


def by_slabs(tokens: Tensor, weight: Tensor) -> Tensor:
    """A CPU takes longer to map the memory for a whole copy than to multiply a prompt by it."""
    slabs = weight.split(max(1, _SLAB_ELEMENTS // weight.shape[1]))
    return torch.cat([by_copy(tokens, slab) for slab in slabs], dim=-1)


def by_terms(tokens: Tensor, weight: Tensor, terms: Terms | None = None) -> Tensor:
    """Tensor cores multiply 16-bit values exactly and sum them in fp32."""
    dtype = _type_of_terms(weight)
    halves, factors = terms or split(tokens.flatten(0, -2), dtype)
    total = torch.add(*torch.mm(halves, weight.to(dtype).T, out_dtype=torch.float32).chunk(2))
    return (total if factors is None else total.mul_(factors)).view(*tokens.shape[:-1], -1)


def _type_of_terms(weight: Tensor) -> torch.dtype:
    """Every 8-bit value is also a bf16 one."""
    return torch.bfloat16 if weight.itemsize == 1 else weight.dtype


def why_no_split_matmul(stored: torch.dtype) -> str | None:
    """Why torch cannot multiply such a weight into an fp32 result on a GPU."""
    if stored == torch.float16 and getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False):
        return "fp16_accumulation is on"
    return None


class NarrowMatmul:
    """Layers that are given one tensor in turn, as query, key and value are, share its rotation and its terms.

    So that tensor must not change between them, and `forget` must follow the last layer.
    """

    def __init__(self, cache: Cache) -> None:
        self._fastest = Autotuner("narrow matmul", {"copy": by_copy, "terms": by_terms}, cache)
        self._latest_terms: tuple[Tensor, torch.dtype, Terms] | None = None
        self._latest_rotation: tuple[Tensor, Tensor, Tensor] | None = None
        self.has_gained = False
        """Whether anything has beaten the copy since `forget`."""

    def __call__(self, tokens: Tensor, weight: Tensor) -> Tensor:
        if weight.dtype == tokens.dtype:
            return F.linear(tokens, weight)
        multiply = self._choose(tokens, weight)
        self.has_gained |= multiply is not by_copy
        if multiply is by_terms:
            return by_terms(tokens, weight, self._shared_terms(tokens, _type_of_terms(weight)))
        return multiply(tokens, weight)

    def rotated(self, tokens: Tensor, matrix: Tensor) -> Tensor:
        """Each group of channels times `matrix`, for a weight that is stored rotated."""
        latest = self._latest_rotation
        if latest is None or latest[0] is not tokens or latest[1] is not matrix:
            rotated = (tokens.reshape(-1, len(matrix)) @ matrix).view(tokens.shape)
            latest = self._latest_rotation = tokens, matrix, rotated
        return latest[2]

    def forget(self) -> None:
        self._latest_terms, self._latest_rotation, self.has_gained = None, None, False

    def _choose(self, tokens: Tensor, weight: Tensor) -> Candidate:
        if not tokens.is_cuda:
            return by_slabs if weight.numel() > _SLAB_ELEMENTS else by_copy
        if why_no_split_matmul(weight.dtype):
            return by_copy
        kind = (weight.shape, weight.dtype, size_class(tokens.numel() // tokens.shape[-1]))
        return self._fastest.winner(kind, tokens, weight)

    def _shared_terms(self, tokens: Tensor, dtype: torch.dtype) -> Terms:
        latest = self._latest_terms
        if latest is None or latest[0] is not tokens or latest[1] != dtype:
            latest = self._latest_terms = tokens, dtype, split(tokens.flatten(0, -2), dtype)
        return latest[2]
