"""The nodes as a user meets them: in the real frontend, against a real server, in both renderers."""

import itertools
import json
import os
import re
import uuid

import comfyui_version
import pytest
from browser import ENVIRONMENT, RENDERERS, WORKFLOWS, Frontend, NoBrowser, chromium, workflow
from comfyui_quickstep.bench.places import PACK
from comfyui_quickstep.bench.server import Server
from comfyui_quickstep.nodes.benchmark.exports import csv_text, markdown
from hosting import ON_GPU
from PIL import Image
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
both_renderers = pytest.mark.parametrize("ui", RENDERERS, indirect=True)
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def window(host_folder, models, tmp_path_factory):
    try:
        with chromium() as browser:
            base, folder = tmp_path_factory.mktemp("ui"), models(*STAND_INS.values())
            options = {"environment": ENVIRONMENT, "packs": [PACK / "bench" / "race_nodes"]}
            with Server(host_folder, base, folder, **options) as server:
                Image.new("RGB", (64, 64), "teal").save(base / "input" / "example.png")
                yield Frontend(browser, server, size=(1600, 1400))
    except NoBrowser as error:
        if os.environ.get("QUICKSTEP_NEEDS_BROWSER"):
            raise
        pytest.skip(str(error))


@pytest.fixture
def ui(window, request):
    window.use(getattr(request, "param", "canvas"))
    yield window
    errors, window.errors = [error for error in window.errors if "/extensions/quickstep/" in error], []
    window.page.keyboard.press("Escape")
    assert errors == []
    assert [url for url in window.requests if url.startswith("http") and not url.startswith(window.server.url)] == []


def skip_on_old_vue_nodes(ui, reason):
    if comfyui_version.__version__ == "0.16.3" and ui.page.evaluate("LiteGraph.vueNodesMode"):
        pytest.skip(f"with this frontend's Vue nodes, {reason}")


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


def verdict(ui):
    return ui.page.locator(".quickstep-verdict:visible")


def stored(ui):
    return ui.on_nodes(BENCHMARK, f"node.properties.{KEY} ?? null")[0]


def exported(ui):
    """What the two buttons give."""
    ui.page.get_by_role("button", name="Copy Markdown").click()
    expect(ui.page.get_by_role("button", name="Copied")).to_be_visible()
    with ui.page.expect_download() as download:
        ui.page.get_by_role("button", name="Download CSV").click()
    copied = ui.page.evaluate("navigator.clipboard.readText()").replace("\r\n", "\n")
    return copied, download.value.path().read_bytes().decode()


def assert_panel_fits(ui):
    """Returns the node's height on the screen."""
    ui.settle()
    panel = ui.page.locator(".quickstep-benchmark:visible")
    if ui.page.evaluate("LiteGraph.vueNodesMode"):
        top, height = (ui.page.locator(".lg-node", has=panel).bounding_box()[key] for key in ("y", "height"))
    else:
        ((top, height),) = ui.on_nodes(BENCHMARK, "[node.pos[1] + app.canvas.ds.offset[1], node.size[1]]")
    box = panel.bounding_box()
    assert 0 <= top + height - (box["y"] + box["height"]) < 70
    return height


@pytest.fixture(scope="module")
def result(window):
    """A real one, with a sweep, as a workflow stores it."""
    open_small(window, "Benchmark")
    window.fill(BENCHMARK, sweep="48x32")
    window.run()
    return stored(window)


def open_with_result(ui, result):
    nodes = workflow("Benchmark")["nodes"]
    next(node for node in nodes if node["type"] == BENCHMARK)["properties"][KEY] = result
    return open_small(ui, "Benchmark", nodes=nodes)


@both_renderers
def test_nodes_are_added_from_search_and_save_only_their_inputs(ui):
    for title, kind, text, values in (
        ("Compile UNet", UNET, "Not run yet", 6),
        ("Benchmark", BENCHMARK, "Run the workflow to measure", 9),
    ):
        ui.open({**workflow("SD1.5"), "nodes": [], "links": []}, f"tab {next(NUMBERS)}")
        ui.page.mouse.dblclick(500, 300, delay=20)
        search = ui.page.get_by_placeholder(re.compile("Add a node|Search Nodes"))
        search.fill(title)
        expect(ui.page.get_by_role("option").filter(has_text=re.compile(r"\w")).first).to_contain_text(title)
        search.press("Enter")
        expect(search).to_be_hidden()
        ui.page.mouse.click(500, 300)
        expect(ui.page.locator(".quickstep:visible")).to_contain_text(text)
        assert ui.on_nodes(kind, "node.serialize().widgets_values.length") == [values]
        (queued,) = ui.page.evaluate("app.graphToPrompt()")["output"].values()
        assert not any("quickstep" in name for name in queued["inputs"])


