"""The Benchmark node's panel, in the real frontend."""

import json
import re
import time
import uuid

import pytest
from browser import workflow
from comfyui_quickstep.bench.places import PACK
from comfyui_quickstep.nodes.benchmark.exports import csv_text, markdown
from hosting import ON_GPU
from PIL import Image
from playwright.sync_api import expect
from small_workflows import (
    BENCHMARK,
    FAST,
    KEY,
    UNET,
    both_renderers,
    command,
    lines,
    open_small,
    record_change,
)


def notice(ui):
    return ui.page.locator(".quickstep-notice:visible")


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
@pytest.mark.thorough
def test_a_result_reaches_only_its_own_tab_and_survives_a_reload(ui):
    same_file = str(uuid.uuid4())
    other, tab = (open_small(ui, "Benchmark", id=same_file) for _ in range(2))
    ui.fill(BENCHMARK, steps=400 if ON_GPU else 8, runs=3)
    ui.queue()
    expect(notice(ui)).to_contain_text("Measuring")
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
    for picture in measured["frames"][0]["pictures"]:  # As a restart does.
        (ui.server.base / "temp" / picture["file"]).unlink()
    ui.reload()
    expect(verdict(ui)).to_contain_text(measured["summary"]["headline"])
    expect(ui.page.locator(".quickstep-pictures img").last).to_have_js_property("naturalWidth", 32)


def test_cancel_ends_the_measuring_and_keeps_the_last_result(ui, result):
    open_with_result(ui, result)
    ui.fill(BENCHMARK, steps=5000)
    ui.page.evaluate("window.steps = 0; app.api.addEventListener('progress', ({ detail }) => (steps = detail.max))")
    ui.queue()
    expect(notice(ui)).to_have_text("Measuring Plain, 32×32: first run")
    ui.page.wait_for_function("steps > 5000")
    ui.page.evaluate("app.extensionManager.command.execute('Comfy.Interrupt')")
    assert ui.ending()["type"] == "execution_interrupted"
    expect(notice(ui)).to_contain_text("From an earlier job")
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


@both_renderers
@pytest.mark.thorough
def test_a_result_outlives_undo_and_a_jobs_picture_carries_only_its_own(ui, result):
    open_with_result(ui, result)
    expect(notice(ui)).to_contain_text("From an earlier job")
    savers = """{
        const add = (kind) => app.rootGraph.add(Object.assign(LiteGraph.createNode(kind), { pos: [1400, 80] }));
        const [decode, save] = ["VAEDecode", "SaveImage"].map(add);
        node.connect(0, decode, 0);
        node.getInputNode(node.findInputSlot("vae")).connect(0, decode, 1);
        decode.connect(0, save, 0);
    }"""
    ui.on_nodes(BENCHMARK, savers)
    record_change(ui)
    ui.fill("EmptyLatentImage", batch_size=3)
    record_change(ui)
    ui.run()
    expect(notice(ui)).to_have_count(0)
    measured, job = stored(ui), ui.page.evaluate("endings[0].prompt_id")
    assert measured["job"] == job

    def results_in(graph):
        return [node["properties"].get(KEY) for node in graph["nodes"] if node["type"] == BENCHMARK]

    (saved,) = ui.on_nodes("SaveImage", "app.nodeOutputs[node.id].images[0].filename")
    with Image.open(ui.server.base / "output" / saved) as picture:
        assert results_in(json.loads(picture.info["workflow"])) == [measured]
    queued = ui.server.request(f"/history/{job}")[job]["prompt"][3]["extra_pnginfo"]["workflow"]
    assert results_in(queued) in ([None], [measured])

    first = ui.page.locator(".quickstep-pictures img").first
    expect(first).to_have_attribute("src", re.compile(measured["frames"][0]["pictures"][0]["file"]))
    ui.page.get_by_role("slider", name="Frame").fill("2")
    expect(ui.page.locator(".quickstep-picker")).to_have_text("Picture 3 of 3")
    expect(first).to_have_attribute("src", re.compile(measured["frames"][2]["pictures"][0]["file"]))

    for _ in range(4):  # The frontend makes steps of its own, as when a picture makes Save Image taller.
        if ui.on_nodes("EmptyLatentImage", "node.widgets[2].value") == [3]:
            command(ui, "Comfy.Undo")
    assert ui.on_nodes("EmptyLatentImage", "node.widgets[2].value") == [1]
    history = "[tracker.activeState, ...tracker.undoQueue, ...tracker.redoQueue]"
    states = ui.page.evaluate(f"((tracker) => {history})(app.extensionManager.workflow.activeWorkflow.changeTracker)")
    assert stored(ui) == measured and all(results_in(state) == [measured] for state in states)


@pytest.mark.thorough
def test_a_result_that_came_while_the_page_was_closed_is_fetched(ui):
    open_small(ui, "Benchmark")
    ui.fill(BENCHMARK, steps=400 if ON_GPU else 12)
    record_change(ui)
    ui.page.evaluate("app.extensionManager.workflow.saveWorkflow(app.extensionManager.workflow.activeWorkflow)")
    ui.queue()
    expect(notice(ui)).to_contain_text("Measuring")
    ui.page.goto(f"{ui.server.url}/system_stats")
    while ui.server.request("/queue")["queue_running"]:
        time.sleep(0.1)
    ui.reload()
    expect(verdict(ui)).to_be_visible()
    expect(notice(ui)).to_have_count(0)
    expect(lines(ui).first).to_contain_text("a step, was")


