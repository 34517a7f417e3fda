"""With nothing installed, UNets run the prebuilt kernels, and a transformer's blocks are traced and replayed."""

import dataclasses

import pytest
from comfyui_quickstep.bench.client import run_prompt
from comfyui_quickstep.bench.prompts import CONTESTANTS, MODELS, Job
from comfyui_quickstep.bench.race import RACE_NODES
from comfyui_quickstep.bench.server import Server
from hosting import ON_GPU, TOLERANCE, assert_matches, error, load_unet, loaded
from transformer_setups import TOLERANCE as BLOCK_TOLERANCE
from transformer_setups import compiled, plain_setup, prepare, with_lora


@pytest.mark.parametrize("file", ["flux", "flux.fp8", "flux.int8", "flux.int8-unrotated"])
@pytest.mark.usefixtures("fp8_matmuls")
def test_traced_blocks_match_and_follow_a_lora(file, models, monkeypatch):
    prepare(models)
    calls, compilers = loaded("compile.comfyui.models.transformer.block_call"), loaded("compile.backends")
    monkeypatch.setattr(loaded("compile.runtime.cuda_graphs.cache"), "waits_for_python", lambda _: True)
    if ON_GPU:
        monkeypatch.setattr(loaded("compile.ops.triton_support"), "_OLDEST", (99, 0))
    else:
        monkeypatch.setattr(calls.BlockCall, "backends", lambda *_: [compilers.Traced])
    plain, tolerance = plain_setup("flux", load_unet(f"small-{file}")), 8e-2 if "." in file else BLOCK_TOLERANCE
    plain = plain.but(steps=8 if ON_GPU else 2)
    fast = compiled(plain, build=True)
    bare = assert_matches(fast, plain, ["traced"], tolerance)
    assert not ON_GPU or (fast.status.piece_replays and "pip install" in fast.status.line())
    with_lora(plain, 1.5).sample()  # Dynamic VRAM rounds a LoRA into the weights only after their first use.
    assert error(assert_matches(with_lora(fast, 1.5), with_lora(plain, 1.5), ["traced"], tolerance), bare) > 0.3


@pytest.mark.gpu
def test_a_server_that_cannot_import_triton(host_folder, models, tmp_path):
    folder = models("checkpoints/small-sd15", "diffusion_models/small-flux.int8")
    contestant = CONTESTANTS["quickstep-no-triton"]
    with Server(host_folder, tmp_path, folder, packs=[RACE_NODES], environment=contestant.environment) as server:
        for model, path, tolerance in (("small-sd15", "fused+graph", TOLERANCE), ("small-flux.int8", "traced", 8e-2)):
            jobs = [Job(MODELS[model], each, 256, 256, steps=6, cfg=2.0) for each in (contestant, CONTESTANTS["plain"])]
            for seed in range(30):  # The first steps are plain while Dynamo is imported.
                ours, plain = (run_prompt(server, dataclasses.replace(job, seed=seed).prompt()) for job in jobs)
                if "compiler was loading" not in ours.statuses["compile"]["line"]:
                    break
            assert set(ours.statuses["compile"]["calls"]) == {path}, ours.statuses["compile"]["line"]
            assert error(ours.latent(), plain.latent()) < tolerance
