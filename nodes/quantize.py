"""The Quantize to int8 node."""

from typing import Any

from comfy_api.latest import io

from ..compile.comfyui.compat.versions import why_too_old
from .compile_node import CATEGORY


class QuantizeInt8(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuickstepQuantizeInt8",
            display_name="Quantize to int8",
            category=CATEGORY,
            description="Converts a 16-bit or fp8 transformer to ComfyUI's int8 format, which is faster on most RTX "
            "cards. This changes the picture a little. LoRAs before this node are merged into the result.",
            search_aliases=["quantise", "convrot", "w8a8", "convert model", "faster"],
            inputs=[
                io.Model.Input("model", tooltip="A transformer in 16 bits or fp8. It is not changed."),
                io.String.Input(
                    "save_as",
                    default="",
                    optional=True,
                    tooltip="A name under which the result is also saved, in output/diffusion_models. "
                    "Leave it empty to save nothing.",
                ),
            ],
            outputs=[
                io.Model.Output(tooltip="An ordinary int8 model. Compile it, or sample with it."),
                io.String.Output("report", display_name="report", tooltip="Each layer's error, or why it was kept."),
            ],
        )

    @classmethod
    def execute(cls, model: Any, save_as: str = "") -> io.NodeOutput:
        if reason := why_too_old("auto"):
            return io.NodeOutput(model, f"The model is passed on as it is: {reason}.")
        from ..compile.comfyui import quantize  # Imported on use, so that a ComfyUI without int8 loses no node.
        from ..compile.comfyui.quantize.report import markdown
        from ..compile.comfyui.quantize.saving import file_for, save

        if quantize.is_int8_already(model):
            return io.NodeOutput(model, "The model has int8 layers already, so it is passed on as it is.")
        file = file_for(save_as)
        converted, results = quantize.quantize_model(model)
        if file is not None:
            save(converted, file)
        return io.NodeOutput(converted, markdown(results))
