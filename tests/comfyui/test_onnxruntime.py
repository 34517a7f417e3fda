"""The onnxruntime back end in the real ComfyUI."""

import collections
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from changes import apply_control, controlnet, image_adapter, load_controlnet, lora, union_controlnet
from comfyui_quickstep.bench.places import COMMAND
from hosting import (
    DEFAULTS,
    FASTEST,
    ON_GPU,
    QUICK,
    TOLERANCE,
    Setup,
    assert_matches,
    conditioning,
    error,
    load_unet,
    loaded,
    model_file,
    node,
    noise,
)

try:
    RUNTIME = loaded("compile.backends.onnx.providers").require_runtime()
except loaded("compile.utils.outcome").BackendError:
    RUNTIME = None
needs_runtime = pytest.mark.skipif(RUNTIME is None or ON_GPU, reason="needs the onnxruntime extra, and a CPU host")
HAS_CUDA_PROVIDER = RUNTIME is not None and "CUDAExecutionProvider" in RUNTIME.get_available_providers()
ONNX = ["onnxruntime"]


def on_onnx(setup, config=""):
    return setup.compiled(backend="onnxruntime", config=config)


def small(name="small-sd15", width=768):
    return Setup.of(load_unet(name), width, size=96, steps=2)


def exports(shelf="onnx"):
    import folder_paths

    return sorted(Path(folder_paths.get_system_user_directory("quickstep")).glob(f"*/{shelf}/*/model.onnx"))


def work(setup):
    return setup.status.builds, setup.status.cache_loads


@needs_runtime
@pytest.mark.thorough
def test_one_export_serves_loras_sizes_prompts_and_other_weights():
    plain = small()
    fast = on_onnx(plain)
    # The export is made where a size is most easily taken for a constant.
    first = {"cfg": 1.0, "positive": conditioning(1, tokens=1)}
    assert_matches(fast.but(**first), plain.but(**first), ONNX)
    assert sum(work(fast)) == 1 and "ONNX Runtime" in fast.status.line() and "cpu provider" in fast.status.notes
    before = assert_matches(fast, plain, ONNX)
    assert error(assert_matches(lora(fast, 2.0), lora(plain, 2.0), ONNX), before) > 1e-3
    other = {"latent_image": {"samples": torch.zeros(3, 4, 9, 15)}, "positive": conditioning(3, tokens=154)}
    assert_matches(fast.but(**other), plain.but(**other), ONNX)
    assert work(fast) == (0, 0)

    assert_matches(image_adapter(fast), image_adapter(plain), ["torch"])
    assert "patches cannot run inside onnxruntime" in fast.status.notes

    plain = small("small-sd15@2")
    fast = on_onnx(plain, '{"provider": "CPU", "optimize_unet": true}')
    assert_matches(fast, plain, ONNX)
    assert work(fast) == (0, 1) and "ignored: optimize_unet is for GPU providers" in fast.status.notes
    assert max(file.stat().st_size for file in exports()) < 5e6


@needs_runtime
@pytest.mark.slow
def test_controlnet_residuals_are_inputs():
    plain = small()
    fast = on_onnx(plain)
    strong = assert_matches(controlnet(fast), controlnet(plain), ONNX)
    weak = [apply_control(setup, load_controlnet(), strength=0.2, seed=6) for setup in (fast, plain)]
    assert error(assert_matches(*weak, ONNX), strong) > 1e-3
    assert work(fast) == (0, 0)


@needs_runtime
@pytest.mark.slow
@pytest.mark.parametrize("load", [load_controlnet, union_controlnet])
def test_a_controlnet_takes_one_hint_for_a_whole_batch(load):
    plain, control = small(), load()
    fast = node("QuickstepCompileControlNet", control_net=control, config="", **DEFAULTS | {"backend": "onnxruntime"})
    result, expected = (apply_control(plain, each).sample() for each in (fast, control))
    status = fast.quickstep.node.status
    assert list(status.calls) == ONNX, status.line()
    assert error(result, expected) < 0.05 * error(plain.sample(), expected)


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_CUDA_PROVIDER, reason="needs onnxruntime-gpu")
@pytest.mark.parametrize("config", ["", '{"optimize_unet": true}'])
def test_the_cuda_provider_replays_its_graphs_across_loras_and_sizes(config):
    plain, replayed = small().but(steps=3), ["onnxruntime+graph"]
    fast = on_onnx(plain, config)
    before = assert_matches(fast, plain, replayed)
    assert "cuda provider" in fast.status.notes
    assert error(assert_matches(lora(fast, 2.0), lora(plain, 2.0), replayed), before) > 2 * TOLERANCE
    other = {"latent_image": {"samples": torch.zeros(3, 4, 17, 31)}, "positive": conditioning(3, tokens=154)}
    assert_matches(fast.but(**other), plain.but(**other), replayed)
    assert_matches(fast, plain, replayed)
    assert_matches(plain.compiled(backend="onnxruntime", config=config, cuda_graphs=False), plain, ONNX)


