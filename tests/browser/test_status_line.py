"""The status on the Compile nodes, in the real frontend."""

import re

import comfyui_version
import pytest
from browser import workflow
from playwright.sync_api import expect
from small_workflows import (
    FAST,
    NUMBERS,
    UNET,
    both_renderers,
    command,
    in_subgraph,
    lines,
    open_small,
    record_change,
)


def expect_status(ui, tone, *texts, index=0):
    line = lines(ui).nth(index)
    for text in texts:
        expect(line.get_by_role("status")).to_contain_text(text)
    expect(line).to_have_attribute("data-tone", tone)


def put_after_compile(ui, kind, **values):
    script = """{
        const added = app.rootGraph.add(LiteGraph.createNode(argument));
        added.pos = [400, 1000];
        for (const reader of node.getOutputNodes(0)) added.connect(0, reader, 0);
        node.connect(0, added, 0);
    }"""
    ui.on_nodes(UNET, script, kind)
    ui.fill(kind, **values)


def answer_next_prompt_after_its_end(ui):
    """The order that a job from ComfyUI's cache often has, as it takes no time."""
    script = """() => {
        app.api.queuePrompt = async (...args) => {
            delete app.api.queuePrompt;
            const answer = await app.api.queuePrompt(...args);
            while (!endings.length) await new Promise(requestAnimationFrame);
            return answer;
        };
    }"""
    ui.page.evaluate(script)


@both_renderers
def test_it_leads_with_the_measured_times_and_opens_its_details(ui):
    open_small(ui, "SD1.5")
    ui.fill("CLIPTextEncode", text="a private prompt")
    ui.fill(UNET, channels_last=False, dynamic="on" if ui.page.evaluate("LiteGraph.vueNodesMode") else "off")
    ui.fill("KSampler", steps=8)
    put_after_compile(ui, "AcceptUnsteadyTimes")
    ui.run()
    expect(lines(ui).locator("b")).to_have_text(
        re.compile(r"(as fast|No clear gain|Slower than plain) \(.* a step, was")
    )
    expect(lines(ui).get_by_text("Memory held")).to_be_hidden()
    lines(ui).get_by_role("status").click()
    expect(lines(ui).locator("dl")).to_contain_text(re.compile(f"Route{FAST}.*Memory held"))
    lines(ui).get_by_role("button", name="Copy report").click()
    expect(lines(ui).get_by_role("button", name="Copied")).to_be_visible()
    report = ui.page.evaluate("navigator.clipboard.readText()")
    for part in (
        f"Route: {FAST}",
        "Model: SD15",
        "channels_last",
        f"comfyui: {comfyui_version.__version__}",
        "inductor: ",
    ):
        assert part in report
    assert not re.search("private|safetensors|[/\\\\]", report), report


@both_renderers
def test_it_stays_with_its_workflow_through_the_cache_and_a_reload(ui):
    other, tab = open_small(ui, "SD1.5"), open_small(ui, "SD1.5")
    ui.fill("KSampler", control_after_generate="fixed")
    ui.run()
    expect(lines(ui)).to_contain_text(FAST)
    ui.switch_to(other)
    expect(lines(ui)).to_have_text("Not run yet")
    ui.switch_to(tab)
    expect(lines(ui)).to_contain_text(FAST)
    expect(lines(ui)).not_to_contain_text("earlier")
    same = ui.page.evaluate("app.rootGraph.serialize()")
    ui.open(same, f"tab {next(NUMBERS)}")
    expect(lines(ui)).to_have_text("Not run yet")
    ui.page.evaluate("app.api.addEventListener('execution_cached', ({ detail }) => (window.cached = detail.nodes))")
    answer_next_prompt_after_its_end(ui)
    ui.run()
    assert str(ui.on_nodes("KSampler", "node.id")[0]) in ui.page.evaluate("cached")
    expect(lines(ui)).to_contain_text(f"From an earlier job · {FAST}")
    ui.page.evaluate("app.extensionManager.workflow.saveWorkflow(app.extensionManager.workflow.activeWorkflow)")
    ui.reload()
    expect(lines(ui)).to_contain_text(f"From an earlier job · {FAST}")


@both_renderers
def test_it_says_when_the_node_does_nothing_or_its_config_is_bad(ui):
    open_small(ui, "SD1.5")
    ui.run()
    expect(lines(ui)).to_contain_text(FAST)
    for kind, mode, words in ((UNET, 4, "Bypassed"), (UNET, 2, "Muted"), ("SaveImage", 2, "Not in use")):
        ui.on_nodes(kind, "{ node.mode = argument }", mode)
        record_change(ui)
        expect_status(ui, "idle", words)
        ui.on_nodes(kind, "{ node.mode = 0 }")
        record_change(ui)
        expect(lines(ui)).to_contain_text(FAST)
    ui.fill(UNET, config='{"fusions": {"gelgu": false}}')
    record_change(ui)
    expect_status(ui, "error", "config: ", "gelgu")
    ui.fill(UNET, config="")
    ui.on_nodes(UNET, "{ node.disconnectOutput(0) }")
    record_change(ui)
    expect_status(ui, "idle", "Not in use")


