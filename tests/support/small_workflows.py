"""Shipped workflows on small models, and what a user does to them in the browser."""

import itertools
import json

import pytest
from browser import WORKFLOWS, workflow
from hosting import ON_GPU
from playwright.sync_api import expect

BENCHMARK, UNET, KEY = "QuickstepBenchmark", "QuickstepCompileUNet", "quickstep_benchmark"
FAST = "Fused kernels" if ON_GPU else "PyTorch kernels"
SHIPPED = sorted(file.stem for file in WORKFLOWS.glob("*.json"))
STAND_INS = {
    "v1-5-pruned-emaonly-fp16": "checkpoints/small-sd15",
    "v2-1_768-ema-pruned": "checkpoints/small-sd21",
    "sd_xl_base_1.0": "checkpoints/small-sdxl",
    "sd_xl_refiner_1.0": "checkpoints/small-refiner",
    "lcm_lora_sdxl": "loras/small-sdxl",
    "control_v11p_sd15_scribble_fp16": "controlnet/small-sd15",
    "flux1-dev": "diffusion_models/small-flux",
    "ae": "vae/flux",
}
NUMBERS = itertools.count(1)
both_renderers = pytest.mark.parametrize("ui", ["canvas", pytest.param("vue", marks=pytest.mark.slow)], indirect=True)
expect.set_options(timeout=60_000)


def open_small(ui, name, **changes):
    """Opens a shipped workflow in a new tab, with small models, sizes and step counts. Returns the tab's name."""
    text, tab = json.dumps({**workflow(name), **changes}), f"tab {next(NUMBERS)}"
    for real, small in STAND_INS.items():
        text = text.replace(f'"{real}.safetensors"', f'"{small.partition("/")[2]}.safetensors"')
    ui.open(json.loads(text), tab)
    for kind in ("EmptyLatentImage", "EmptySD3LatentImage"):
        ui.fill(kind, width=32, height=32)
    ui.fill("KSampler", steps=2, seed=next(NUMBERS))
    ui.fill(BENCHMARK, steps=3, runs=1)
    ui.look_at(30, 40)
    return tab


def lines(ui):
    return ui.page.locator(".quickstep-status:visible")


def command(ui, name, wait=True):
    """A command that asks the user something ends only with the answer."""
    ui.page.evaluate(f"(name) => {'' if wait else 'void '}app.extensionManager.command.execute(name)", name)
    ui.settle()


def record_change(ui):
    """As the frontend does after each click and key."""
    ui.page.evaluate("window.dispatchEvent(new MouseEvent('mouseup'))")
    ui.settle()


def undo(ui):
    record_change(ui)
    command(ui, "Comfy.Undo")


def in_subgraph(ui, *kinds):
    """Moves the root's nodes of these types into a subgraph. Returns its node's id."""
    script = """(kinds) => app.rootGraph.convertToSubgraph(
        new Set(app.rootGraph.nodes.filter((node) => kinds.includes(node.type)))).node.id"""
    node = ui.page.evaluate(script, kinds)
    record_change(ui)
    return node


def wiring(ui):
    """Each link of the prompt, as the class that it comes from, the class that it leads to, and that input."""
    prompt = ui.page.evaluate("app.graphToPrompt()")["output"]
    return sorted(
        (prompt[value[0]]["class_type"], node["class_type"], name)
        for node in prompt.values()
        for name, value in node["inputs"].items()
        if isinstance(value, list)
    )
