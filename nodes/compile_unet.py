"""The Compile UNet node."""

from typing import Any

from comfy_api.latest import io

from ..compile.host.denoiser import compile_model
from .compile_node import CATEGORY, CompileNode, settings_inputs


class CompileUNet(CompileNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuickstepCompileUNet",
            display_name="Compile UNet",
            category=CATEGORY,
            description="Gives the same picture faster. Put it between the loader and the sampler; "
            "LoRAs and patches work before or after it.",
            search_aliases=["speed up", "faster", "torch compile", "cuda graph", "accelerate"],
            inputs=[io.Model.Input("model", tooltip="The model to speed up. It is not changed."), *settings_inputs()],
            outputs=[io.Model.Output(tooltip="The faster model, for the sampler.")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(cls, model: Any, **settings: Any) -> io.NodeOutput:
        return io.NodeOutput(compile_model(model, cls.compiled(**settings)))
