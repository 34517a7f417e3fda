"""The Compile UNet node, which also takes transformers."""

from typing import Any

from comfy_api.latest import io

from ..compile.comfyui.parts.denoiser import compile_model
from .compile_node import CompileNode, compile_schema


class CompileUNet(CompileNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        purpose = (
            "Gives the same picture faster, from a UNet or a transformer. Put it between the loader and the "
            "sampler; LoRAs and patches work before or after it."
        )
        return compile_schema("UNet", io.Model, "model", purpose)

    @classmethod
    def execute(cls, model: Any, **settings: Any) -> io.NodeOutput:
        return io.NodeOutput(compile_model(model, cls.compiled(**settings)))
