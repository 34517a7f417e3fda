"""A server without a page: Speed up every workflow, the statuses in its history, and its console."""

import json
import time

import pytest
from comfyui_quickstep.bench.client import PromptError, run_prompt
from comfyui_quickstep.bench.places import PACK
from comfyui_quickstep.bench.server import Server
from hosting import TOLERANCE, error
from PIL import Image
from test_servers import BEST, job

UNET = "loader/quickstep0"


@pytest.fixture(scope="module")
def server(host_folder, models, tmp_path_factory):
    folder, packs = models("checkpoints/small-sd15"), [PACK / "tests" / "support" / "helper_pack"]
    environment = {"TRITON_INTERPRET": "0", "QUICKSTEP_EVERY_WORKFLOW": " True"}
    with Server(host_folder, tmp_path_factory.mktemp("api"), folder, packs=packs, environment=environment) as server:
        yield server


def latest_history(server):
    while server.request("/queue")["queue_running"]:
        time.sleep(0.02)
    return list(server.request("/history").values())[-1]


def with_a_picture(prompt):
    image = prompt.add("decode", "VAEDecode", samples=["sampler", 0], vae=["loader", 2])
    prompt.add("save", "SaveImage", images=image, filename_prefix="served")
    return prompt


def test_a_plain_prompt_is_sped_up_and_its_files_hold_the_prompt_as_it_was_sent(server):
    text = "a text that is not in ComfyUI's cache"
    prompt = with_a_picture(job("plain", seed=1, text=text))
    ours = run_prompt(server, prompt)
    assert len(ours.statuses) == 3 and set(ours.statuses[UNET]["calls"]) == {BEST}
    with Image.open(server.base / "output" / ours.outputs["save"]["images"][0]["filename"]) as picture:
        assert json.loads(picture.info["prompt"]) == prompt
    saved = server.base / "output" / ours.outputs["latent"]["latents"][0]["filename"]
    assert b"quickstep" not in saved.read_bytes().lower()

    plain = job("plain", seed=1, text=text)
    other = plain.add("other", "TorchCompileModel", model=["loader", 0], backend="inductor")
    plain.add("sink", "PreviewAny", source=other)  # A compile node in use keeps ours away from this model.
    theirs = run_prompt(server, plain)
    assert UNET not in theirs.statuses and error(ours.latent(), theirs.latent()) < 2 * TOLERANCE


def test_comfyuis_cache_works_as_before(server):
    def executed(seed):
        ran = []
        run_prompt(server, job("plain", seed=seed), lambda kind, data: kind == "executing" and ran.append(data["node"]))
        return set(ran) - {None}

    executed(2)
    assert executed(3) == {"sampler", "latent"} and "sampler" not in executed(3)


def test_each_status_is_in_the_history_and_one_line_is_on_the_console(server):
    lines = server.log.read_text("utf-8").count("Quickstep: Compile")
    run_prompt(server, with_a_picture(job("plain", seed=4)))
    first = latest_history(server)["prompt"]
    statuses = first[3]["quickstep"]
    assert len(statuses) == 3 and set(statuses[UNET]["calls"]) == {BEST} and statuses[UNET]["headline"]
    run_prompt(server, with_a_picture(job("plain", seed=4)))
    assert latest_history(server)["prompt"][3]["quickstep"][UNET]["is_earlier"]
    assert server.request(f"/history/{first[1]}")[first[1]]["prompt"][3]["quickstep"] == statuses
    time.sleep(0.5)
    new = [line for line in server.log.read_text("utf-8").splitlines() if "Quickstep: Compile" in line][lines:]
    assert len([line for line in new if "Compile UNet: " in line and "Compile VAE: " in line]) == 1


def test_a_cancel_at_an_added_node_does_not_end_the_server(server):
    prompt, go = job("plain", seed=5), server.base / "go"
    prompt["loader"] = {"class_type": "LoadAfterFile", "inputs": {**prompt["loader"]["inputs"], "file": str(go)}}

    def cancel(kind, data):
        if kind == "executing" and data["node"] == "loader":
            while not go.with_suffix(".waiting").exists():
                time.sleep(0.02)
            server.request("/interrupt", {})
            go.touch()

    run_prompt(server, prompt, cancel)
    history = latest_history(server)
    assert "/quickstep" in history["status"]["messages"][-1][1]["node_id"]
    assert {each["headline"] for each in history["prompt"][3]["quickstep"].values()} == {"Not run"}
    assert run_prompt(server, job("plain", seed=6)).outputs


def test_a_client_may_leave_out_the_widgets(server):
    prompt = job(seed=7)
    prompt["compile"]["inputs"] = {"model": ["loader", 0]}
    statuses = run_prompt(server, prompt).statuses
    assert set(statuses["compile"]["calls"]) == {BEST} and UNET not in statuses


def test_a_typo_in_a_computed_config_is_in_the_status(server):
    prompt = job(seed=8)
    prompt["compile"]["inputs"]["config"] = prompt.add("text", "PrimitiveString", value='{"mod": 1}')
    with pytest.raises(PromptError, match='Did you mean "mode"'):
        run_prompt(server, prompt)
    assert 'Did you mean "mode"' in latest_history(server)["prompt"][3]["quickstep"]["compile"]["line"]


def test_a_benchmark_names_the_nodes_that_only_one_side_has(server):
    prompt = job(seed=9)
    sampler = prompt["sampler"]
    thresholds = {"reuse_threshold": 0.2, "start_percent": 0.1, "end_percent": 0.9, "verbose": False}
    cached = prompt.add("cache", "EasyCache", model=["compile", 0], **thresholds)
    sampler["class_type"] = "QuickstepBenchmark"
    sampler["inputs"] |= {"model": cached, "baseline": ["loader", 0], "runs": 1}
    (result,) = run_prompt(server, prompt).outputs["sampler"]["quickstep_benchmark"]
    assert result["summary"]["notes"][0] == "Only Model has: Compile UNet, EasyCache"


def test_a_node_that_edits_the_prompt_still_changes_the_sampler(server):
    prompt = job("plain", seed=10)
    prompt["sampler"]["inputs"]["latent_image"] = prompt.add("edit", "EditSeed", latent=["empty", 0], seed=77)
    assert error(run_prompt(server, prompt).latent(), run_prompt(server, job("plain", seed=77)).latent()) < TOLERANCE


def test_a_prompt_from_a_saved_picture_has_its_status_even_from_the_cache(server):
    prompt = job(seed=11)
    prompt["compile"]["is_changed"] = [""]
    for _ in range(2):
        run_prompt(server, prompt)
    assert latest_history(server)["prompt"][3]["quickstep"]["compile"]["is_earlier"]


@pytest.mark.thorough
def test_without_comfyuis_cache_the_files_stay_clean_too(host_folder, models, tmp_path):
    options = {"flags": ["--cache-none"], "environment": {"TRITON_INTERPRET": "0", "QUICKSTEP_EVERY_WORKFLOW": "1"}}
    with Server(host_folder, tmp_path, models("checkpoints/small-sd15"), **options) as server:
        ours = run_prompt(server, job("plain"))
    assert set(ours.statuses[UNET]["calls"]) == {BEST}
    assert b"quickstep" not in next(tmp_path.glob("output/*.latent")).read_bytes().lower()