def test_templates_are_listed_with_thumbnails_and_nodes_have_help(ui):
    ui.page.evaluate("app.extensionManager.command.execute('Comfy.BrowseTemplates')")
    dialog = ui.page.get_by_role("dialog")
    dialog.get_by_text("quickstep", exact=True).first.click()
    for name in SHIPPED:
        thumbnail = dialog.get_by_role("img", name=name, exact=True)
        dialog.get_by_role("heading", name=name, exact=True).scroll_into_view_if_needed()
        expect(thumbnail).to_have_js_property("naturalWidth", 400)
    dialog.get_by_role("img", name="Benchmark", exact=True).click()
    ui.page.wait_for_function("app.extensionManager.workflow.activeWorkflow.filename === 'Benchmark'")
    ours = [kind for kind in ui.server.request("/object_info") if kind.startswith("Quickstep")]
    assert len(ours) >= 5
    for kind in ours:
        assert ui.page.request.get(f"{ui.server.url}/extensions/quickstep/docs/{kind}.md").text().startswith("# ")


@both_renderers
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "SD1.5" else pytest.mark.slow)
        for name in SHIPPED
        if name not in ("Benchmark", "Flux")
    ],
)
def test_a_shipped_workflow_gives_a_picture_on_the_fast_path(ui, name):
    open_small(ui, name)
    ui.fill("KSamplerAdvanced", steps=3, noise_seed=next(NUMBERS))
    ui.on_nodes("KSamplerAdvanced", "node.widgets.forEach((widget) => widget.value === 20 && (widget.value = 2))")
    if ui.on_nodes("QuickstepCompileCLIP", "node.id"):  # An unchanged prompt would not be encoded again.
        ui.fill("CLIPTextEncode", text=f"picture {next(NUMBERS)}")
    ui.look_at(30, 40, 0.8)
    ui.run()
    assert ui.on_nodes("SaveImage", "app.nodeOutputs[node.id].images.length") == [1]
    compiles = [node for node in workflow(name)["nodes"] if node["type"].startswith("QuickstepCompile")]
    expect(ui.page.locator(".quickstep-status[data-tone=fast]")).to_have_count(len(compiles))


@both_renderers
def test_the_flux_workflow_loads_with_every_input_connected(ui):
    open_small(ui, "Flux")
    known = ui.server.request("/object_info")
    for node in ui.page.evaluate("app.graphToPrompt()")["output"].values():
        assert set(node["inputs"]) >= set(known[node["class_type"]]["input"]["required"])
    expect(lines(ui)).to_have_text(["Not run yet"] * 2)


@pytest.mark.slow
def test_the_flux_workflow_runs_compiled_blocks(ui):
    open_small(ui, "Flux")
    random_text = """{
        const text = app.rootGraph.add(LiteGraph.createNode("RaceRandomConditioning"));
        [text.widgets[0].value, text.widgets[1].value] = [20, 4096];
        for (const reader of node.getOutputNodes(0)) text.connect(0, reader, 0);
    }"""
    ui.on_nodes("CLIPTextEncode", random_text)
    ui.fill(UNET, backend="auto" if ON_GPU else "inductor")
    for steps in (400, 2) if ON_GPU else (2,):  # On a GPU, steps go on as plain ComfyUI while the compiler loads.
        ui.fill("KSampler", steps=steps)
        ui.run()
    expect(ui.page.locator(".quickstep-status[data-tone=fast]", has_text="Inductor")).to_have_count(1)


@both_renderers
def test_the_status_line_is_live_and_stays_with_its_workflow(ui):
    other, tab = open_small(ui, "SD1.5"), open_small(ui, "SD1.5")
    ui.run()
    ui.fill(UNET, channels_last=False)
    watch = """(line) => {
        window.said = [];
        new MutationObserver(() => said.push(line.textContent)).observe(line, { childList: true });
    }"""
    lines(ui).evaluate(watch)
    ui.run()
    assert "Checking against plain ComfyUI… 0 s" in ui.page.evaluate("said")
    expect(lines(ui)).to_contain_text([FAST])
    expect(lines(ui)).to_contain_text("rebuilt because the settings changed")
    ui.switch_to(other)
    expect(lines(ui)).to_have_text("Not run yet")
    ui.switch_to(tab)
    expect(lines(ui)).to_contain_text(FAST)


