"""OneDiff's workflows, in a real server that has Quickstep as a plain clone and no OneDiff."""

import json
import urllib.error
import urllib.request

import pytest
from comfyui_quickstep.bench.client import PromptError, run_prompt
from comfyui_quickstep.bench.places import PACK
from comfyui_quickstep.bench.prompts import CONTESTANTS, MODELS, Job
from comfyui_quickstep.bench.server import Server
from hosting import ON_GPU, TOLERANCE, error
from repository import git, make_repository
from test_servers import BEST, SIDE

MODE = "jit:disable-runtime-fusion:low-precision"
NEXFORT = {"fullgraph": True, "dynamic": True, "mode": MODE, "docs_link": "[Note]"}
TORCH = {"fullgraph": True, "dynamic": None, "backend": "inductor", "mode": "default", "disable": False}


@pytest.fixture(scope="module")
def server(host_folder, models, tmp_path_factory):
    base = tmp_path_factory.mktemp("onediff")
    git("clone", make_repository(base / "origin"), base / "custom_nodes" / "ComfyUI Quickstep.v1.0 (main)")
    folder = models("checkpoints/small-sd15", "controlnet/small-sd15")
    with Server(host_folder, base, folder, pack_name=None, environment={"TRITON_INTERPRET": "0"}) as server:
        yield server


def plain_prompt(**changes):
    return Job(
        MODELS["small-sd15"], CONTESTANTS["plain"], SIDE, SIDE, steps=6 if ON_GPU else 2, cfg=2.0, **changes
    ).prompt()


def speed_up(prompt, kind, user, socket, **inputs):
    taken = prompt[user]["inputs"]
    taken[socket] = prompt.add(kind, kind, **{socket: taken[socket]}, inplace=False, **inputs)


def boosted(kind, **widgets):
    prompt = plain_prompt()
    booster = prompt.add("booster", "OneDiffModelBooster", torchcompile_booster=prompt.add("inner", kind, **widgets))
    speed_up(prompt, "ModelSpeedup", "sampler", "model", custom_booster=booster)
    return prompt


def test_scripts_and_templates_are_served_from_a_folder_with_spaces(server):
    scripts = [address for address in server.request("/extensions") if "Quickstep" in address]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    served = {address.rpartition("/")[2]: opener.open(server.url + address).read() for address in scripts}
    assert served == {file.name: file.read_bytes() for file in (PACK / "web").glob("*.js")}
    template = server.request(f"/api/workflow_templates/{scripts[0].split('/')[2]}/SDXL.json")
    assert template == json.loads((PACK / "workflows" / "SDXL.json").read_bytes())
    with pytest.raises(urllib.error.HTTPError, match="404"):
        opener.open(server.url + scripts[0].rpartition("/")[0] + "/..%2Frun.py")


def test_the_three_speedup_nodes_run_as_compile_nodes(server):
    plain, old = plain_prompt(controlnet=True), plain_prompt(controlnet=True)
    old.add("picture", "PreviewImage", images=old.add("decode", "VAEDecode", samples=["sampler", 0], vae=["loader", 2]))
    speed_up(old, "ModelSpeedup", "sampler", "model", custom_booster=old.add("booster", "OneDiffModelBooster"))
    speed_up(old, "VaeSpeedup", "decode", "vae")
    speed_up(old, "ControlnetSpeedup", "apply", "control_net")
    ours = run_prompt(server, old)
    paths = {kind: list(status["calls"]) for kind, status in ours.statuses.items()}
    assert paths == {"ModelSpeedup": [BEST], "ControlnetSpeedup": [BEST], "VaeSpeedup": [BEST.partition("+")[0]]}
    assert error(ours.latent(), run_prompt(server, plain).latent()) < TOLERANCE


def with_old_loaders(vae_speedup):
    old = plain_prompt(controlnet=True)
    old.add("picture", "PreviewImage", images=old.add("decode", "VAEDecode", samples=["sampler", 0], vae=["loader", 2]))
    old["loader"]["class_type"] = "OneDiffCheckpointLoaderSimple"
    old["loader"]["inputs"]["vae_speedup"] = vae_speedup
    old[old["apply"]["inputs"]["control_net"][0]]["class_type"] = "OneDiffControlNetLoader"
    return old


