"""Where Quickstep cannot work, its nodes load, pass the model through and say why."""

import json
import sys

import comfyui_version
import pytest
import torch
from comfyui_quickstep.bench.client import run_prompt
from comfyui_quickstep.bench.race import RACE_NODES
from comfyui_quickstep.bench.server import Server, copy_pack
from comfyui_quickstep.cli.environment import find_host, python_for
from hosting import DEFAULTS, TOLERANCE, Setup, compile_unet, error, load_unet, loaded, node, outputs
from server import PromptServer
from test_servers import job

SOCKETS = {
    "UNet": "model",
    "VAE": "vae",
    "ControlNet": "control_net",
    "CLIP": "clip",
    "UpscaleModel": "upscale_model",
}


@pytest.fixture
def statuses(monkeypatch):
    """The data of the status events so far."""
    sent = []
    monkeypatch.setattr(
        PromptServer.instance, "send_sync", lambda kind, data, *_: kind == "quickstep.status" and sent.append(data)
    )
    return sent


def pretend_torch(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))


@pytest.mark.parametrize("part", SOCKETS)
def test_on_an_old_comfyui_and_torch_each_node_passes_its_input_through(part, statuses, monkeypatch):
    monkeypatch.setattr(comfyui_version, "__version__", "0.29.9")
    pretend_torch(monkeypatch, "2.7.1+cu128")
    source = object()
    assert node(f"QuickstepCompile{part}", **{SOCKETS[part]: source}, **DEFAULTS) is source
    assert statuses[-1]["headline"] == "Plain speed"
    assert "ComfyUI 0.29.9 is too old; update to 0.30 or later" in statuses[-1]["line"]
    assert "PyTorch 2.7.1+cu128 is too old; update to 2.8 or later" in statuses[-1]["line"]


@pytest.mark.parametrize(
    ("version", "backend", "is_passed_through"),
    [
        ("2.4.0+cu121", "nexfort", False),
        ("2.4.0+cu121", "auto", True),
        ("2.6.0", "nexfort", True),
        ("2.8.0a0+git1234", "auto", False),
        ("2.10.0", "auto", False),
    ],
)
def test_before_torch_2_8_only_nexfort_runs_on_its_own_release(version, backend, is_passed_through, monkeypatch):
    model = load_unet()
    pretend_torch(monkeypatch, version)
    assert (compile_unet(model, backend=backend) is model) is is_passed_through


@pytest.mark.slow
def test_a_workflow_runs_on_comfyui_0_16(models, tmp_path):
    host = find_host(None, "0.16.3")
    with Server(host, tmp_path, models("checkpoints/small-sd15"), python=python_for(host)) as server:
        ours, plain = run_prompt(server, job()), run_prompt(server, job("plain"))
    assert "ComfyUI 0.16.3 is too old; update to 0.30 or later" in ours.statuses["compile"]["line"]
    assert torch.equal(ours.latent(), plain.latent())


def test_an_error_while_attaching_is_logged_and_named(statuses, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("a planted fault")

    monkeypatch.setattr(loaded("compile.comfyui.models.denoiser"), "compile_model", fail)
    model = load_unet()
    assert compile_unet(model) is model
    assert statuses[-1]["headline"] == "Plain speed" and "RuntimeError: a planted fault" in statuses[-1]["line"]
    assert "in fail" in caplog.text


def test_the_benchmark_measures_a_model_whose_part_does_not_load(monkeypatch):
    for part in ("denoiser", "controlnet", "vae"):
        monkeypatch.setitem(sys.modules, loaded(f"compile.comfyui.models.{part}").__name__, None)
    inputs = {key: value for key, value in vars(Setup.of(load_unet(), steps=2).compiled()).items() if key != "denoise"}
    *_, report = outputs("QuickstepBenchmark", **inputs, sampler_name="euler", scheduler="normal", runs=1)
    assert json.loads(report)["results"][0]["model"]["path"] == "Without Quickstep"


@pytest.mark.parametrize(
    ("module", "renamed", "broken", "sound"),
    [
        ("comfy.text_encoders.llama", "Llama2_", "compile CLIP", ["compile", "compile ControlNet"]),
        ("comfy.controlnet", "ControlLora", "compile ControlNet", ["compile", "compile CLIP"]),
    ],
)
@pytest.mark.thorough
def test_a_renamed_class_of_the_host_costs_only_its_part(module, renamed, broken, sound, host_folder, models, tmp_path):
    pack = tmp_path / "custom_nodes" / "quickstep"
    copy_pack(pack)
    with (pack / "__init__.py").open("a") as entry:  # ComfyUI runs this file before it asks for the nodes.
        entry.write(f"import {module}\ndel {module}.{renamed}\n")
    folder, environment = models("checkpoints/small-sd15", "controlnet/small-sd15"), {"TRITON_INTERPRET": "0"}
    with Server(host_folder, tmp_path, folder, environment=environment, pack_name=None, packs=[RACE_NODES]) as server:
        ours, plain = (
            run_prompt(server, job(name, whole_pipeline=True, controlnet=True)) for name in ("quickstep", "plain")
        )
    assert list(ours.statuses[broken]["calls"]) == ["host"] and renamed in ours.statuses[broken]["line"]
    assert all(ours.statuses[name]["calls"] and not ours.statuses[name]["fallbacks"] for name in sound)
    assert error(ours.latent(), plain.latent()) < TOLERANCE
    assert f"cannot import name '{renamed}'" in server.log.read_text("utf-8")
