"""The FP16 Accumulation node. ComfyUI itself has only a launch flag, which holds for every model."""

from collections.abc import Callable
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP
from comfy_api.latest import io

from .compile_node import CATEGORY

KEY = "quickstep_fp16_accumulation"


class Fp16Accumulation(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuickstepFp16Accumulation",
            display_name="FP16 Accumulation",
            category=CATEGORY,
            description="Sums this model's fp16 matmuls in fp16, which RTX cards do faster. This changes the picture "
            "a little. It does nothing for a model in bf16.",
            search_aliases=["fast fp16", "faster"],
            inputs=[io.Model.Input("model", tooltip="A model that computes in fp16. It is not changed.")],
            outputs=[io.Model.Output(tooltip="Use this in place of the input.")],
        )

    @classmethod
    def execute(cls, model: Any) -> io.NodeOutput:
        clone = model.clone()
        clone.add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, _summing_in_fp16)
        return io.NodeOutput(clone)


def _summing_in_fp16(executor: Callable[..., object], *args: object, **kwargs: object) -> object:
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_fp16_accumulation = matmul.allow_fp16_accumulation, True
    try:
        return executor(*args, **kwargs)
    finally:
        matmul.allow_fp16_accumulation = before
