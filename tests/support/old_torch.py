"""Turns a back end's refusal of an old torch or Triton into a skip."""

import sys

import pytest
import torch

IS_OLD = torch.__version__ < "2.8"
_REFUSING = {
    "compilers.inductor": ("Inductor", "__init__"),
    "compilers.onnx": ("OnnxRuntime", "__init__"),
    "ops.fused": ("FusedOperations", "__init__"),
    "comfyui.parts.transformer.block_call": ("BlockCall", "admit"),
}


def skip_refused_back_ends(monkeypatch):
    """In each copy of the pack: the one that ComfyUI has loaded, and the package."""
    for name, module in list(sys.modules.items()) if IS_OLD else ():
        if found := _REFUSING.get(name.partition(".compile.")[2]):
            owner, method = getattr(module, found[0]), found[1]
            monkeypatch.setattr(owner, method, _or_skip(getattr(owner, method)))


def _or_skip(start):
    def start_or_skip(*arguments):
        try:
            return start(*arguments)
        except Exception as error:
            if "is too old" in str(error):
                pytest.skip(str(error))
            raise

    return start_or_skip
