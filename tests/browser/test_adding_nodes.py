"""Adding the nodes: from search, from a template, and with one command."""

import json
import re

import pytest
from browser import RENDERERS, workflow
from hosting import ON_GPU
from playwright.sync_api import expect
from small_workflows import (
    BENCHMARK,
    NUMBERS,
    SHIPPED,
    UNET,
    both_renderers,
    command,
    in_subgraph,
    lines,
    open_small,
    undo,
    wiring,
)

NEED_REAL_ENCODERS = ("Flux", "Flux GGUF", "Z-Image", "Qwen-Image", "Wan 2.2", "LTX-2", "MiniMax H3")
SPEED_UP, REMOVE = "Quickstep.SpeedUp", "Quickstep.Remove"


@both_renderers
def test_nodes_are_added_from_search_and_save_only_their_inputs(ui):
    for title, kind, text, values in (
        ("Compile UNet", UNET, "Not in use", 6),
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


@pytest.mark.parametrize("ui", RENDERERS, indirect=True)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "SD1.5" else pytest.mark.slow)
        for name in SHIPPED
        if name not in ("Benchmark", *NEED_REAL_ENCODERS)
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
    expect(ui.page.locator(".quickstep-status summary", has_text="kernels")).to_have_count(len(compiles))
    expect(lines(ui).filter(has_text="Plain ComfyUI")).to_have_count(0)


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
    expect(ui.page.locator(".quickstep-status", has_text=re.compile("Inductor.*Blocks compiledAll"))).to_have_count(1)


@pytest.mark.parametrize("name", NEED_REAL_ENCODERS[1:])
def test_the_server_accepts_a_template_once_its_models_are_there(ui, name):
    """The files are empty, so the job ends at its first loader."""
    graph = workflow(name)
    assert {node["type"] for node in graph["nodes"]} <= {"MarkdownNote", *ui.server.request("/object_info")}
    models = [model for node in graph["nodes"] for model in node["properties"].get("models", ())]
    for model in models:
        assert model["url"].endswith(f"/{model['name']}")
        (folder := ui.server.base / "models" / model["directory"]).mkdir(parents=True, exist_ok=True)
        (folder / model["name"]).touch()
    command(ui, "Comfy.RefreshNodeDefinitions")
    ui.open(graph, f"tab {next(NUMBERS)}")
    prompt = ui.page.evaluate("app.graphToPrompt()")["output"]
    files = {
        value
        for node in prompt.values()
        for value in node["inputs"].values()
        if re.search(r"\.(safetensors|gguf)$", str(value))
    }
    assert files == {model["name"] for model in models} and len(wiring(ui)) == len(graph["links"])
    expect(ui.page.locator(".quickstep-status").first).to_have_text("Not run yet")
    ui.queue()
    assert "Loader" in ui.ending()["node_type"]


def test_search_finds_compile_unet_by_what_it_serves(ui):
    ui.open({**workflow("SD1.5"), "nodes": [], "links": []}, f"tab {next(NUMBERS)}")
    ui.page.mouse.dblclick(500, 300, delay=20)
    for words in ("compile model", "flux", "video"):
        ui.page.get_by_placeholder(re.compile("Add a node|Search Nodes")).fill(words)
        ui.page.wait_for_timeout(700)
        expect(found := ui.page.get_by_role("option").filter(has_text="Compile UNet")).not_to_have_count(0)
    found.first.click()
    ui.page.mouse.click(500, 300)
    expect(lines(ui)).to_contain_text("Not in use")
    link = """() => {
        const [ours] = app.rootGraph.nodes;
        const add = (kind) => app.rootGraph.add(LiteGraph.createNode(kind));
        const [loader, sampler] = [add("UNETLoader"), add("KSampler")];
        loader.connect(0, ours, 0);
        ours.connect(0, sampler, 0);
    }"""
    ui.page.evaluate(link)
    assert wiring(ui) == [(UNET, "KSampler", "model"), ("UNETLoader", UNET, "model")]