@both_renderers
def test_a_bad_name_is_blamed_on_no_other_input(ui):
    open_small(ui, "Benchmark")
    ui.fill(BENCHMARK, sweep="64x64", save_as="../up")
    record_change(ui)
    expect(notice(ui)).to_contain_text("save_as: The name to save as must stay inside")
    with ui.page.expect_response(lambda answer: answer.url.endswith("/prompt") and answer.status == 400) as refusal:
        ui.page.evaluate("app.queuePrompt(0)")
    ((error,),) = [node["errors"] for node in refusal.value.json()["node_errors"].values()]
    assert error["details"].startswith("save_as: ") and "sweep" not in [error["extra_info"].get("input_name")]


def test_a_result_of_the_first_release_opens_whole(ui, result):
    report = json.loads((PACK / "tests" / "support" / "released" / "benchmark.json").read_text("utf-8"))
    old = {
        "report": report,
        "summary": result["summary"],
        "csv": [["a"]],
        "pictures": result["frames"][0]["pictures"],
        "saved_as": None,
    }
    open_with_result(ui, old)
    expect(verdict(ui)).to_be_visible()
    expect(ui.page.locator(".quickstep-pictures img")).to_have_count(2)
    assert stored(ui) == old


def test_a_result_with_its_first_pictures_beside_its_frames_opens_whole(ui, result):
    pictures = result["frames"][0]["pictures"]
    open_with_result(
        ui, {**result, "pictures": pictures, "frames": [{"label": "A"}, {"label": "B", "pictures": pictures}]}
    )
    expect(ui.page.locator(".quickstep-pictures img")).to_have_count(2)
    for place, label in (("1", "B"), ("0", "A")):
        ui.page.get_by_role("slider", name="Frame").fill(place)
        expect(ui.page.locator(".quickstep-picker")).to_have_text(label)


@both_renderers
def test_the_template_and_its_result_fit_a_small_window(ui, result):
    size = ui.page.viewport_size
    ui.page.set_viewport_size({"width": 1440, "height": 780})
    try:
        ui.settle()
        graph = workflow("Benchmark")
        ui.page.evaluate("(graph) => app.loadGraphData(graph, true, true, 'small', { openSource: 'template' })", graph)
        ui.settle()
        ui.on_nodes(BENCHMARK, f"{{ node.properties.{KEY} = argument; node.onConfigure?.(node.serialize()) }}", result)
        ui.page.wait_for_timeout(600)
        box = ui.page.locator(".quickstep-columns:visible").bounding_box()
        assert ui.page.evaluate("app.canvas.ds.scale") >= 0.7
        assert box["x"] + box["width"] < 1440 and box["y"] + box["height"] < 780
    finally:
        ui.page.set_viewport_size(size)
        ui.page.evaluate("app.extensionManager.workflow.closeWorkflow(app.extensionManager.workflow.activeWorkflow)")


@pytest.mark.thorough
def test_a_discarded_run_never_replaces_the_saved_result(ui, result):
    tab = open_with_result(ui, result)
    workflows = "app.extensionManager.workflow"
    ui.page.evaluate(f"{workflows}.saveWorkflow({workflows}.activeWorkflow)")
    ui.run()
    assert stored(ui) != result
    for reloads in (False, True):
        command(ui, "Workspace.CloseWorkflow", wait=False)
        discard = ui.page.get_by_role("dialog").get_by_role("button", name=re.compile("anyway|^No$|Don.t save"))
        while ui.page.evaluate(f"{workflows}.activeWorkflow.filename") == tab:
            if discard.is_visible() and discard.is_enabled():
                discard.dispatch_event("click")
            ui.settle()
        if reloads:
            ui.reload()
        ui.page.evaluate("app.extensionManager.command.execute('Workspace.ToggleSidebarTab.workflows')")
        ui.page.locator(".comfyui-workflows-browse").get_by_text(tab, exact=True).click()
        ui.page.wait_for_function(f"(name) => {workflows}.activeWorkflow.filename === name", arg=tab)
        ui.page.evaluate("app.extensionManager.command.execute('Workspace.ToggleSidebarTab.workflows')")
        expect(notice(ui)).to_contain_text("From an earlier job")
        ui.page.wait_for_timeout(500)
        assert stored(ui) == result


def test_a_result_is_outdated_by_another_size(ui):
    open_small(ui, "Benchmark")
    ui.run()
    expect(verdict(ui)).to_be_visible()
    ui.fill("EmptyLatentImage", width=48)
    record_change(ui)
    expect(notice(ui)).to_contain_text("Outdated")


@pytest.mark.thorough
def test_a_hidden_tabs_result_outlives_a_restart_and_a_reload(ui):
    other, tab = (open_small(ui, "Benchmark") for _ in range(2))
    ui.fill(BENCHMARK, steps=400 if ON_GPU else 8)
    ui.page.evaluate("app.extensionManager.workflow.saveWorkflow(app.extensionManager.workflow.activeWorkflow)")
    ui.fill(BENCHMARK, control_after_generate="fixed")
    record_change(ui)
    ui.queue()
    expect(notice(ui)).to_contain_text("Measuring")
    ui.switch_to(other)
    assert ui.ending()["type"] == "execution_success"
    ui.server.restart()
    ui.reload()
    ui.switch_to(tab)
    expect(verdict(ui)).to_be_visible()
