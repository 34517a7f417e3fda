"""Stands in for OneDiff's boosters, as a Compile node's `config`."""

import json

from comfy_api.latest import io

from ...compile.config.settings import DYNAMIC, parse_settings
from ...compile.config.text import SettingsError, choice
from ..compile_node import CATEGORY

SETTINGS_NODE = "QuickstepOneDiffSettings"
_DYNAMIC_SPELLINGS = {"none": "auto", "true": "on", "false": "off"}


class OneDiffSettings(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        mode = "OneDiff's tokens, joined by colons, or a mode of torch.compile."
        dynamic = "on compiles once for all sizes, off for each size, and auto turns on after a change of size."
        return io.Schema(
            node_id=SETTINGS_NODE,
            display_name="OneDiff Settings",
            category=CATEGORY,
            description="Stands in for OneDiff's boosters. Connect it to a Compile node's config.",
            search_aliases=["nexfort booster", "torch compile booster"],
            inputs=[
                io.String.Input("mode", default="default", tooltip=mode),
                io.Combo.Input("dynamic", options=list(DYNAMIC), default="auto", optional=True, tooltip=dynamic),
                io.Boolean.Input("fullgraph", optional=True, default=False, tooltip="Compile each block in one piece."),
            ],
            outputs=[io.String.Output(display_name="config", tooltip="For a Compile node's config input.")],
        )

    @classmethod
    def validate_inputs(cls, mode: str | None = None, dynamic: object = None) -> bool | str:
        """Naming `dynamic` here also lets OneDiff's None, True and False past ComfyUI's own check."""
        return cls.input_errors(mode, dynamic).get("mode", True)

    @classmethod
    def input_errors(cls, mode: str | None = None, dynamic: object = None, **_: object) -> dict[str, str]:
        try:
            parse_settings(config=_config(mode, dynamic, False))
        except SettingsError as error:
            return {"mode": str(error)}
        return {}

    @classmethod
    def execute(cls, mode: str, dynamic: object = None, fullgraph: bool = False) -> io.NodeOutput:
        return io.NodeOutput(_config(mode, dynamic, fullgraph))


def _config(mode: str | None, dynamic: object, fullgraph: bool) -> str:
    spelling = choice("dynamic", _DYNAMIC_SPELLINGS.get(str(dynamic).lower(), dynamic), DYNAMIC)
    return json.dumps({"mode": mode, "dynamic": spelling, "fullgraph": bool(fullgraph), "prefer_fused": True})
