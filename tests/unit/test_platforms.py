"""Windows, its portable Python and its builds of torch, as far as any system can act them."""

import gc
import io
import logging
import os
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from comfyui_quickstep.bench.places import PACK, CommandError
from comfyui_quickstep.cli import demo, environment
from comfyui_quickstep.compile.backends.inductor import platform
from comfyui_quickstep.compile.cache import store as cache
from comfyui_quickstep.compile.ops import attention
from comfyui_quickstep.compile.runtime.cuda_graphs import graphs
from comfyui_quickstep.compile.utils.console import escape_log_of
from torch.nn.attention import SDPBackend

WINDOWS = SimpleNamespace(platform="win32", executable=sys.executable, version=sys.version)


@pytest.fixture
def host(tmp_path):
    folder = tmp_path / "portable" / "ComfyUI"
    (folder / "comfy").mkdir(parents=True)
    for name in ("main.py", "comfy/model_patcher.py", "requirements.txt"):
        (folder / name).touch()
    return folder


@pytest.fixture
def installs(monkeypatch, tmp_path):
    """Acts a bare Python on Windows with an NVIDIA card, and lists what pip is asked to do."""
    calls = []
    monkeypatch.setenv("QUICKSTEP_HOME", str(tmp_path))
    monkeypatch.delenv("PIP_EXTRA_INDEX_URL", raising=False)
    monkeypatch.setattr(environment, "sys", WINDOWS)
    monkeypatch.setattr(environment, "shutil", SimpleNamespace(which=lambda name: name))
    monkeypatch.setattr(environment, "importlib", SimpleNamespace(util=SimpleNamespace(find_spec=lambda _: None)))
    monkeypatch.setattr(environment, "_create", Path.mkdir)
    monkeypatch.setattr(environment, "_pip", lambda _, *words: calls.append(words))
    return calls


def without_venv(*words, home):
    script = (
        "import runpy, sys; sys.modules['venv'] = None; del sys.argv[0]; runpy.run_path(sys.argv[0], None, '__main__')"
    )
    command = [sys.executable, "-B", "-I", "-S", "-c", script, str(PACK / "run.py"), *map(str, words)]
    variables = {**os.environ, "QUICKSTEP_HOME": str(home)}
    return subprocess.run(command, env=variables, capture_output=True, text=True, check=False)


def test_the_commands_start_without_the_venv_module(host, tmp_path):
    for words in (["--help"], ["install", host], ["doctor", "--host", host]):
        done = without_venv(*words, home=tmp_path)
        assert done.returncode == 0, done.stderr
    done = without_venv("types", "--host", host, home=tmp_path)
    assert done.returncode == 1 and "no venv module" in done.stderr and "Traceback" not in done.stderr


def test_a_python_without_venv_that_can_run_comfyui_is_used_as_it_is(host, monkeypatch):
    monkeypatch.setitem(sys.modules, "venv", None)
    assert environment.python_to_measure(host) == Path(sys.executable)


@pytest.mark.parametrize("name", ["python_embeded/python.exe", "ComfyUI/.venv/Scripts/python.exe"])
def test_on_windows_comfyuis_own_python_measures(host, installs, name):
    python = host.parent / name
    python.parent.mkdir(parents=True)
    python.touch()
    assert environment.python_to_measure(host) == python.resolve() and not installs


def test_on_windows_no_torch_is_installed_that_cannot_use_the_card(host, installs, monkeypatch):
    with pytest.raises(CommandError, match="cannot use your NVIDIA card"):
        environment.python_to_measure(host)
    assert not installs
    for_tests = environment.python_for(host)
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", "an-index")
    assert environment.python_to_measure(host) != for_tests


def test_the_demo_tells_a_cpu_build_from_a_missing_card(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    for cuda, words in ((None, "built for CPUs only"), ("13.0", "sees no GPU")):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        assert words in demo.why_no_gpu()


@pytest.mark.parametrize(("version", "is_off"), [("2.8.0+cu128", True), ("2.9.1", True), ("2.10.0", False)])
def test_on_windows_inductor_has_short_names_and_no_launcher_that_overflows(monkeypatch, version, is_off):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(platform, "sys", SimpleNamespace(platform="linux"))
    assert platform.platform_options() == {}
    monkeypatch.setattr(platform, "sys", WINDOWS)
    launcher = {"use_static_cuda_launcher": False} if is_off else {}
    assert platform.platform_options() == {"triton.descriptive_names": False, **launcher}


def test_on_windows_the_builds_of_a_deep_cache_lie_where_their_paths_fit(monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "sys", WINDOWS)
    monkeypatch.setattr(cache, "user_folder", lambda: tmp_path)
    monkeypatch.setattr(cache, "_LONGEST_WINDOWS_FOLDER", len(str(tmp_path)) + 20)
    for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)

    def folders(root):
        with cache.Cache(root).in_use():
            return [Path(os.environ[name]) for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")]

    deep, near = tmp_path / ("deep" * 10), tmp_path / "near"
    assert {each.parent for each in folders(near)} == {near / "qs-cache"}
    assert folders(deep) == folders(deep) != folders(deep / "other")
    for folder in folders(deep):
        assert len(str(folder.parent)) <= len(str(tmp_path)) + 29
        (folder / "entry").mkdir(parents=True)
        (folder / "entry" / "kernel").write_bytes(bytes(100))
    cache.Cache(deep).trim(most_bytes=10)
    assert not list(tmp_path.rglob("kernel"))


@pytest.mark.parametrize("has_flash", [True, False])
def test_without_flash_attention_cudnn_comes_first_as_in_comfyui(monkeypatch, has_flash):
    def kernels(*_):
        return torch.backends.cuda.cudnn_sdp_enabled(), torch._C._get_sdp_priority_order()[0]

    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: has_flash)
    monkeypatch.setattr(attention.reference, "attention", kernels)
    before = kernels()
    expected = (False, before[1]) if has_flash else (True, SDPBackend.CUDNN_ATTENTION.value)
    assert attention.flash_first_attention(None, None, None, 1) == expected and kernels() == before


def test_a_failure_is_logged_on_a_console_that_lacks_its_characters(monkeypatch):
    screen = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(logging.getLogger(), "handlers", [logging.StreamHandler(screen)])
    escape_log_of("a pack")
    try:
        raise OSError("快\udce5 é")
    except OSError as error:
        logging.getLogger("a pack.runner").warning("Quickstep: %s", error, exc_info=error)
    lines = screen.buffer.getvalue().decode("cp1252").splitlines()
    assert (lines[0], lines[-1]) == (r"Quickstep: \u5feb\udce5 é", r"OSError: \u5feb\udce5 é")


def test_a_handler_that_keeps_our_records_keeps_no_tensors(caplog):
    def fail(tensor):
        raise OSError("a fault")

    escape_log_of("a pack")
    tensor = torch.ones(1)
    try:
        fail(tensor)
    except OSError as error:
        logging.getLogger("a pack.runner").warning("Quickstep: %s", error, exc_info=error)
    watched = weakref.ref(tensor)
    del tensor
    gc.collect()
    assert watched() is None and "in fail" in caplog.text


@pytest.mark.parametrize("name", ["_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"])
def test_a_failed_capture_leaves_its_pool_by_either_name(monkeypatch, name):
    calls = []
    monkeypatch.setattr(
        graphs, "torch", SimpleNamespace(_C=SimpleNamespace(**{name: lambda *pool: calls.append(pool)}))
    )
    graphs._leave_pool(torch.device("cuda", 1), (0, 7))
    assert calls == [(1, (0, 7))]
