"""With nothing installed, UNets run the prebuilt kernels, and a transformer's blocks run the fuser's."""

from functools import partial

import pytest
import torch
from comfyui_quickstep.bench.client import run_prompt
from comfyui_quickstep.bench.prompts import CONTESTANTS, MODELS, Job
from comfyui_quickstep.bench.race import RACE_NODES
from comfyui_quickstep.bench.server import Server
from hosting import TOLERANCE, assert_matches, error, load_unet, loaded
from transformer_setups import TOLERANCE as BLOCK_TOLERANCE
from transformer_setups import compiled, plain_setup, prepare, with_lora

QUANTISED_TOLERANCE = 8e-2
OWN_CALLS = {"quickstep.attention", "quickstep.int8_matmul", "quickstep.host_layer"}
MATMULS = {"aten.mm", "aten.addmm", "aten._scaled_mm"}


@pytest.fixture(autouse=True)
def _no_triton(models, monkeypatch):
    prepare(models)
    monkeypatch.setattr(loaded("compile.ops.triton_support"), "_OLDEST", (99, 0))
    monkeypatch.setattr(loaded("compile.comfyui.models.transformer.tracing"), "attention_is_replaceable", bool)
    torch._dynamo.reset()


@pytest.fixture
def calls(monkeypatch):
    """The names of the operators that the fuser has left as calls."""
    program, names = loaded("compile.backends.fuser.program"), set()
    usual = program._call
    monkeypatch.setattr(program, "_call", lambda op: names.add(op.name) or usual(op))
    return names


@pytest.mark.parametrize("form", ["", ".fp8", ".fp8-unpacked", ".int8", ".int8-unrotated"])
@pytest.mark.usefixtures("fp8_matmuls", "fuser_on_any_device")
def test_fused_blocks_match_and_follow_a_lora(form, calls):
    plain = plain_setup("flux", load_unet(f"small-flux{form}"))
    fast, tolerance = compiled(plain, backend="auto"), QUANTISED_TOLERANCE if form else BLOCK_TOLERANCE
    bare = assert_matches(fast, plain, ["fused"], tolerance)
    assert not fast.status.notes and "quickstep.attention" in calls and calls <= OWN_CALLS | MATMULS
    with_lora(plain, 1.5).sample()  # Dynamic VRAM rounds a LoRA into the weights only after their first use.
    patched = with_lora(fast, 1.5)
    assert error(assert_matches(patched, with_lora(plain, 1.5), ["fused"], tolerance), bare) > 0.3
    assert (patched.status.builds, patched.status.cache_loads) == (0, 0)


@pytest.mark.usefixtures("fuser_on_any_device", "graphs_on_any_device")
def test_the_first_job_gives_the_picture_of_later_ones_with_graphs_or_without(monkeypatch):
    monkeypatch.setattr(loaded("compile.runtime.cuda_graphs.cache"), "waits_for_python", lambda _: True)
    plain = plain_setup("flux", load_unet("small-flux.int8")).but(steps=8)
    fast, launched = compiled(plain, backend="auto"), compiled(plain, backend="auto", cuda_graphs=False)
    first = fast.sample()
    assert fast.paths == {"fused"} and fast.status.checks
    assert torch.equal(fast.sample(), first) and fast.status.piece_replays
    assert torch.equal(launched.sample(), first) and not launched.status.piece_replays


@pytest.mark.parametrize("function", ["library", "load"])
@pytest.mark.usefixtures("fuser_on_any_device")
def test_where_nvrtc_is_missing_or_fails_the_job_goes_on_and_the_status_says_why(function, monkeypatch):
    def fail(name, *_):
        raise loaded("compile.utils.outcome").BackendError(f"{name} is out of order")

    monkeypatch.setattr(loaded("compile.backends.fuser.nvrtc"), function, partial(fail, "NVRTC"))
    monkeypatch.setattr(loaded("compile.backends.inductor"), "require_inductor", partial(fail, "Triton"))
    plain = plain_setup("flux", load_unet("small-flux"))
    fast = compiled(plain, backend="auto")
    assert_matches(fast, plain, ["host"], BLOCK_TOLERANCE)
    assert "NVRTC is out of order" in fast.status.line()


@pytest.mark.gpu
def test_a_server_that_cannot_import_triton(host_folder, models, tmp_path):
    folder = models("checkpoints/small-sd15", "diffusion_models/small-flux.int8")
    contestants = (CONTESTANTS["quickstep-no-triton"], CONTESTANTS["plain"])
    cases = (("small-sd15", "fused+graph", TOLERANCE), ("small-flux.int8", "fused", QUANTISED_TOLERANCE))
    with Server(host_folder, tmp_path, folder, packs=[RACE_NODES], environment=contestants[0].environment) as server:
        for model, path, tolerance in cases:
            jobs = (Job(MODELS[model], each, 256, 256, steps=6, cfg=2.0) for each in contestants)
            ours, plain = (run_prompt(server, job.prompt()) for job in jobs)
            assert set(ours.statuses["compile"]["calls"]) == {path}, ours.statuses["compile"]["line"]
            assert error(ours.latent(), plain.latent()) < tolerance