@pytest.mark.slow
def test_the_status_line_follows_a_cached_model_to_a_node_with_another_id(ui):
    open_small(ui, "SD1.5")
    ui.run()
    graph = workflow("SD1.5")
    compile_node = next(node for node in graph["nodes"] if node["type"] == UNET)
    for link in graph["links"]:
        link[1], link[3] = (77 if end == compile_node["id"] else end for end in (link[1], link[3]))
    compile_node["id"] = graph["last_node_id"] = 77
    open_small(ui, "SD1.5", **graph)
    ui.page.evaluate("app.api.addEventListener('execution_cached', ({ detail }) => (window.cached = detail.nodes))")
    ui.run()
    assert "77" in ui.page.evaluate("cached")
    expect(lines(ui)).to_contain_text(FAST)


def test_the_status_line_gives_the_reason_for_a_fallback_inside_a_subgraph(ui):
    ui.open({**workflow("SD1.5"), "nodes": [], "links": []}, f"tab {next(NUMBERS)}")
    build = """() => {
        const [loader, compile, sink] = ["VAELoader", "QuickstepCompileVAE", "PreviewAny"].map((kind) =>
            app.rootGraph.add(LiteGraph.createNode(kind)));
        loader.widgets[0].value = "pixel_space";
        loader.connect(0, compile, 0);
        compile.connect(0, sink, 0);
        app.canvas.setGraph(app.rootGraph.convertToSubgraph(new Set([compile])).subgraph);
    }"""
    ui.page.evaluate(build)
    ui.look_at(-300, -100)
    ui.run()
    expect(ui.page.locator(".quickstep-status[data-tone=fallback]:visible")).to_contain_text("Plain ComfyUI · only the")


@both_renderers
@pytest.mark.slow
def test_with_the_compile_nodes_bypassed_the_model_is_measured_alone(ui):
    open_small(ui, "Benchmark")
    for kind in (UNET, "QuickstepCompileVAE"):
        ui.on_nodes(kind, "{ app.canvas.selectItems([node], true) }")
    ui.page.evaluate("app.extensionManager.command.execute('Comfy.Canvas.ToggleSelectedNodes.Bypass')")
    ui.run()
    expect(verdict(ui)).to_contain_text("nothing to compare")
    expect(ui.page.locator(".quickstep-pictures img")).to_have_count(1)
    first = stored(ui)
    ui.run()
    assert stored(ui)["report"]["results"] != first["report"]["results"]
    assert_panel_fits(ui)


@both_renderers
def test_the_panel_shows_the_result_and_exports_it(ui, result):
    open_with_result(ui, result)
    main, panel = result["report"]["results"][0], ui.page.locator(".quickstep-benchmark:visible")
    assert main["model"]["path"].startswith(FAST) and main["comparison"]["psnr_db"] > 30
    expect(verdict(ui)).to_contain_text(result["summary"]["headline"])
    widths = [bar.bounding_box()["width"] for bar in panel.locator(".quickstep-bar").all()]
    speeds = main["baseline"]["its_per_second"] / main["model"]["its_per_second"]
    assert len(widths) == 6 and widths[0] / widths[1] == pytest.approx(speeds, rel=0.05)
    expect(panel.locator("polyline")).to_have_count(2)
    expect(panel.get_by_role("cell", name="48×32")).to_be_visible()

    panel.get_by_role("slider").click(position={"x": 30, "y": 100})
    divider, frame = (panel.locator(name).bounding_box() for name in (".quickstep-divider", ".quickstep-pictures"))
    assert divider["x"] - frame["x"] == pytest.approx(30, abs=4)
    skip_on_old_vue_nodes(ui, "the buttons lie outside the test's window")
    assert exported(ui) == (markdown(result["summary"]), csv_text(result["csv"]))

    folded, first_run = assert_panel_fits(ui), panel.get_by_role("cell", name="First run", exact=True)
    expect(first_run).to_be_hidden()
    panel.get_by_text("Details").click()
    expect(first_run).to_be_visible()
    assert assert_panel_fits(ui) > folded + 200
    panel.get_by_text("Details").click()
    assert assert_panel_fits(ui) == pytest.approx(folded, abs=2)

    brightness = "(panel) => Number(getComputedStyle(panel).color.match(/\\d+/)[0])"
    dark = panel.evaluate(brightness)
    ui.set("Comfy.ColorPalette", "light")
    assert panel.evaluate(brightness) < 100 < dark