@both_renderers
@pytest.mark.thorough
def test_a_forecast_a_cancelled_build_and_a_lost_connection(ui):
    open_small(ui, "SD1.5")
    put_after_compile(ui, "WaitForFile", file=str(go := ui.server.base / f"go{next(NUMBERS)}"))
    ui.fill(UNET, backend="inductor", dynamic="on" if ui.page.evaluate("LiteGraph.vueNodesMode") else "off")
    ui.queue()
    expect_status(ui, "idle", "Fast path ahead", "A build comes first")
    go.touch()
    expect_status(ui, "working", re.compile("Compiling.*[1-9] s"))
    command(ui, "Comfy.Interrupt")
    expect(lines(ui)).to_contain_text(re.compile("Stopping…|Stopped before"))
    assert ui.ending()["type"] == "execution_interrupted"
    expect_status(ui, "idle", "Stopped before it was ready")

    ui.page.context.set_offline(True)
    ui.page.evaluate("app.api.socket.close()")
    expect_status(ui, "idle", "No connection to ComfyUI")
    ui.page.context.set_offline(False)
    expect_status(ui, "idle", "Stopped before it was ready")


@both_renderers
def test_each_use_of_a_subgraph_has_its_own_status_inside_and_outside(ui):
    ui.open({**workflow("SD1.5"), "nodes": [], "links": []}, f"tab {next(NUMBERS)}")
    build = """() => {
        const add = (kind, x, y) => app.rootGraph.add(Object.assign(LiteGraph.createNode(kind), { pos: [x, y] }));
        const [loader, compile, sink] = ["VAELoader", "QuickstepCompileVAE", "PreviewAny"].map((kind, index) =>
            add(kind, 400 * index, 0));
        loader.widgets[0].value = "pixel_space";
        loader.connect(0, compile, 0);
        compile.connect(0, sink, 0);
        window.inner = app.rootGraph.convertToSubgraph(new Set([compile])).subgraph;
        const [other, second] = [add("VAELoader", 0, 400), add(inner.id, 400, 400)];
        other.widgets[0].value = "flux.safetensors";
        other.connect(0, second, 0);
        second.connect(0, add("PreviewAny", 800, 400), 0);
    }"""
    ui.page.evaluate(build)
    record_change(ui)
    ui.look_at(-50, -100)
    ui.run()
    foot = """() => {
        const [{ pos, size }, { offset }] = [app.rootGraph.nodes.find((node) => node.subgraph), app.canvas.ds];
        return app.canvas.canvas.getBoundingClientRect().top + pos[1] + size[1] + offset[1];
    }"""
    assert 0 < lines(ui).first.bounding_box()["y"] - ui.page.evaluate(foot) < 30
    for _ in ("outside", "inside"):
        expect(lines(ui)).to_have_count(2)
        expect(lines(ui).filter(has_text="Plain speed")).to_contain_text("Plain ComfyUI · only the")
        expect(lines(ui).filter(has_text="Not run")).to_have_count(1)
        saved = ui.page.evaluate("app.rootGraph.serialize().nodes.filter((node) => node.type === inner.id)")
        assert [node.get("widgets_values") or [] for node in saved] == [[], []]
        ui.page.evaluate("app.canvas.setGraph(inner)")
        ui.look_at(-50, -100)
    expect(lines(ui).first).to_contain_text("#")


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


def test_it_is_outdated_by_a_setting_a_size_or_a_link_and_not_by_a_prompt(ui):
    open_small(ui, "SD1.5")
    ui.run()
    ui.fill("CLIPTextEncode", text="another picture")
    for kind, name, new, old in ((UNET, "backend", "fused", "auto"), ("EmptyLatentImage", "width", 48, 32)):
        ui.fill(kind, **{name: new})
        record_change(ui)
        expect_status(ui, "idle", "Outdated", "The workflow has changed")
        ui.fill(kind, **{name: old})
        record_change(ui)
        expect(lines(ui).get_by_role("status")).to_contain_text(FAST)
    put_after_compile(ui, "FreeU_V2")
    record_change(ui)
    expect_status(ui, "idle", "Outdated")


def test_it_waits_for_its_job_and_a_node_that_a_cancel_kept_from_running_says_so(ui):
    open_small(ui, "Whole pipeline")
    ui.run()
    put_after_compile(ui, "WaitForFile", file=str(go := ui.server.base / f"go{next(NUMBERS)}"))
    ui.fill("QuickstepCompileVAE", channels_last=False)
    ui.queue()
    expect(lines(ui).filter(has_text="Waiting for this job").first).to_be_visible()
    expect(lines(ui).filter(has_text="earlier")).to_have_count(0)
    command(ui, "Comfy.Interrupt")
    go.touch()
    assert ui.ending()["type"] == "execution_interrupted"
    expect(lines(ui).filter(has_text=re.compile("ahead|Waiting"))).to_have_count(0)
    expect(lines(ui).filter(has_text="Not run")).to_have_count(1)


@pytest.mark.parametrize("source", ["PrimitiveString", "QuickstepOneDiffSettings", "a subgraph"])
def test_a_typo_in_a_linked_or_promoted_config_is_named(ui, source):
    open_small(ui, "SD1.5")
    typo = "max-autotnue" if "OneDiff" in source else '{"mode": "max-autotnue"}'
    link = """{
        const added = app.rootGraph.add(LiteGraph.createNode(argument[0]));
        added.widgets[0].value = argument[1];
        added.connect(0, node, node.findInputSlot("config"));
    }"""
    ui.on_nodes(UNET, link, ["PrimitiveString", ""] if source == "a subgraph" else [source, typo])
    if source == "a subgraph":
        promote = """([id, typo]) => {
            app.rootGraph.remove(app.rootGraph.nodes.find((node) => node.type === "PrimitiveString"));
            app.rootGraph.getNodeById(id).widgets.find((widget) => widget.name === "config").value = typo;
        }"""
        ui.page.evaluate(promote, [in_subgraph(ui, UNET), typo])
    record_change(ui)
    expect_status(ui, "error", "max-autotnue")
