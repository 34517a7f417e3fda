"""Draws the results of the Benchmark node and of Compare Speed-ups in the real frontend, for the README.

    python run.py bench --models z-image --contestants quickstep --scenarios status,compare --output race.json
    python tests/support/screenshot.py race.json z-image docs/images

Run the second command with a Python that has ComfyUI's requirements and Playwright. It needs no GPU and no model.
"""

import argparse
import importlib.util
import json
import sys
import tempfile
from pathlib import Path

from browser import RENDERERS, Frontend, chromium, workflow

spec = importlib.util.spec_from_file_location("comfyui_quickstep", Path(__file__).resolve().parents[2] / "__init__.py")
sys.modules["comfyui_quickstep"] = importlib.util.module_from_spec(spec)

from comfyui_quickstep.bench.server import Server  # noqa: E402
from comfyui_quickstep.cli.environment import find_host  # noqa: E402

# For each node: its template, and the name of its picture.
NODES = {"QuickstepBenchmark": ("Benchmark", "benchmark"), "QuickstepCompareSpeedups": ("Compare Speed-ups", "compare")}
MARGIN = 28


def stored_results(race, model):
    lanes = [
        lane for name, each in race["figures"].items() if name.partition(" ")[0] == model for lane in each.values()
    ]
    return {kind: lane[f"output of {kind}"] for lane in lanes for kind in NODES if f"output of {kind}" in lane}


def show(frontend, kind, result):
    """Opens a lone node that is set to what was measured, and holds the result."""
    settings, graph = result["report"]["settings"], workflow(NODES[kind][0])
    (node,) = (each for each in graph["nodes"] if each["type"] == kind)
    node["properties"]["quickstep_benchmark"] = result
    frontend.open({**graph, "nodes": [node], "links": []}, kind)
    widgets = {
        name: settings[name] for name in ("steps", "cfg", "sampler_name", "scheduler", "runs") if name in settings
    }
    frontend.fill(kind, **widgets, seed=int(settings["seed"]))
    frontend.page.wait_for_selector(".quickstep-verdict:visible")
    frontend.settle()


def save_picture(frontend, kind, file):
    ((left, top, width, height),) = frontend.on_nodes(kind, "[...node.getBounding()]")
    x, y = frontend.look_at(left - MARGIN, top - MARGIN)
    clip = {"x": x, "y": y, "width": width + 2 * MARGIN, "height": height + 3 * MARGIN}
    frontend.page.screenshot(path=file, clip=clip)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("race", type=Path, help="from bench --output")
    parser.add_argument("model")
    parser.add_argument("folder", type=Path, help="gets each node's picture, and its report as JSON")
    parser.add_argument("--host", metavar="DIR", help="the ComfyUI to use")
    parser.add_argument("--renderer", choices=RENDERERS, default="canvas")
    parser.add_argument("--theme", choices=("dark", "light"), default="dark")
    options = parser.parse_args()
    if not (results := stored_results(json.loads(options.race.read_text("utf-8")), options.model)):
        parser.error(f"that race ran neither `status` nor `compare` on {options.model}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        base, models = Path(scratch, "base"), Path(scratch, "models")
        models.mkdir()
        with Server(find_host(options.host, None), base, models) as server, chromium() as browser:
            frontend = Frontend(browser, server, size=(1800, 1700), scale=1.5)
            frontend.use(options.renderer, options.theme)
            frontend.set("Comfy.Graph.CanvasInfo", False)
            for kind, result in results.items():
                file = options.folder / f"{NODES[kind][1]}.png"
                show(frontend, kind, result)
                save_picture(frontend, kind, file)
                file.with_suffix(".json").write_text(json.dumps(result["report"], indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    main()
