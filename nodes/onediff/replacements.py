"""Tells ComfyUI which node takes the place of each of OneDiff's."""

from collections.abc import Sequence
from typing import Any

import nodes
from comfy_api.latest import ComfyAPI, io
from server import PromptServer

from .loaders import CHECKPOINT_LOADER, CONTROLNET_LOADER
from .settings import SETTINGS_NODE

_DEFAULTS = {"backend": "auto", "mode": "default", "channels_last": True, "cuda_graphs": True, "dynamic": "auto"}
_SPEEDUPS = {
    **dict.fromkeys(("ModelSpeedup", "ModelGraphLoader"), ("UNet", "model")),
    **dict.fromkeys(("VaeSpeedup", "VaeGraphLoader"), ("VAE", "vae")),
    **dict.fromkeys(("ControlnetSpeedup", "ControlNetSpeedup"), ("ControlNet", "control_net")),
}
# Each with its widgets, in the order that a saved workflow lists their values.
_BOOSTERS = {
    "OneDiffNexfortBooster": ["fullgraph", "dynamic", "mode", "docs_link"],
    "OneDiffTorchCompileBooster": ["fullgraph", "dynamic", "backend", "mode", "disable", "docs_link"],
}
_LOADERS = {
    "OneDiffCheckpointLoaderSimple": (CHECKPOINT_LOADER, ["ckpt_name", "vae_speedup"], 3),
    "OneDiffControlNetLoader": (CONTROLNET_LOADER, ["control_net_name"], 1),
}
_SAVERS = ("ModelGraphSaver", "VaeGraphSaver")
_NO_SAVER = {"value": "Not needed: Quickstep keeps its builds on disk by itself."}
_BOOSTER = {"custom_booster": "config"}


def _replacement(
    old: str, new: str, carried: dict[str, str], values: dict[str, Any], widgets: Sequence[str] = (), outputs: int = 1
) -> Any:
    inputs: list[Any] = [{"new_id": name, "set_value": value} for name, value in values.items()]
    inputs += [{"new_id": new_name, "old_id": old_name} for old_name, new_name in carried.items()]
    return io.NodeReplace(new, old, list(widgets), inputs, [{"new_idx": n, "old_idx": n} for n in range(outputs)])


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def _replacements() -> list[Any]:
    pictures = {"images1": "image_a", "images2": "image_b"}
    return [
        *(
            _replacement(old, f"QuickstepCompile{part}", _same(socket) | _BOOSTER, _DEFAULTS)
            for old, (part, socket) in _SPEEDUPS.items()
        ),
        *(
            _replacement(old, new, _same(*widgets) | _BOOSTER, {}, widgets, outputs)
            for old, (new, widgets, outputs) in _LOADERS.items()
        ),
        *(
            _replacement(old, SETTINGS_NODE, _same("mode", "dynamic", "fullgraph"), {}, widgets)
            for old, widgets in _BOOSTERS.items()
        ),
        _replacement("OneDiffModelBooster", "PrimitiveString", {"torchcompile_booster": "value"}, {}),
        *(_replacement(old, "PrimitiveString", {}, _NO_SAVER, outputs=0) for old in _SAVERS),
        _replacement("ShowImageDiff", "ImageCompare", pictures, {"compare_view": ""}, outputs=0),
    ]


async def register_replacements() -> None:
    """ComfyUI applies them only where OneDiff itself is not installed."""
    if hasattr(io, "NodeReplace") and hasattr(PromptServer, "instance"):
        for replacement in _replacements():
            await ComfyAPI().node_replacement.register(replacement)


def replace_in_prompt(request: dict[str, Any]) -> dict[str, Any]:
    """For prompts sent through the API.

    The server would apply the replacements too, but fails on a node without a title, on an optional
    input that is left out, and on a renamed input that another replaced node feeds.
    """
    if not hasattr(io, "NodeReplace"):
        return request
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