@pytest.mark.parametrize("vae_speedup", ["disable", "enable"])
def test_the_loaders_compile_what_they_load(server, vae_speedup):
    old = with_old_loaders(vae_speedup)
    old["sampler"]["inputs"]["seed"] = seed = len(vae_speedup)
    inner = old.add("inner", "OneDiffNexfortBooster", **NEXFORT | {"mode": "max-optimize:max-autotune"})
    old["loader"]["inputs"]["custom_booster"] = old.add("booster", "OneDiffModelBooster", torchcompile_booster=inner)
    old.add("saver", "ModelGraphSaver", samples=["sampler", 0], model=["loader", 0], filename_prefix="unet")
    old.add("difference", "ShowImageDiff", images1=["decode", 0], images2=["decode", 0], ssim_threshold="0.9")
    ours = run_prompt(server, old)
    paths = {"loader": [BEST], old["apply"]["inputs"]["control_net"][0]: [BEST]}
    paths |= {"loader/vae": [BEST.partition("+")[0]]} if vae_speedup == "enable" else {}
    assert {node: list(status["calls"]) for node, status in ours.statuses.items()} == paths
    assert "them): mode" in ours.statuses["loader"]["line"]
    assert error(ours.latent(), run_prompt(server, plain_prompt(controlnet=True, seed=seed)).latent()) < TOLERANCE


@pytest.mark.parametrize(
    ("kind", "widgets", "words"),
    [
        ("OneDiffTorchCompileBooster", TORCH | {"mode": "max-autotune"}, ("them): mode, fullgraph",)),
        ("OneDiffNexfortBooster", NEXFORT, ("them): dynamic, fullgraph", "nexfort: jit, disable-runtime-fusion")),
        ("OneDiffTorchCompileBooster", TORCH, ("them): fullgraph",)),
    ],
)
def test_a_boosters_settings_are_carried_over(server, kind, widgets, words):
    status = run_prompt(server, boosted(kind, **widgets)).statuses["ModelSpeedup"]
    assert list(status["calls"]) == [BEST] and all(each in status["line"] for each in words), status["line"]


def test_a_boosters_bad_mode_is_refused_before_sampling(server):
    with pytest.raises(PromptError, match=r'refused the prompt.*Did you mean "max-autotune"'):
        run_prompt(server, boosted("OneDiffNexfortBooster", **NEXFORT | {"mode": "max-autotun:cache-all"}))


def saved_node(number, kind, inputs, output, link, widgets):
    return {
        **{"id": number, "type": kind, "pos": [350 * number, 200], "size": [300, 200], "mode": 0, "order": number},
        "inputs": [{"name": name, "type": socket, "link": source} for name, socket, source in inputs],
        "outputs": [{"name": output, "type": output, "links": [link] if link else []}],
        **{"flags": {}, "properties": {}, "widgets_values": widgets},
    }


@pytest.mark.slow
def test_the_frontend_replaces_the_nodes_of_a_saved_workflow(server):
    browser = pytest.importorskip("browser")
    inner, outer = "TorchCompileBooster", "CUSTOM_BOOSTER"
    speedup_inputs = [("model", "MODEL", None), ("custom_booster", outer, 2)]
    graph = {
        "nodes": [
            saved_node(1, "OneDiffNexfortBooster", [], inner, 1, list(NEXFORT.values())),
            saved_node(2, "OneDiffModelBooster", [("torchcompile_booster", inner, 1)], outer, 2, []),
            saved_node(3, "ModelSpeedup", speedup_inputs, "MODEL", None, [False]),
            saved_node(4, "OneDiffCheckpointLoaderSimple", [], "MODEL", None, ["a.safetensors", "enable"]),
        ],
        "links": [[1, 1, 0, 2, 0, inner], [2, 2, 0, 3, 1, outer]],
        **{"last_node_id": 4, "last_link_id": 2, "version": 0.4},
    }
    try:
        with browser.chromium() as chromium:
            ui = browser.Frontend(chromium, server)
            ui.open(graph, "old")
            ui.page.get_by_role("button", name="View details").click()
            ui.page.get_by_role("button", name="Replace All").click()
            ui.settle()
            prompt = ui.page.evaluate("async () => (await app.graphToPrompt()).output")
            ui.page.locator(".quickstep-status").get_by_text("VAE", exact=True).wait_for()
    except browser.NoBrowser as reason:
        pytest.skip(str(reason))
    assert prompt["1"]["inputs"] == {"mode": MODE, "dynamic": True, "fullgraph": True}, json.dumps(prompt)
    assert prompt["2"]["inputs"] == {"value": ["1", 0]}
    assert prompt["3"]["class_type"] == "QuickstepCompileUNet" and prompt["3"]["inputs"]["config"] == ["2", 0]
    assert prompt["4"]["inputs"] == {"ckpt_name": "a.safetensors", "vae_speedup": "enable"}
