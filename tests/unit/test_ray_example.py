"""docs/examples/ray_workers.py, as a user runs it, on a Ray of its own on loopback."""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile

import pytest
import torch
from comfyui_quickstep.bench.places import PACK
from comfyui_quickstep.bench.server import copy_pack

ON_LOOPBACK = {
    "RAY_ADDRESS": "local",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray to 127.0.0.1.
    "RAY_USAGE_STATS_ENABLED": "0",
}


@pytest.mark.slow
@pytest.mark.skipif(not all(map(importlib.util.find_spec, ("ray", "diffusers"))), reason="needs the ray extra")
def test_the_second_worker_builds_nothing(tmp_path):
    import numpy
    from PIL import Image
    from small_pipelines import stable_diffusion

    plain, prompts = stable_diffusion(tmp_path), ("a cat", "a dog")
    plain.save_pretrained(tmp_path / "model")
    copy_pack(tmp_path / "site" / "comfyui_quickstep")
    command = [sys.executable, PACK / "docs" / "examples" / "ray_workers.py", tmp_path / "model", *prompts]
    command += ["--cache", tmp_path / "cache", "--steps", "2", "--backend", "inductor"]
    packages = os.pathsep.join(filter(None, (str(tmp_path / "site"), os.environ.get("PYTHONPATH"))))
    # Without this file Ray asks the cloud providers' metadata services where it is, even with statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:  # A socket's path has 107 bytes at most.
        variables = os.environ | ON_LOOPBACK | {"PYTHONPATH": packages, "RAY_TMPDIR": short}
        variables |= dict.fromkeys(("HOME", "USERPROFILE"), str(tmp_path))
        variables |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0", "PYTHONUTF8": "1"}
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stderr
    builds = {
        (int(number), part): int(count)
        for number, part, count in re.findall(r"picture(\d).png, (\S+): (\d+) built, Inductor(?: ·|\n)", done.stdout)
    }
    assert builds[0, "unet"] > 0 and builds[1, "unet"] == builds[1, "vae.decoder"] == 0, done.stdout
    for seed, prompt in enumerate(prompts):
        expected = plain(prompt, num_inference_steps=2, generator=torch.Generator().manual_seed(seed)).images[0]
        with Image.open(tmp_path / f"picture{seed}.png") as actual:
            assert numpy.abs(numpy.asarray(actual, int) - numpy.asarray(expected, int)).max() <= 1
