"""The nexfort back end. Most of this needs its own environment: `python run.py test --nexfort`."""

import importlib.util
import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from comfyui_quickstep.bench.client import run_prompt
from comfyui_quickstep.bench.server import Server
from comfyui_quickstep.cli.environment import NEXFORT_VARIABLE
from comfyui_quickstep.compile.backends import nexfort
from comfyui_quickstep.compile.cache.store import Cache
from comfyui_quickstep.compile.config.settings import Settings
from comfyui_quickstep.compile.config.target import Target
from comfyui_quickstep.compile.status.status import Status
from hosting import FASTEST, QUICK, Setup, assert_matches, error, load_unet
from test_onediff_config import CONFIG
from test_servers import job

PYTHON = os.environ.get(NEXFORT_VARIABLE)
ENVIRONMENT = {"TRITON_INTERPRET": "0"}
needs_nexfort = pytest.mark.skipif(not PYTHON, reason="needs `run.py test --nexfort`")
# nexfort approximates GELU.
TOLERANCE = 6e-3


@pytest.mark.skipif(importlib.util.find_spec("nexfort") is not None, reason="nexfort is installed")
def test_without_nexfort_auto_runs_and_the_status_says_how_to_install():
    plain = Setup.of(load_unet())
    fast = plain.compiled(backend="nexfort")
    assert_matches(fast, plain, [FASTEST])
    assert "nexfort is not installed" in fast.status.line() and "nexfort==0.1.dev275" in fast.status.line()


def test_a_nexfort_that_fails_to_import_loses_no_job(tmp_path, monkeypatch):
    (tmp_path / "nexfort.py").write_text("raise Exception('The torch version conflicts')")
    monkeypatch.syspath_prepend(tmp_path)
    plain = Setup.of(load_unet())
    fast = plain.compiled(backend="nexfort", config=json.dumps({"mode": "jit", **json.loads(QUICK or "{}")}))
    assert_matches(fast, plain, [FASTEST])
    assert "does not load (Exception: The torch version conflicts)" in fast.status.line()
    assert "no counterpart outside nexfort: jit" in fast.status.notes


def test_a_block_may_be_built_for_many_shapes(tmp_path, monkeypatch):
    monkeypatch.setattr(nexfort, "require_nexfort", lambda: None)
    target = Target(Settings(), torch.float32, torch.device("cpu"), Cache(tmp_path), lambda: None)
    with nexfort.Nexfort(target).running(Status()):
        assert torch._dynamo.config.cache_size_limit == 64


@pytest.fixture(scope="module")
def server(host_folder, models, tmp_path_factory):
    folder = models("checkpoints/small-sd15", "loras/small-sd15")
    base = tmp_path_factory.mktemp("nexfort")
    with Server(host_folder, base, folder, environment=ENVIRONMENT, python=Path(PYTHON)) as server:
        yield server


@needs_nexfort
@pytest.mark.parametrize(
    "config",
    [CONFIG, {"mode": "cache-all:freezing:inductor-freezing"}, {"mode": "jit:benchmark:freezing:cudagraphs"}],
    ids=["usual", "freezing", "jit"],
)
def test_it_follows_lora_swaps_without_a_build(server, config):
    latents = []
    for strength in (0.0, 2.0, -1.0, 0.0):
        ours = run_prompt(server, job(settings={"backend": "nexfort", "config": config}, lora_strength=strength))
        status = ours.statuses["compile"]
        assert set(status["calls"]) == {"nexfort"}, status["line"] + server.log_tail()
        assert (status["warm_up"] == "warm") == bool(latents), status["line"]
        assert "no counterpart" not in status["line"]
        assert ("stay changeable" in status["line"]) == ("freezing" in config["mode"])
        latents.append(ours.latent())
        miss = error(latents[-1], run_prompt(server, job("plain", lora_strength=strength)).latent())
        # A missed LoRA would not hide inside the tolerance.
        assert miss < (min(TOLERANCE, error(latents[-1], latents[0]) / 5) if strength else TOLERANCE)


@needs_nexfort
@pytest.mark.parametrize("check", ["options_and_retry", "pipeline"])
def test_outside_the_server(check, tmp_path):
    command = [PYTHON, "-B", str(Path(__file__).parents[1] / "support" / "nexfort_checks.py"), check, str(tmp_path)]
    done = subprocess.run(command, env={**os.environ, **ENVIRONMENT}, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