@both_renderers
def test_a_result_reaches_only_its_own_tab_and_survives_a_reload(ui):
    same_file = str(uuid.uuid4())
    other, tab = (open_small(ui, "Benchmark", id=same_file) for _ in range(2))
    ui.fill(BENCHMARK, steps=400 if ON_GPU else 8, runs=3)
    ui.queue()
    expect(ui.page.locator(".quickstep-phase:visible")).to_contain_text("Measuring")
    ui.switch_to(other)
    assert ui.page.evaluate("endings.length") == 0
    assert ui.ending()["type"] == "execution_success"
    expect(ui.page.locator(".quickstep-benchmark:visible")).to_have_text(
        "Run the workflow to measure. The result appears here."
    )
    expect(lines(ui)).to_have_text(["Not run yet"] * 2)
    ui.switch_to(tab)
    expect(verdict(ui)).to_be_visible()
    measured = stored(ui)
    ui.switch_to(other)
    assert stored(ui) is None
    ui.switch_to(tab)

    ui.page.evaluate("app.extensionManager.workflow.saveWorkflow(app.extensionManager.workflow.activeWorkflow)")
    saved = ui.server.request(f"/userdata/workflows%2F{tab.replace(' ', '%20')}.json")
    assert [node["properties"][KEY] for node in saved["nodes"] if node["type"] == BENCHMARK] == [measured]
    for picture in measured["pictures"]:  # As a restart does.
        (ui.server.base / "temp" / picture["file"]).unlink()
    skip_on_old_vue_nodes(ui, "a reload comes back on another tab")
    ui.reload()
    expect(verdict(ui)).to_contain_text(measured["summary"]["headline"])
    expect(ui.page.locator(".quickstep-pictures img").last).to_have_js_property("naturalWidth", 32)


def test_cancel_ends_the_measuring_and_keeps_the_last_result(ui, result):
    open_with_result(ui, result)
    ui.fill(BENCHMARK, steps=5000)
    ui.page.evaluate("window.steps = 0; app.api.addEventListener('progress', ({ detail }) => (steps = detail.max))")
    ui.queue()
    expect(ui.page.locator(".quickstep-phase:visible")).to_have_text("Measuring Plain, 32×32: first run")
    ui.page.wait_for_function("steps > 5000")
    ui.page.evaluate("app.extensionManager.command.execute('Comfy.Interrupt')")
    assert ui.ending()["type"] == "execution_interrupted"
    expect(ui.page.locator(".quickstep-phase:visible")).to_have_count(0)
    assert stored(ui) == result


@pytest.mark.slow
def test_with_run_on_change_a_result_does_not_queue_another_run(ui):
    open_small(ui, "Benchmark")
    tracker = "app.extensionManager.workflow.activeWorkflow.changeTracker"
    ui.page.evaluate(f"{tracker}.captureCanvasState ? {tracker}.captureCanvasState() : {tracker}.checkState()")
    ui.page.evaluate("window.queued = 0; app.api.addEventListener('execution_start', () => queued++)")
    ui.page.evaluate("app.extensionManager.queueSettings.mode = 'change'")
    try:
        ui.run()
        expect(verdict(ui)).to_be_visible()
        ui.page.wait_for_timeout(1500)
        assert ui.page.evaluate("queued") == 1
    finally:
        ui.page.evaluate("app.extensionManager.queueSettings.mode = 'disabled'")


def test_text_in_a_shared_workflow_stays_text(ui, result):
    text = '=1+1 <img src=x onerror="window.ran = true">|*'

    def replaced(value):
        if isinstance(value, dict):
            return {key: replaced(each) for key, each in value.items()}
        return list(map(replaced, value)) if isinstance(value, list) else text if isinstance(value, str) else value

    shared = replaced(result)
    open_with_result(ui, shared)
    ui.look_at(30, 40, 0.65)
    expect(verdict(ui)).to_have_text(f"{text} {text}")
    copied, table = exported(ui)
    assert (copied, table) == (markdown(shared["summary"]), csv_text(shared["csv"]))
    assert table.startswith("\"'=1+1") and "\\<img" in copied
    assert ui.page.evaluate("window.ran") is None
    for damaged, message in (({"summary": 3}, "cannot be read"), ({"report": {"version": 99}}, "newer Quickstep")):
        open_with_result(ui, damaged)
        expect(ui.page.locator(".quickstep-benchmark:visible")).to_contain_text(message)
