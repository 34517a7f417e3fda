"""The inductor back end, which runs on the CPU too."""

import os

import pytest
import torch
from changes import image_adapter, lora
from hosting import ON_GPU, Setup, assert_matches, load_unet

INDUCTOR = "inductor+graph" if ON_GPU else "inductor"


def process_settings():
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    caches = {name: value for name, value in os.environ.items() if "CACHE_DIR" in name}
    return dynamo.recompile_limit, inductor.epilogue_fusion, inductor.triton.cudagraphs, caches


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
