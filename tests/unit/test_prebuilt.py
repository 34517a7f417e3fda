"""The kernels that ship as PTX are those of today's source, and any card from Turing on can load them."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from comfyui_quickstep.cli import prebuild
from comfyui_quickstep.compile.ops import triton_support
from comfyui_quickstep.compile.ops.kernels import prebuilt


def test_they_were_built_from_this_source():
    assert prebuild.DIGEST.read_text("utf-8").strip() == prebuild.source_digest(), "run: python run.py kernels"
    assert sum(prebuilt.file_for(each).stat().st_size for each in prebuilt.ARCHITECTURES) < 10**6


@pytest.mark.parametrize("architecture", prebuilt.ARCHITECTURES)
def test_each_variant_that_a_model_asks_for_is_there_and_names_no_file(architecture):
    pytest.importorskip("triton")
    builds = prebuilt.builds_for(architecture)
    assert builds.keys() == prebuild.variants(architecture).keys()
    assert not any(".py" in build["ptx"] for build in builds.values())
    assert all(build["parameters"] > name.count(",", 0, name.index(")")) for name, build in builds.items())


@pytest.mark.parametrize("every", [25, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("architecture", "card"), [(75, 75), (80, 86), (80, 120)])
def test_they_assemble_for_cards_old_and_new(architecture, card, every, tmp_path):
    tools = Path(pytest.importorskip("triton").__file__).parent / "backends" / "nvidia" / "bin"
    for name, build in list(prebuilt.builds_for(architecture).items())[::every]:
        (tmp_path / "kernel.ptx").write_text(build["ptx"], "utf-8")
        command = [tools / "ptxas", f"--gpu-name=sm_{card}", "kernel.ptx"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, (name, done.stderr)


def test_the_kernels_import_without_triton():
    script = """
import importlib.util, sys
sys.modules["triton"] = None
sys.modules["pack"] = importlib.util.module_from_spec(importlib.util.spec_from_file_location("pack", sys.argv[1]))
from pack.compile.ops import fused
entries = (*fused.DIRECT, *fused.AUTOTUNED)
print(*(fused.kernels(each.module).__name__ for each in entries), *fused.kernels("gguf").BLOCKS)
"""
    pack = Path(__file__).parents[2] / "__init__.py"
    done = subprocess.run([sys.executable, "-c", script, pack], capture_output=True, text=True, check=False)
    assert "group_norm" in done.stdout and "Q4_K" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("version", "words"),
    [
        ("2.9.1+cu130", '"triton-windows>=3.5,<3.6"'),
        ("2.12.0", ">=3.7,<3.8"),
        ("2.13.0", ">=3.7,<3.8"),
        ("2.4.0", "update PyTorch to 2.8"),
        ("9.0.0", "made for PyTorch 9.0.0"),
    ],
)
def test_the_steps_to_triton_fit_this_python_and_torch(monkeypatch, version, words):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(triton_support, "_has_headers", lambda: False)
    monkeypatch.setattr(sys, "platform", "win32")
    steps = triton_support.why_no_triton()
    assert words in steps
    assert "update" in words or (sys.executable in steps and "include and libs folders" in steps)
