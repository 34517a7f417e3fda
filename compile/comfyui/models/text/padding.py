"""Leaves out the padding of an encoder whose caller zeroes it, as Wan's does with most of its 512 tokens."""

from typing import Any

import torch.nn.functional as F
from comfy.sd1_clip import SDClipModel
from comfy.text_encoders.t5 import T5, T5Stack
from torch import Tensor, nn

from ....utils.nested import map_tensors
from ...host import RULES

_TOKENS, _MASK = "x", "attention_mask"


def unread_tokens(model: nn.Module, path: str, stack: nn.Module, inputs: dict[str, Any]) -> int:
    """How many tokens at the end no other attends to, and nobody reads the result of."""
    names, mask = path.split("."), inputs.get(_MASK)
    owner, t5 = (model.get_submodule(".".join(names[:end])) for end in (-2, -1))
    is_usual = type(owner).forward is SDClipModel.forward and type(t5) is T5 and type(stack) is T5Stack
    is_usual = is_usual and t5.encoder is stack
    if not (is_usual and owner.zero_out_masked) or RULES.runs_other_code(owner) or RULES.runs_other_code(t5):
        return 0
    if mask is None or mask.shape != inputs[_TOKENS].shape[:2]:
        return 0
    columns = mask.any(dim=0).tolist()
    return int(columns[::-1].index(True)) if any(columns) else 0


def without_the_last(count: int, inputs: dict[str, Any]) -> dict[str, Any]:
    return {**inputs, **{name: inputs[name][:, :-count] for name in (_TOKENS, _MASK)}} if count else inputs


def with_zeros_added(count: int, result: Any) -> Any:
    return map_tensors(lambda each: F.pad(each, (0, 0, 0, count)), result) if count else result


def with_the_last_zeroed(count: int, result: Any) -> Any:
    def shortened(tokens: Tensor) -> Tensor:
        return tokens[:, : tokens.shape[1] - count]

    return with_zeros_added(count, map_tensors(shortened, result))