@needs_runtime
def test_a_provider_that_is_missing_is_named_and_auto_runs():
    plain = small()
    fast = on_onnx(plain, QUICK.replace("{", '{"provider": "tensorrt", ', 1))
    assert_matches(fast, plain, [FASTEST])
    assert "no tensorrt provider; install" in fast.status.line() and "tensorrt-cu" in fast.status.line()


def test_without_onnx_runtime_auto_runs_and_the_status_says_how_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    plain = small()
    fast = on_onnx(plain, QUICK)
    assert_matches(fast, plain, [FASTEST])
    assert "is not installed" in fast.status.line() and "pip install onnx" in fast.status.line()


@needs_runtime
def test_loading_the_runtime_writes_no_telemetry_files(tmp_path):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "XDG_"))}
    done = subprocess.run(
        [*COMMAND, "doctor"], env={**inherited, "HOME": str(tmp_path)}, capture_output=True, text=True
    )
    assert "providers: cpu" in done.stdout, done.stderr
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == []


@needs_runtime
@pytest.mark.slow
def test_a_tiny_picture_does_not_spoil_the_export_for_others():
    for size in (16, 104):
        plain = Setup.of(load_unet("small-sd21"), 1024, size, steps=1)
        assert_matches(on_onnx(plain), plain, ONNX)


@needs_runtime
@pytest.mark.slow
@pytest.mark.parametrize("damage", [lambda data: data[:1000], lambda data: data.replace(b"Sigmoid", b"Softmax")])
def test_a_damaged_export_is_written_anew(damage):
    """The second kind still loads."""
    plain = small()
    on_onnx(plain).sample()
    for file in exports():
        file.write_bytes(damage(file.read_bytes()))
    fast = on_onnx(plain, '{"provider": "cpu"}')
    assert_matches(fast, plain, ONNX)
    assert work(fast) == (1, 0) and "damaged" in fast.status.line()


@needs_runtime
@pytest.mark.slow
def test_sdxl_and_the_vae_export_too():
    plain = small("small-sdxl", 2048)
    assert_matches(on_onnx(plain), plain, ONNX)
    vae = node("VAELoader", vae_name=model_file("vae/sd15"))
    fast = node("QuickstepCompileVAE", vae=vae, config="", **{**DEFAULTS, "backend": "onnxruntime"})
    for shape in ((1, 4, 9, 9), (1, 4, 10, 11)):
        pictures = [node("VAEDecode", vae=each, samples={"samples": noise(*shape)}) for each in (fast, vae)]
        status = fast.quickstep.node.status
        assert list(status.calls) == ONNX and error(*pictures) < 1e-4, status.line()


@needs_runtime
@pytest.mark.slow
def test_baking_makes_an_export_for_each_set_of_weights_and_the_optimiser_fuses_it(monkeypatch, tmp_path):
    """Only GPU providers bake, so here the CPU provider stands in under another name."""
    import onnx

    providers, exporter = loaded("compile.backends.onnx.providers"), loaded("compile.backends.onnx.export")
    monkeypatch.setitem(
        providers.PROVIDERS, "migraphx", replace(providers.PROVIDERS["cpu"], opset=20, has_unet_kernels=True)
    )
    bake = exporter.bake

    def bake_twice(source, weights, fuse, folder):
        if not any(tmp_path.iterdir()):
            bake(source, weights, fuse, tmp_path)
        bake(source, weights, False, folder)

    monkeypatch.setattr(exporter, "bake", bake_twice)
    plain = small()
    fast = on_onnx(plain, '{"provider": "migraphx", "optimize_unet": true}')
    assert_matches(fast, plain, ONNX)
    assert_matches(lora(fast, 2.0), lora(plain, 2.0), ONNX)
    assert work(fast) == (1, 0) and len(exports("onnx-baked")) == 2
    assert_matches(fast, plain, ONNX)
    assert work(fast) == (0, 1)
    graph = onnx.load(tmp_path / "model.onnx", load_external_data=False).graph
    operators = collections.Counter(each.op_type for each in graph.node)
    assert len(graph.input) == 3 and operators["NhwcConv"] and operators["GroupNorm"] and not operators["Conv"]
    assert operators["MultiHeadAttention"] and not operators["Softmax"]


@needs_runtime
def test_the_optimiser_takes_group_norms_in_fp16(tmp_path):
    import onnx

    exporter = loaded("compile.backends.onnx.export")
    norm = loaded("compile.modeling.layers").GroupNorm(torch.Size([64]), torch.float16, 1e-5, 32)
    norm.bind(noise(64).half(), noise(64, seed=1).half())
    exporter.export(norm.forward, [norm], noise(2, 64, 12, 12).half(), 20, tmp_path)
    (baked := tmp_path / "baked").mkdir()
    exporter.bake(tmp_path, exporter.named_weights([norm]), True, baked)
    graph = onnx.load(baked / "model.onnx").graph
    (fused,) = [each for each in graph.node if each.op_type == "GroupNorm"]
    constants = {each.name: onnx.numpy_helper.to_array(each).tolist() for each in graph.initializer}
    assert [constants[name] for name in fused.input[1:]] == [norm.weight.tolist(), norm.bias.tolist()]
