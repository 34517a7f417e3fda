"""The inductor back end, which runs on the CPU too."""

import json
import os
from types import SimpleNamespace

import pytest
import torch
from changes import image_adapter, lora
from hosting import FASTEST, ON_GPU, QUICK, Setup, assert_matches, load_unet, loaded
from torch.torch_version import TorchVersion

INDUCTOR = "inductor+graph" if ON_GPU else "inductor"


def process_settings():
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    # Importing Inductor may write torch's own default.
    caches = {name: path for name, path in os.environ.items() if "CACHE_DIR" in name and "torchinductor_" not in path}
    return dynamo.cache_size_limit, inductor.epilogue_fusion, inductor.triton.cudagraphs, caches


@pytest.mark.thorough
def test_options_pick_inductor_and_it_follows_loras_and_patches():
    plain, before = Setup.of(load_unet()), process_settings()
    fast = plain.compiled(config='{"options": {"epilogue_fusion": false}, "fullgraph": true}')
    assert_matches(fast, plain, [INDUCTOR])
    assert fast.status.builds + fast.status.cache_loads > 0
    assert_matches(lora(fast), lora(plain), [INDUCTOR])
    assert fast.status.builds + fast.status.cache_loads == 0
    assert_matches(image_adapter(fast), image_adapter(plain), ["inductor"])
    assert process_settings() == before


@pytest.mark.slow
def test_dynamic_on_compiles_once_for_all_sizes():
    plain = Setup.of(load_unet())
    fast = plain.compiled(config="", backend="inductor", dynamic="on")
    fast.sample()
    latent = {"samples": torch.zeros(1, 4, 12, 20)}
    assert_matches(fast.but(latent_image=latent), plain.but(latent_image=latent), [INDUCTOR])
    assert fast.status.builds + fast.status.cache_loads == 0


def test_on_the_torch_that_nexfort_needs_inductor_falls_back_and_says_so(monkeypatch):
    old = SimpleNamespace(__version__=TorchVersion("2.4.0"))
    monkeypatch.setattr(loaded("compile.backends.inductor.platform"), "torch", old)
    has_kernels = loaded("compile.ops.fused").why_no_kernels(torch.device("cuda:0" if ON_GPU else "cpu")) is None
    plain = Setup.of(load_unet())
    fast = plain.compiled(backend="inductor")
    assert_matches(fast, plain, [FASTEST if has_kernels else "torch"])
    assert "is too old for Inductor" in fast.status.line()


def test_an_option_that_is_not_on_the_list_is_named_and_the_job_runs():
    plain = Setup.of(load_unet(), steps=1)
    fast = plain.compiled(config=json.dumps({**json.loads(QUICK or "{}"), "options": {"cpp.vec_isa_ok": False}}))
    assert_matches(fast, plain)
    assert "ignored (not among the Inductor options that a workflow may set): cpp.vec_isa_ok" in fast.status.notes
