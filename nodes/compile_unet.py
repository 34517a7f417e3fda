"""The Compile UNet node, which also takes transformers."""

from typing import Any

from comfy_api.latest import io

from .compile_node import CompileNode, compile_schema
from .parts import attach_to_model


class CompileUNet(CompileNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        purpose = (
            "Gives the same picture or video faster, from any diffusion model: Stable Diffusion, Flux, Qwen-Image, "
            "Z-Image, Wan, LTX and others, from fp8, int8 and GGUF files too. Put it between the loader and the "
            "sampler; LoRAs and patches work before or after it."
        )
        aliases = ("compile model", "flux", "video", "transformer", "qwen", "z-image", "wan", "ltx", "sdxl", "gguf")
        return compile_schema("UNet", io.Model, "model", purpose, *aliases)

    @classmethod
    def execute(cls, model: Any, **settings: Any) -> io.NodeOutput:
        return io.NodeOutput(cls.sped_up(attach_to_model, model, **settings))
