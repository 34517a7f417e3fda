"""`run.py`, as a user types it."""

import json
import os
import signal
import subprocess
import sys
import urllib.request
from functools import partial

import pytest
from comfyui_quickstep.bench.ablation import COLUMNS, RUNGS, figure_name
from comfyui_quickstep.bench.places import PACK
from comfyui_quickstep.bench.prompts import CONTESTANTS, MODELS, Job, Prompt
from comfyui_quickstep.bench.whole_jobs import WHOLE_JOBS
from hosting import ON_GPU


def command(*words, **environment):
    environment = {**os.environ, "TRITON_INTERPRET": "0", **environment}
    full = [sys.executable, "-B", str(PACK / "run.py"), *words, "--current-python"]
    return subprocess.run(full, env=environment, capture_output=True, text=True, check=False)


def snapshot(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*") if "__pycache__" not in file.parts[-2:]}


@pytest.mark.slow
def test_the_demo_reports_both_speeds_and_leaves_the_host_alone(host_folder, models):
    checkpoint = models("checkpoints/small-sd15") / "checkpoints" / "small-sd15.safetensors"
    before = snapshot(host_folder)
    done = command("demo", "--checkpoint", str(checkpoint))
    assert done.returncode == 0, done.stderr
    lines = dict(line.split(":", 1) for line in done.stdout.splitlines() if ":" in line)
    assert "ms a step" in lines["Plain ComfyUI"] and "ms a step" in lines["Compile UNet"]
    assert 0 < float(lines["Difference"].split()[0]) < 0.05
    assert ("Fused kernels + CUDA graph" if ON_GPU else "PyTorch kernels") in lines["Path"]
    assert snapshot(host_folder) == before


@pytest.mark.slow
def test_the_demos_server_keeps_what_the_user_made(models, tmp_path):
    (tmp_path / "models").symlink_to(models("checkpoints/small-sd15"))
    made = [
        tmp_path / "demo" / "output" / "mine.png",
        tmp_path / "demo" / "user" / "default" / "workflows" / "mine.json",
    ]
    for file in made:
        file.parent.mkdir(parents=True)
        file.write_text("mine")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "QUICKSTEP_HOME": str(tmp_path)}
    words = [sys.executable, "-B", str(PACK / "run.py"), "demo", "--ui", "--current-python"]
    hear_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job ignores it.
    with subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, text=True, preexec_fn=hear_ctrl_c) as demo:
        try:
            told = next(line for line in demo.stdout if "kept in" in line)
            url = next(demo.stdout).split()[3].rstrip(".")
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"{url}/userdata?dir=workflows"
            ) as listed:
                assert json.load(listed) == ["mine.json"]
        finally:
            demo.send_signal(signal.SIGINT)
    assert all(file.read_text() == "mine" and str(file.parent) in told for file in made)


@pytest.mark.slow
def test_the_race_saves_what_it_measured(tmp_path):
    file = tmp_path / "figures.json"
    words = ("--models", "Small-SD15", "--contestants", "quickstep, plain", "--width", "192", "--height", "192")
    done = command(
        "bench", *words, "--steps", "2", "--scenarios", "speed,accuracy,attention-patch", "--output", str(file)
    )
    assert done.returncode == 0, done.stdout + done.stderr
    saved = json.loads(file.read_text())
    lanes = saved["figures"]["small-sd15 192x192"]
    assert lanes["plain"]["step, ms"] > 0 and "kernels" in lanes["quickstep"]["path"]
    assert lanes["quickstep"]["latent error against plain"] < 0.05
    assert lanes["quickstep"]["step with an attention patch over plain's, by turns"] > 0
    assert str(tmp_path) not in saved["command"] and "| step, ms |" in done.stdout


@pytest.mark.slow
def test_the_ladder_has_every_rung_and_other_models_are_timed(tmp_path):
    file = tmp_path / "figures.json"
    words = ("--models", "small-sd15", "--contestants", "quickstep", "--width", "32", "--height", "32", "--steps", "2")
    done = command("bench", *words, "--scenarios", "wan-vae,upscale", "--ablation", "--output", str(file))
    assert done.returncode == 0, done.stdout + done.stderr
    figures = json.loads(file.read_text())["figures"]["small-sd15 32x32"]["quickstep"]
    assert not [name for name in figures if name.startswith("failed")]
    assert all(figures[figure_name(column, rung, "ms")] > 0 for column in COLUMNS for rung in RUNGS[:-1])
    assert figures["Wan decode of 17 frames, ms"] > 0 and "kernels" in figures["path of Wan's VAE"]
    assert figures["4× upscale by ESRGAN, ms"] > 0
    assert ("Fused kernels" in figures["path of ESRGAN"]) == ON_GPU


@pytest.mark.parametrize("name", WHOLE_JOBS)
def test_a_whole_job_fits_the_hosts_nodes_and_compiles_each_model(name):
    import nodes

    prompt = Prompt()
    WHOLE_JOBS[name].add_nodes(Job(MODELS[name], CONTESTANTS["quickstep"], 64, 64, whole_pipeline=True), prompt)
    for each in prompt.values():
        if each["class_type"].startswith(("Race", "ModelAttentionBackend")):  # The race's own, and one of ComfyUI 0.33.
            continue
        assert set(nodes.NODE_CLASS_MAPPINGS[each["class_type"]].INPUT_TYPES()["required"]) <= set(each["inputs"])
        for link in (value for value in each["inputs"].values() if isinstance(value, list)):
            if "Loader" in prompt[link[0]]["class_type"]:
                assert each["class_type"].startswith("QuickstepCompile")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("demo", "--checkpoint", "absent.safetensors"), "There is no file"),
        (("demo", "--host", "."), "is not a ComfyUI folder"),
        (("bench", "--models", "sd16"), 'Unknown model "sd16"'),
        (("bench", "--scenarios", "speed:flux"), 'Unknown model "flux". Valid: sd15, sdxl'),
        (("bench", "--steps", "0"), "not a whole number above 0"),
    ],
)
def test_mistakes_get_a_message(words, message):
    done = command(*words)
    assert done.returncode != 0 and message in done.stderr and "Traceback" not in done.stderr


def test_the_entry_point_imports_without_comfyui_or_torch():
    script = f"import runpy, sys; runpy.run_path({str(PACK / '__init__.py')!r}); assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-I", "-S", "-c", script], check=False).returncode == 0
