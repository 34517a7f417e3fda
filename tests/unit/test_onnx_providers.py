"""What ONNX Runtime's GPU providers are told. TensorRT itself has never run."""

import importlib.metadata

import pytest
import torch
from comfyui_quickstep.compile.backends.onnx.providers import packages_for, provider_options
from comfyui_quickstep.compile.backends.onnx.tensorrt import Profile

DOCUMENTED = {
    *("device_id", "trt_fp16_enable", "trt_bf16_enable"),
    *("trt_engine_cache_enable", "trt_engine_cache_path", "trt_timing_cache_enable", "trt_timing_cache_path"),
    *("trt_profile_min_shapes", "trt_profile_opt_shapes", "trt_profile_max_shapes"),
}


def unet_inputs(height=64, width=64, batch=2, tokens=77):
    """The last is a ControlNet's residual."""
    shapes = (4, height, width), (), (tokens, 768), (1280, -(-height // 8), -(-width // 8))
    return [torch.empty(batch, *shape, device="meta") for shape in shapes]


@pytest.fixture
def options(monkeypatch, tmp_path):
    def tensorrt(dtype=torch.float16, card="H200", version="10.9", **sizes):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: card)
        monkeypatch.setattr(importlib.metadata, "packages_distributions", lambda: {"tensorrt": ["tensorrt-cu13"]})
        monkeypatch.setattr(importlib.metadata, "version", lambda _: version)
        profile = Profile.around(unet_inputs(**sizes))
        chosen = provider_options("tensorrt", torch.device("cuda", 1), dtype, tmp_path, profile)
        assert list(chosen) == ["TensorrtExecutionProvider", "CUDAExecutionProvider"]
        assert {each["device_id"] for each in chosen.values()} == {1}
        return chosen["TensorrtExecutionProvider"]

    return tensorrt


def test_each_type_gets_its_precision_and_only_documented_names(options):
    half, brain, full = (set(options(dtype)) for dtype in (torch.float16, torch.bfloat16, torch.float32))
    assert (half - full, brain - full) == ({"trt_fp16_enable"}, {"trt_bf16_enable"}) and half | brain == DOCUMENTED


def test_one_engine_serves_nearby_sizes_batches_and_prompts(options):
    assert options()["trt_profile_min_shapes"] == "input0:1x4x32x32,input1:1,input2:1x1x768,input3:1x1280x4x4"
    assert options()["trt_profile_max_shapes"] == "input0:4x4x128x128,input1:4,input2:4x308x768,input3:4x1280x16x16"
    profile = Profile.around(unet_inputs())
    assert profile.holds(unet_inputs(96, 33, batch=1, tokens=231)) and not profile.holds(unet_inputs(batch=8))


@pytest.mark.parametrize("batch", [1, 3, 6, 11])
def test_a_profile_holds_the_inputs_that_it_was_made_for(batch):
    for side in range(4, 300):
        inputs = unet_inputs(side, 2 * side + 1, batch)
        assert Profile.around(inputs).holds(inputs), side


def test_engines_are_kept_apart_by_card_version_and_range(options):
    usual, *others = (
        options(**change)["trt_engine_cache_path"]
        for change in ({}, {"card": "RTX 4090"}, {"version": "10.13"}, {"height": 256})
    )
    assert len({usual, *others}) == 4 and options(height=72)["trt_engine_cache_path"] == usual


@pytest.mark.parametrize(
    ("cuda", "runtime"), [("12.8", '>=1.24,<1.27" "tensorrt-cu12'), ("13.0", '>=1.27" "tensorrt-cu13')]
)
def test_the_hint_names_the_builds_for_torchs_cuda(monkeypatch, cuda, runtime):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert packages_for("tensorrt") == f'"onnxruntime-gpu{runtime}==10.*"'
