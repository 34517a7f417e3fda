"""`run.py bench --model`, with the flags of OneDiff's benchmark."""

import os
import shutil

import numpy
import pytest
import torch
from comfyui_quickstep.bench.places import CommandError
from comfyui_quickstep.cli.arguments import parse
from hosting import ON_GPU
from PIL import Image
from test_commands import command

diffusers = pytest.importorskip("diffusers")

import small_pipelines as small  # noqa: E402
from comfyui_quickstep.bench.text_to_image import _Bench, _gpu_dtype, text_to_image  # noqa: E402

FIGURES = (
    *("Warm-up without the cache", "Warm-up with the cache", "Iterations per second"),
    *("End-to-end time", "Peak memory"),
)
PICTURE = ("--height", "16", "--width", "32", "--steps", "3", "--prompt", "a cat", "--seed", "7", "--variant", "fp16")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my model.v1")
    small.stable_diffusion(folder).save_pretrained(folder, variant="fp16")
    return folder


def report(*words, **environment):
    done = command("bench", *PICTURE, *map(str, words), **environment)
    assert done.returncode == 0, done.stderr
    lines = dict(map(str.strip, line.split(":", 1)) for line in done.stdout.splitlines() if ":" in line)
    assert all(float(lines[name].split()[0]) > 0 for name in FIGURES)
    return lines, done.stdout


@pytest.mark.slow
def test_it_prints_each_figure_and_saves_the_picture_that_diffusers_makes(folder, tmp_path):
    file, config = tmp_path / "out.png", "{'mode': 'benchmark:cache-all:jit', 'memory_format': 'channels_last',}"
    choices = ("--scheduler", "heundiscretescheduler", "--compiler", "Auto", "--compiler-config", config)
    outputs = ("--output-image", file, "--print-output", "--run_multiple_resolutions", 1)
    lines, printed = report("--model", folder, *choices, *outputs, PYTHONIOENCODING="utf-8")
    assert ("unet: Fused kernels" if ON_GPU else "unet: PyTorch kernels") in lines["Path"]
    assert "no counterpart outside nexfort: jit" in lines["Path"]
    assert printed.count("▀") == 32 * 8 and "First run at 24x8" in lines

    if not ON_GPU:
        plain = diffusers.DiffusionPipeline.from_pretrained(folder, variant="fp16")
        plain.scheduler = diffusers.HeunDiscreteScheduler.from_config(plain.scheduler.config)
        expected = plain("a cat", 16, 32, 3, generator=torch.Generator().manual_seed(7)).images[0]
        assert abs(numpy.asarray(Image.open(file), float) - numpy.asarray(expected, float)).max() <= 1


def test_the_recipe_is_torch_compile_around_the_unet(folder, monkeypatch, tmp_path):
    for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):  # The benchmark sets them.
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr("sys.argv", ["run.py", "bench", "--model", str(folder), *PICTURE, "--compiler", "recipe"])
    pipeline = _Bench(parse()[0], tmp_path)._pipeline
    assert pipeline.unet._orig_mod.conv_in.weight.is_contiguous(memory_format=torch.channels_last)
    assert not hasattr(pipeline, "quickstep")


@pytest.mark.slow
def test_a_hub_id_with_no_compiler_and_no_scheduler(folder, tmp_path):
    """The id is found in a hub cache of the test's own."""
    entry, revision = tmp_path / "models--someone--small", "0" * 40
    shutil.copytree(folder, entry / "snapshots" / revision)
    (entry / "refs").mkdir()
    (entry / "refs" / "main").write_text(revision)
    words = ("--model", "someone/small", "--compiler", "none", "--scheduler", "none", "--run_multiple_resolutions", 0)
    lines, printed = report(*words, HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1")
    assert lines["Path"] == "Plain diffusers" and "First run" not in printed


@pytest.mark.slow
def test_the_second_warm_up_finds_the_cache(folder):
    lines, _ = report("--model", folder, "--compiler", "compile")
    cold, cached = (float(lines[name].split()[0]) for name in FIGURES[:2])
    assert "unet: Inductor" in lines["Path"] and cached < cold


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--scheduler", "EulerAncestralDiscrete"), 'Did you mean "EulerAncestralDiscreteScheduler"'),
        (("--compiler-config", '{"mode": "O4"}'), "Unknown mode"),
        (("--output-image", "absent/out.png"), "There is no folder"),
        (("--output-image", "out"), "needs a picture's ending"),
        (("--output-image", "out.psd"), "ending that can be written"),
        (("--model", "./absent"), "There is no folder"),
        (("--model", __file__), "is not a diffusers folder"),
    ],
)
def test_mistakes_are_named_before_the_model_loads(folder, monkeypatch, words, message):
    monkeypatch.setattr("sys.argv", ["run.py", "bench", "--model", str(folder), *words])
    with pytest.raises(CommandError, match=message):
        text_to_image(parse()[0])


def options_of(monkeypatch, *words):
    monkeypatch.setattr("sys.argv", ["run.py", "bench", *map(str, words)])
    return parse()[0]


def test_a_picture_that_cannot_be_written_is_named_before_the_model_loads(folder, monkeypatch, tmp_path):
    (tmp_path / "out.png").mkdir()
    with pytest.raises(CommandError, match="could not be written"):
        text_to_image(options_of(monkeypatch, "--model", folder, "--output-image", tmp_path / "out.png"))


def test_a_scheduler_that_does_not_suit_the_model_is_named(folder, monkeypatch, tmp_path):
    monkeypatch.setattr("os.environ", {**os.environ})
    words = ("--model", folder, *PICTURE, "--compiler", "none", "--scheduler", "FlowMatchEulerDiscreteScheduler")
    with pytest.raises(CommandError, match=r"failed with FlowMatchEuler.*--scheduler none"):
        _Bench(options_of(monkeypatch, *words), tmp_path).run()


def test_on_a_gpu_a_transformer_pipeline_gets_bf16(folder, tmp_path):
    (tmp_path / "model_index.json").write_text('{"transformer": ["diffusers", "FluxTransformer2DModel"]}')
    assert _gpu_dtype(str(tmp_path), None) == _gpu_dtype(str(folder), "bf16") == torch.bfloat16
    assert _gpu_dtype(str(folder), None) == _gpu_dtype(str(tmp_path), "fp16") == torch.float16


@pytest.mark.parametrize(("words", "message"), [(("--model", ""), "it is empty"), (("--seed", 2**64), "64 bits")])
def test_bad_values_are_refused(monkeypatch, capsys, words, message):
    with pytest.raises(SystemExit):
        options_of(monkeypatch, *words)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [(("--compiler", "none"), "add --model"), (("--model", "x", "--ablation"), "leave out --model")],
)
def test_flags_of_the_other_benchmark_are_not_dropped_in_silence(words, message):
    done = command("bench", *words)
    assert done.returncode == 2 and message in done.stderr
