"""Draws a Benchmark result in the real frontend, for the README.

    python tests/support/screenshot.py --host COMFYUI result.json docs/images/benchmark.png

Run it with a Python that has ComfyUI's requirements and Playwright. It needs no GPU and no model.
`result.json` holds the `output` of the node's `executed` event, which is also its entry in /history.
That includes small pictures. The lossless ones from ComfyUI's temp folder are used if they lie beside it.
"""

import argparse
import importlib.util
import json
import shutil
import sys
import tempfile
from pathlib import Path

from browser import RENDERERS, Frontend, chromium, workflow

spec = importlib.util.spec_from_file_location("comfyui_quickstep", Path(__file__).resolve().parents[2] / "__init__.py")
sys.modules["comfyui_quickstep"] = importlib.util.module_from_spec(spec)

from comfyui_quickstep.bench.server import Server  # noqa: E402
from comfyui_quickstep.cli.environment import find_host  # noqa: E402

BENCHMARK = "QuickstepBenchmark"
MARGIN = 28


def show(frontend, shown):
    """Opens a lone Benchmark node that is set to what was measured, and holds the result."""
    settings, results = shown["report"]["settings"], shown["report"]["results"]
    graph = workflow("Benchmark")
    (node,) = (each for each in graph["nodes"] if each["type"] == BENCHMARK)
    node["properties"]["quickstep_benchmark"] = shown
    frontend.open({**graph, "nodes": [node], "links": []}, "Benchmark")
    sweep = ", ".join(
        f"{each['width']}x{each['height']}" + f" x{each['batch']}" * (each["batch"] > 1) for each in results[1:]
    )
    widgets = {name: settings[name] for name in ("steps", "cfg", "sampler_name", "scheduler", "runs")}
    frontend.fill(BENCHMARK, **widgets, seed=int(settings["seed"]), sweep=sweep)
    frontend.page.wait_for_selector(".quickstep-verdict")
    frontend.settle()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("result", type=Path)
    parser.add_argument("png", type=Path)
    parser.add_argument("--host", metavar="DIR", help="the ComfyUI to use")
    parser.add_argument("--renderer", choices=RENDERERS, default="canvas")
    parser.add_argument("--theme", choices=("dark", "light"), default="dark")
    options = parser.parse_args()
    shown = json.loads(options.result.read_text("utf-8"))["quickstep_benchmark"][-1]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        base, models = Path(scratch, "base"), Path(scratch, "models")
        models.mkdir()
        with Server(find_host(options.host, None), base, models) as server, chromium() as browser:
            (base / "temp").mkdir(exist_ok=True)
            for picture in options.result.parent.glob("quickstep_*.png"):
                shutil.copy(picture, base / "temp")
            frontend = Frontend(browser, server, size=(1800, 1500), scale=1.5)
            frontend.use(options.renderer, options.theme)
            frontend.set("Comfy.Graph.CanvasInfo", False)
            show(frontend, shown)
            ((left, top, width, height),) = frontend.on_nodes(BENCHMARK, "[...node.getBounding()]")
            x, y = frontend.look_at(left - MARGIN, top - MARGIN)
            clip = {"x": x, "y": y, "width": width + 2 * MARGIN, "height": height + 3 * MARGIN}
            frontend.page.screenshot(path=options.png, clip=clip)


if __name__ == "__main__":
    main()
