"""Adding the nodes: from search, from a template, and with one command."""

import json
import re
from contextlib import suppress
from itertools import combinations

import pytest
from browser import RENDERERS, workflow
from hosting import ON_GPU
from PIL import Image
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
    record_change,
    undo,
    wiring,
)

NEED_REAL_ENCODERS = ("Flux", "Flux GGUF", "Z-Image", "Qwen-Image", "Wan 2.2", "LTX-2", "MiniMax H3")
SPEED_UP, REMOVE = "Quickstep.SpeedUp", "Quickstep.Remove"


def open_search(ui):
    """On a busy machine two clicks may be too far apart to count as a double click."""
    search = ui.page.get_by_placeholder(re.compile("Add a node|Search Nodes"))
    for _ in range(10):
        ui.page.mouse.dblclick(500, 300, delay=20)
        with suppress(AssertionError):
            expect(search).to_be_visible(timeout=10_000)
            break
    return search


@both_renderers
def test_nodes_are_added_from_search_and_save_only_their_inputs(ui):
    for title, kind, text, values in (
        ("Compile UNet", UNET, "Not in use", 6),
        ("Benchmark", BENCHMARK, "Run the workflow to measure", 9),
    ):
        ui.open({**workflow("SD1.5"), "nodes": [], "links": []}, f"tab {next(NUMBERS)}")
        search = open_search(ui)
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
        if name not in ("Benchmark", "Compare Speed-ups", *NEED_REAL_ENCODERS)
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
    ui.run()
    route = "Fused kernels" if ON_GPU else "Inductor"
    expect(ui.page.locator(".quickstep-status", has_text=re.compile(f"{route}.*Blocks compiledAll"))).to_have_count(1)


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
    search = open_search(ui)
    for words in ("compile model", "flux", "video"):
        search.fill(words)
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


def test_the_added_nodes_form_a_column_that_covers_nothing(ui):
    open_small(ui, "SD1.5")
    command(ui, REMOVE)
    command(ui, SPEED_UP)
    ui.fill("CLIPTextEncode", text=f"picture {next(NUMBERS)}")
    ui.look_at(-500, -300, scale=0.6)
    ui.run()
    boxes = ui.page.evaluate("app.rootGraph.nodes.map((node) => [node.type, ...node.pos, ...node.size])")
    assert [x for kind, x, *_ in boxes if "Quickstep" in kind].count(ui.on_nodes(UNET, "node.pos[0]")[0]) == 3
    for (first, x, y, width, height), (second, u, v, across, down) in combinations(boxes, 2):
        is_apart = x + width <= u or u + across <= x or y + height <= v - 30 or v + down <= y - 30
        assert is_apart or "Quickstep" not in first + second, (first, second)


def test_a_promoted_file_counts_and_a_bypassed_or_unused_compile_node_does_not(ui):
    open_small(ui, "SD1.5")
    unused = "{ node.getInputNode(0).connect(0, node.getOutputNodes(0)[0], 0) }"
    ui.on_nodes(UNET, unused)
    bypassed = """{
        const other = Object.assign(app.rootGraph.add(LiteGraph.createNode("TorchCompileModel")), { mode: 4 });
        node.getInputNode(0).connect(0, other, 0);
        other.connect(0, node, 0);
    }"""
    ui.on_nodes("KSampler", bypassed)
    promote = """{
        const file = node.widgets[0].value;
        const { node: outer, subgraph } = app.rootGraph.convertToSubgraph(new Set([node]));
        const [inner] = subgraph.nodes;
        subgraph.addInput("file", "COMBO").connect(inner.inputs[0], inner);
        inner.widgets[0].value = "absent.safetensors";
        outer.widgets.at(-1).value = file;
    }"""
    ui.on_nodes("CheckpointLoaderSimple", promote)
    record_change(ui)
    command(ui, SPEED_UP)
    assert {(UNET, "KSampler"), ("QuickstepCompileVAE", "VAEDecode"), ("QuickstepCompileCLIP", "CLIPTextEncode")} <= {
        link[:2] for link in wiring(ui)
    }


def test_a_workflow_without_a_model_of_comfyuis_kind_is_told_so(ui):
    ui.open({**workflow("SD1.5"), "nodes": [], "links": []}, f"tab {next(NUMBERS)}")
    command(ui, SPEED_UP)
    expect(ui.page.get_by_text("These models cannot be sped up").last).to_be_visible()


def test_removing_takes_the_settings_that_replaced_onediffs_boosters(ui):
    open_small(ui, "SD1.5")
    boosters = """{
        const [settings, text] = ["QuickstepOneDiffSettings", "PrimitiveString"].map((kind) =>
            app.rootGraph.add(LiteGraph.createNode(kind)));
        settings.connect(0, text, 0);
        text.connect(0, node, node.findInputSlot("config"));
    }"""
    ui.on_nodes(UNET, boosters)
    command(ui, REMOVE)
    assert not re.search("Quickstep|PrimitiveString", str(ui.page.evaluate("app.rootGraph.nodes.map((n) => n.type)")))


def test_onediffs_file_in_api_format_gets_the_steps_that_convert_it(ui):
    open_small(ui, "SD1.5")
    command(ui, REMOVE)
    prompt = ui.page.evaluate("app.graphToPrompt()")["output"]
    (loader,) = (node for node in prompt.values() if node["class_type"] == "CheckpointLoaderSimple")
    loader["class_type"], loader["inputs"]["vae_speedup"] = "OneDiffCheckpointLoaderSimple", "disable"
    ui.page.evaluate("(prompt) => app.loadApiJson(prompt, 'onediff')", prompt)
    steps = ui.page.get_by_text(re.compile("In a text editor")).last.inner_text()
    text = json.dumps(prompt)
    for old, new in re.findall(r"(\w+) with (\w+)", steps):
        text = text.replace(old, new)
    ui.page.evaluate("(prompt) => app.loadApiJson(prompt, 'converted')", json.loads(text))
    ui.settle()
    ui.run()
    assert "kernels" in ui.page.locator(".quickstep-status").first.text_content()
    ui.requests[:] = [url for url in ui.requests if "/comfy-nodes/" not in url]  # The frontend looks a missing node up.


def test_the_setting_speeds_up_a_graph_that_stays_as_it_is(ui):
    open_small(ui, "SD1.5")
    command(ui, REMOVE)
    ui.fill("CLIPTextEncode", text=f"picture {next(NUMBERS)}")
    plain, panel = wiring(ui), ui.page.locator(".quickstep-added")
    ui.set("Quickstep.SpeedUpEveryWorkflow", True)
    try:
        ui.run()
    finally:
        ui.set("Quickstep.SpeedUpEveryWorkflow", False)
    expect(panel.locator(".quickstep-status summary", has_text="kernels")).to_have_count(3)
    expect(panel).to_contain_text("Compile UNet")
    (saved,) = ui.on_nodes("SaveImage", "app.nodeOutputs[node.id].images[0].filename")
    with Image.open(ui.server.base / "output" / saved) as picture:
        assert wiring(ui) == plain and "QuickstepCompile" not in picture.info["prompt"] + picture.info["workflow"]
    ui.run()
    expect(panel).to_have_count(0)
