"""The Compile nodes for the rest of the pipeline: the VAE, a ControlNet, the text encoder and an upscale model."""

from typing import Any

from comfy_api.latest import io

from .compile_node import CompileNode, compile_schema
from .parts import attach_to_clip, attach_to_controlnet, attach_to_upscale_model, attach_to_vae


class CompileVAE(CompileNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return compile_schema("VAE", io.Vae, "vae", "Decodes and encodes faster. Put it after the VAE's loader.")

    @classmethod
    def execute(cls, vae: Any, **settings: Any) -> io.NodeOutput:
        return io.NodeOutput(cls.sped_up(attach_to_vae, vae, **settings))


class CompileControlNet(CompileNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        purpose = "Runs a ControlNet faster. Put it between its loader and Apply ControlNet."
        return compile_schema("ControlNet", io.ControlNet, "control_net", purpose)

    @classmethod
    def execute(cls, control_net: Any, **settings: Any) -> io.NodeOutput:
        return io.NodeOutput(cls.sped_up(attach_to_controlnet, control_net, **settings))


class CompileCLIP(CompileNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return compile_schema("CLIP", io.Clip, "clip", "Encodes new prompts faster. Put it before the text nodes.")

    @classmethod
    def execute(cls, clip: Any, **settings: Any) -> io.NodeOutput:
        return io.NodeOutput(cls.sped_up(attach_to_clip, clip, **settings))


class CompileUpscaleModel(CompileNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        purpose = "Upscales faster. Put it after Load Upscale Model."
        return compile_schema("Upscale Model", io.UpscaleModel, "upscale_model", purpose, "esrgan", "upscaler")

    @classmethod
    def execute(cls, upscale_model: Any, **settings: Any) -> io.NodeOutput:
        return io.NodeOutput(cls.sped_up(attach_to_upscale_model, upscale_model, **settings))
