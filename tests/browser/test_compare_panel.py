"""Compare Speed-ups in the real frontend: from the menu command to Use this."""

import pytest
from playwright.sync_api import expect
from small_workflows import KEY, UNET, both_renderers, command, in_subgraph, open_small, undo, wiring

pytestmark = pytest.mark.thorough
COMPARE = "QuickstepCompareSpeedups"
LOADER = "CheckpointLoaderSimple"
EASY_CACHE = {"type": "EasyCache", "widgets": {"reuse_threshold": 0.4}}


def into(ui, kind):
    """What feeds each input of that kind of node."""
    return {name: source for source, target, name in wiring(ui) if target == kind}


def show(ui):
    ((left, top),) = ui.on_nodes(COMPARE, "[...node.pos]")
    ui.look_at(left - 20, top - 40)


def use(ui, name):
    ui.page.locator(".quickstep-setups tbody tr:visible", has_text=name).first.click()
    ui.page.get_by_role("button", name="Use this").click()
    ui.settle()


def store_chain(ui, *chain):
    """Makes those nodes the second set-up of the stored result, as a shared workflow may."""
    script = f"(node.properties.{KEY}.report.setups[1].nodes = argument, node.onConfigure(node.serialize()))"
    ui.on_nodes(COMPARE, script, chain)
    ui.settle()


@both_renderers
def test_the_template_measures_and_a_set_up_goes_into_the_graph(ui):
    open_small(ui, "Compare Speed-ups")
    ui.fill(COMPARE, steps=10)
    ui.run()
    show(ui)
    expect(ui.page.locator(".quickstep-wishes button:visible")).to_have_count(3)
    ui.page.get_by_role("button", name="Compile UNet", exact=True).dispatch_event("click")
    expect(ui.page.locator(".quickstep-chosen figcaption b:visible")).to_have_text("Compile UNet")
    expect(ui.page.locator(".quickstep-chosen img:visible")).to_have_count(2)
    ui.page.get_by_role("button", name="Copy Markdown").click()
    assert "| Compile UNet | QuickstepCompileUNet |" in ui.page.evaluate("navigator.clipboard.readText()")

    before = wiring(ui)
    use(ui, "Compile UNet")
    assert (into(ui, "KSampler")["model"], into(ui, UNET), into(ui, COMPARE)) == (UNET, {"model": LOADER}, {})
    undo(ui)
    assert wiring(ui) == before

    show(ui)
    store_chain(ui, EASY_CACHE, {"type": UNET, "widgets": {}})
    use(ui, "Compile UNet")
    assert (into(ui, UNET), into(ui, "EasyCache")) == ({"model": "EasyCache"}, {"model": LOADER})
    assert ui.on_nodes("EasyCache", "node.widgets[0].value") == [0.4]
    ui.run()
    show(ui)
    use(ui, "Plain ComfyUI")
    assert into(ui, "KSampler")["model"] == LOADER and not ui.on_nodes("EasyCache", "node.id")

    store_chain(ui, {"type": "SaveImage", "widgets": {}})
    use(ui, "Compile UNet")
    assert len(ui.on_nodes("SaveImage", "node.id")) == 1 and into(ui, "KSampler")["model"] == LOADER


def test_the_chart_keeps_small_gains_apart_and_shades_what_is_very_close(ui):
    def centre(speedup, distance):
        script = (
            f"(Object.assign(node.properties.{KEY}.report.setups[1], argument), node.onConfigure(node.serialize()))"
        )
        ui.on_nodes(COMPARE, script, {"speedup": speedup, "distance": distance})
        ui.settle()
        box = ui.page.get_by_role("button", name="Compile UNet", exact=True).bounding_box()
        return box["x"] + box["width"] / 2, box["width"]

    open_small(ui, "Compare Speed-ups")
    ui.run()
    show(ui)
    (same, width), (close, _), (limit, _) = centre(1.2, 0), centre(1.2, 0.015), centre(1.2, 0.25)
    shade = ui.page.locator(".quickstep-very-close:visible").bounding_box()
    assert close - same > width and limit == pytest.approx(shade["x"] + shade["width"], abs=2)


def test_the_command_wires_the_node_like_the_sampler(ui):
    open_small(ui, "SD1.5")
    ui.fill("KSampler", seed=77, cfg=3.5, sampler_name="heun")
    before = wiring(ui)
    command(ui, "Quickstep.Compare")
    undo(ui)
    assert not ui.on_nodes(COMPARE, "node.id")
    command(ui, "Quickstep.Compare")
    assert into(ui, COMPARE) == into(ui, "KSampler") | {"vae": into(ui, "VAEDecode")["vae"]}
    values = ui.on_nodes(COMPARE, "Object.fromEntries(node.widgets.map(({ name, value }) => [name, value]))")[0]
    assert values.items() >= {"seed": 77, "steps": 2, "cfg": 3.5, "sampler_name": "heun", "minutes": 10}.items()
    ui.run()
    show(ui)
    use(ui, "Compile UNet")
    assert wiring(ui) == before, "the workflow has its Compile node already"
    command(ui, "Quickstep.Compare")
    assert ui.on_nodes(COMPARE, "node.mode") == [0]

    saver = """() => {
        const node = app.rootGraph.add(LiteGraph.createNode("ModelSave"));
        app.rootGraph.nodes.find(({ type }) => type === "QuickstepCompileUNet").connect(0, node, 0);
    }"""
    ui.page.evaluate(saver)
    show(ui)
    store_chain(ui, EASY_CACHE)
    use(ui, "Compile UNet")
    assert (into(ui, "KSampler")["model"], into(ui, "ModelSave")["model"]) == ("EasyCache", UNET)


def test_the_command_carries_a_part_of_the_schedule_over(ui):
    open_small(ui, "SDXL with refiner")
    ui.on_nodes("KSamplerAdvanced", "node.widgets[0].value === 'disable' && app.canvas.selectNode(node)")
    command(ui, "Quickstep.Compare")
    values = ui.on_nodes(COMPARE, "Object.fromEntries(node.widgets.map(({ name, value }) => [name, value]))")[0]
    assert (values["add_noise"], values["start_at_step"], values["steps"]) == ("disable", 20, 25)


def test_a_limit_that_is_too_short_costs_no_picture(ui):
    open_small(ui, "Compare Speed-ups")
    ui.fill(COMPARE, steps=5000, minutes=0.1)
    ui.run()
    show(ui)
    expect(ui.page.locator(".quickstep-verdict:visible")).to_contain_text("Nothing was compared")
    assert ui.on_nodes("SaveImage", "app.nodeOutputs[node.id].images.length") == [1]


def test_the_command_reaches_a_sampler_in_a_subgraph(ui):
    open_small(ui, "SD1.5")
    in_subgraph(ui, "KSampler", "VAEDecode")
    command(ui, "Quickstep.Compare")
    assert into(ui, COMPARE) == into(ui, "KSampler") | {"vae": into(ui, "VAEDecode")["vae"]}


def test_the_command_takes_a_custom_samplers_guider(ui):
    open_small(ui, "MiniMax H3")
    command(ui, "Quickstep.Compare")
    assert into(ui, f"{COMPARE}Advanced").items() > into(ui, "SamplerCustomAdvanced").items()
