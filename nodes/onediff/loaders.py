"""Stand in for OneDiff's loaders. Each is ComfyUI's own loader, followed by Compile nodes."""

from typing import Any

import folder_paths
import nodes
from comfy_api.latest import io

from ...compile.comfyui.ui.notify import expect_status
from ..compile_node import CATEGORY, CompileNode
from ..parts import attach_to_controlnet, attach_to_model, attach_to_vae

CHECKPOINT_LOADER = "QuickstepCompileCheckpointLoader"
CONTROLNET_LOADER = "QuickstepCompileControlNetLoader"
_VAE = "/vae"
"""Added to the node's id, it names its second status. web/status.js has it too."""


def _schema(node_id: str, name: str, widgets: list[Any], outputs: list[Any]) -> io.Schema:
    config = io.String.Input("config", optional=True, force_input=True, tooltip="As a Compile node's config.")
    return io.Schema(
        node_id=node_id,
        display_name=f"Load and Compile {name}",
        category=CATEGORY,
        description=f"Stands in for OneDiff's {name} loader. A Compile node after ComfyUI's loader does the same.",
        inputs=[*widgets, config],
        outputs=outputs,
        hidden=[io.Hidden.unique_id],
    )


def _file_input(name: str, folder: str) -> Any:
    return io.Combo.Input(name, options=folder_paths.get_filename_list(folder), tooltip=f"A file in models/{folder}.")


class CheckpointLoader(CompileNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        vae = io.Combo.Input("vae_speedup", options=["disable", "enable"], tooltip="Whether to speed up the VAE too.")
        outputs = [
            io.Model.Output(tooltip="As from Compile UNet."),
            io.Clip.Output(tooltip="As from Load Checkpoint."),
            io.Vae.Output(tooltip="As from Compile VAE, if vae_speedup is enabled."),
        ]
        return _schema(CHECKPOINT_LOADER, "Checkpoint", [_file_input("ckpt_name", "checkpoints"), vae], outputs)

    @classmethod
    def join_the_job(cls) -> None:
        expect_status(cls.hidden.unique_id, "Compile VAE", _VAE)
        super().join_the_job()

    @classmethod
    def execute(cls, ckpt_name: str, vae_speedup: str, config: str = "") -> io.NodeOutput:
        model, clip, vae = nodes.CheckpointLoaderSimple().load_checkpoint(ckpt_name)
        if vae_speedup == "enable":
            vae = cls.sped_up(attach_to_vae, vae, _VAE, config=config)
        return io.NodeOutput(cls.sped_up(attach_to_model, model, config=config), clip, vae)


class ControlNetLoader(CompileNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        outputs = [io.ControlNet.Output(tooltip="As from Compile ControlNet.")]
        return _schema(CONTROLNET_LOADER, "ControlNet", [_file_input("control_net_name", "controlnet")], outputs)

    @classmethod
    def execute(cls, control_net_name: str, config: str = "") -> io.NodeOutput:
        (control,) = nodes.ControlNetLoader().load_controlnet(control_net_name)
        return io.NodeOutput(cls.sped_up(attach_to_controlnet, control, config=config))