@both_renderers
@pytest.mark.parametrize("nested", [(), ("CheckpointLoaderSimple",), ("CheckpointLoaderSimple", "KSampler")], ids=len)
def test_one_command_adds_the_nodes_in_one_step_and_another_removes_them(ui, nested):
    open_small(ui, "ControlNet")
    command(ui, REMOVE)
    plain = wiring(ui)
    assert ("CheckpointLoaderSimple", "KSampler", "model") in plain and "Quickstep" not in str(plain)
    if nested:
        in_subgraph(ui, *nested)
    ui.page.mouse.click(1500, 1250, button="right")
    ui.page.get_by_text("Speed up this workflow").click()
    ui.page.wait_for_function(f"JSON.stringify(app.rootGraph.serialize()).includes('{UNET}')", polling=100)
    expect(ui.page.get_by_text("Quickstep added").last).to_be_visible()
    fast = wiring(ui)
    loaded = {"UNet": "model", "VAE": "vae", "CLIP": "clip"}
    assert [link for link in fast if "Loader" in link[0]] == sorted([
        *(("CheckpointLoaderSimple", f"QuickstepCompile{part}", socket) for part, socket in loaded.items()),
        ("ControlNetLoader", "QuickstepCompileControlNet", "control_net"),
    ])  # fmt: skip
    assert len(fast) == len(plain) + 4
    command(ui, SPEED_UP)
    assert wiring(ui) == fast
    undo(ui)
    assert wiring(ui) == plain
    command(ui, "Comfy.Redo")
    assert wiring(ui) == fast
    if len(nested) == 1:
        ui.fill("CLIPTextEncode", text=f"picture {next(NUMBERS)}")
        ui.run()
        ui.look_at(-400, -400, scale=0.6)
        expect(lines(ui).locator("summary", has_text="kernels")).to_have_count(4)
        ui.look_at(30, 40)
    command(ui, REMOVE)
    assert wiring(ui) == plain and "QuickstepCompile" not in json.dumps(ui.page.evaluate("app.rootGraph.serialize()"))
    expect(ui.page.locator(".quickstep-status")).to_have_count(0)
    undo(ui)
    assert wiring(ui) == fast


def test_the_commands_reach_an_upscale_model(ui):
    ui.open({**workflow("SD1.5"), "nodes": [], "links": []}, f"tab {next(NUMBERS)}")
    link = """() => {
        const add = (kind) => app.rootGraph.add(LiteGraph.createNode(kind));
        add("UpscaleModelLoader").connect(0, add("ImageUpscaleWithModel"), 0);
    }"""
    ui.page.evaluate(link)
    plain, ours = wiring(ui), "QuickstepCompileUpscaleModel"
    command(ui, SPEED_UP)
    assert [each[:2] for each in wiring(ui)] == [(ours, "ImageUpscaleWithModel"), ("UpscaleModelLoader", ours)]
    expect(lines(ui)).to_have_count(1)
    command(ui, REMOVE)
    assert wiring(ui) == plain


def test_the_commands_are_in_the_main_menu_and_see_through_subgraphs(ui):
    open_small(ui, "Benchmark")
    before = wiring(ui)
    in_subgraph(ui, UNET)
    command(ui, SPEED_UP)
    assert [link for link in wiring(ui) if link not in before and "CLIP" not in str(link)] == []
    ui.page.locator(".comfy-menu-button-wrapper, [data-testid=comfy-menu-button]").click()
    ui.page.get_by_role("menuitem", name="Edit").hover()
    expect(ui.page.get_by_role("menuitem", name="Speed up this workflow")).to_be_visible()
    ui.page.get_by_role("menuitem", name="Remove the Compile nodes").click()
    expect(ui.page.get_by_text("These still need Quickstep: Benchmark.").last).to_be_visible()
    assert ("CheckpointLoaderSimple", BENCHMARK, "model") in wiring(ui)
    ui.on_nodes("CheckpointLoaderSimple", "{ node.connect(0, node.getOutputNodes(2)[0], 'baseline') }")
    command(ui, SPEED_UP)
    assert {("CheckpointLoaderSimple", BENCHMARK, "baseline"), (UNET, BENCHMARK, "model")} <= set(wiring(ui))


@pytest.mark.parametrize("mode", [2, 4], ids=["muted", "bypassed"])
def test_a_loader_that_is_switched_off_gets_no_node(ui, mode):
    open_small(ui, "ControlNet")
    command(ui, REMOVE)
    ui.on_nodes("ControlNetLoader", f"node.mode = {mode}")
    command(ui, SPEED_UP)
    assert UNET in str(wiring(ui)) and "QuickstepCompileControlNet" not in str(wiring(ui))
