"""OneDiff's `overrides.*` options: switches of torch that hold for the length of our own calls."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_MATMUL, _CUDNN = torch.backends.cuda.matmul, torch.backends.cudnn
_SWITCHES: dict[str, tuple[object, str]] = {
    "conv_benchmark": (_CUDNN, "benchmark"),
    "conv_allow_tf32": (_CUDNN, "allow_tf32"),
    "matmul_allow_tf32": (_MATMUL, "allow_tf32"),
    "matmul_allow_fp16_reduction": (_MATMUL, "allow_fp16_reduced_precision_reduction"),
    "matmul_allow_bf16_reduction": (_MATMUL, "allow_bf16_reduced_precision_reduction"),
}


@contextmanager
def overridden(overrides: Iterable[tuple[str, bool]]) -> Iterator[None]:
    with ExitStack() as undo:
        for name, value in overrides:
            owner, attribute = _SWITCHES[name]
            if attribute == "allow_tf32":
                _set_tf32(undo, owner, value)
            elif getattr(owner, attribute) != value:
                _set(undo, owner, attribute, value)
        yield


def _set(undo: ExitStack, owner: object, attribute: str, value: object) -> None:
    undo.callback(setattr, owner, attribute, getattr(owner, attribute))
    setattr(owner, attribute, value)


def _set_tf32(undo: ExitStack, owner: Any, allowed: bool) -> None:
    """Newer torch keeps this switch in two forms, and refuses to read the old one if they differ."""
    parts = [_MATMUL] if owner is _MATMUL else [getattr(_CUDNN, name, None) for name in ("conv", "rnn")]
    new_forms: list[Any] = parts if hasattr(_CUDNN, "conv") else []
    try:
        if owner.allow_tf32 == allowed:
            return
    except RuntimeError:
        _set(undo, new_forms[0], "fp32_precision", "tf32" if allowed else "ieee")
        return
    for part in new_forms:
        undo.callback(setattr, part, "fp32_precision", part.fp32_precision)
    if owner is _MATMUL and not allowed and torch.get_float32_matmul_precision() == "medium":
        undo.callback(torch.set_float32_matmul_precision, "medium")
    _set(undo, owner, "allow_tf32", allowed)
