"""What we change in a block's graph before Inductor compiles it."""

import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from .kitchen import spell_out_operators

_LONGEST_SHORT_SUM = 64
_STOCK = [sys.modules.get(name) for name in ("comfy.ops", "comfy_kitchen", "einops", "torch")]
_HOMES = [Path(__file__).parents[3], *(Path(each.__file__).parent for each in _STOCK if each and each.__file__)]
_KNOWN_CODE = ("<", *(f"{home}{os.sep}" for home in _HOMES))


def edit_graph(module: fx.GraphModule, traced: Sequence[CodeType], fuses: bool) -> bool:
    """Another pack's function may do more than compute, which a replay would leave out."""
    if fuses:
        _prepare_for_inductor(module)
    return all(map(_is_known, (code.co_filename for code in traced)))


def _prepare_for_inductor(module: fx.GraphModule) -> None:
    spell_out_operators(module)
    for node in module.graph.nodes:
        if node.op == "call_function" and node.target in (torch.rms_norm, F.rms_norm) and _normalises_heads(node):
            node.target = _rms_norm_in_parts
    module.recompile()


def _is_known(file: str) -> bool:
    return file.startswith(_KNOWN_CODE) or (file.startswith(str(Path(os.__file__).parent)) and "-packages" not in file)


def _normalises_heads(node: fx.Node) -> bool:
    arguments: Any = node.args
    if len(arguments) != 4 or (arguments[3] is None and not _default_eps_is_that_of_fp32()):
        return False
    return arguments[1] in ((128,), [128], (256,), [256]) and arguments[0].meta["example_value"].ndim == 4


@functools.cache
def _default_eps_is_that_of_fp32() -> bool:
    """In older torch it is that of the input's type."""
    return bool(F.rms_norm(torch.full((1,), 2**-7, dtype=torch.bfloat16, device="cpu"), (1,)) > 0.9)


def _rms_norm_in_parts(heads: Tensor, shape: tuple[int], weight: Tensor | None, eps: float | None) -> Tensor:
    """Inductor starts a program for every second row of a longer sum, and takes three times as long."""
    exact = heads.float()
    squares = exact.square().unflatten(-1, (-1, _LONGEST_SHORT_SUM)).sum(-1).sum(-1, keepdim=True)
    normed = exact * torch.rsqrt(squares / shape[0] + (torch.finfo(torch.float32).eps if eps is None else eps))
    return (normed if weight is None else normed * weight).to(heads.dtype)
