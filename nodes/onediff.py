"""Opens OneDiff's workflows: its Speedup nodes become Compile nodes, and a booster becomes their `config`."""

import json
from typing import Any

import nodes
from comfy_api.latest import ComfyAPI, io
from server import PromptServer

from ..compile.config.settings import DYNAMIC, parse_settings
from ..compile.config.text import SettingsError, choice
from .compile_node import CATEGORY

_SETTINGS_NODE = "QuickstepOneDiffSettings"
_DEFAULTS = {"backend": "auto", "mode": "default", "channels_last": True, "cuda_graphs": True, "dynamic": "auto"}
_SPEEDUPS = {
    "ModelSpeedup": ("UNet", "model"),
    "VaeSpeedup": ("VAE", "vae"),
    "ControlnetSpeedup": ("ControlNet", "control_net"),
}
# Each with its widgets, in the order that a saved workflow lists their values.
_BOOSTERS = {
    "OneDiffNexfortBooster": ["fullgraph", "dynamic", "mode", "docs_link"],
    "OneDiffTorchCompileBooster": ["fullgraph", "dynamic", "backend", "mode", "disable", "docs_link"],
}
_DYNAMIC_SPELLINGS = {"none": "auto", "true": "on", "false": "off"}


class OneDiffSettings(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        mode = "OneDiff's tokens, joined by colons, or a mode of torch.compile."
        dynamic = "on compiles once for all sizes, off for each size, and auto turns on after a change of size."
        return io.Schema(
            node_id=_SETTINGS_NODE,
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
        try:
            parse_settings(config=_config(mode, dynamic, False))
        except SettingsError as error:
            return str(error)
        return True

    @classmethod
    def execute(cls, mode: str, dynamic: object = None, fullgraph: bool = False) -> io.NodeOutput:
        return io.NodeOutput(_config(mode, dynamic, fullgraph))


def _config(mode: str | None, dynamic: object, fullgraph: bool) -> str:
    spelling = choice("dynamic", _DYNAMIC_SPELLINGS.get(str(dynamic).lower(), dynamic), DYNAMIC)
    return json.dumps({"mode": mode, "dynamic": spelling, "fullgraph": bool(fullgraph)})


def _replacement(old: str, new: str, carried: dict[str, str], values: dict[str, Any], widgets: list[str]) -> Any:
    inputs: list[Any] = [{"new_id": name, "set_value": value} for name, value in values.items()]
    inputs += [{"new_id": new_name, "old_id": old_name} for old_name, new_name in carried.items()]
    return io.NodeReplace(new, old, widgets, inputs, [{"new_idx": 0, "old_idx": 0}])


def _replacements() -> list[Any]:
    same = {name: name for name in ("mode", "dynamic", "fullgraph")}
    return [
        *(
            _replacement(old, f"QuickstepCompile{part}", {socket: socket, "custom_booster": "config"}, _DEFAULTS, [])
            for old, (part, socket) in _SPEEDUPS.items()
        ),
        *(_replacement(old, _SETTINGS_NODE, same, {}, widgets) for old, widgets in _BOOSTERS.items()),
        _replacement("OneDiffModelBooster", "PrimitiveString", {"torchcompile_booster": "value"}, {}, []),
    ]


async def register_replacements() -> None:
    """ComfyUI applies them only where OneDiff itself is not installed."""
    if hasattr(io, "NodeReplace") and hasattr(PromptServer, "instance"):
        for replacement in _replacements():
            await ComfyAPI().node_replacement.register(replacement)
        PromptServer.instance.add_on_prompt_handler(_replace_in_prompt)


def _replace_in_prompt(request: dict[str, Any]) -> dict[str, Any]:
    """For prompts sent through the API.

    The server would apply the replacements too, but fails on a node without a title, on an optional
    input that is left out, and on a renamed input that another replaced node feeds.
    """
    by_old_id = {
        each.old_node_id: each for each in _replacements() if each.old_node_id not in nodes.NODE_CLASS_MAPPINGS
    }
    prompt = request.get("prompt")
    for node in prompt.values() if isinstance(prompt, dict) else ():
        if isinstance(node, dict) and (replacement := by_old_id.get(node.get("class_type"))):
            old = {"custom_booster": "", "torchcompile_booster": "", **node.get("inputs", {})}
            node["class_type"], node["inputs"] = replacement.new_node_id, {}
            for entry in replacement.input_mapping:
                if "set_value" in entry or entry["old_id"] in old:
                    node["inputs"][entry["new_id"]] = old.get(entry.get("old_id"), entry.get("set_value"))
    return request
