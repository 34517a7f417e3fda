"""Starts the real ComfyUI in this process, through its own main.py, before anything imports torch.

Tests in `unit` import `comfyui_quickstep`, and on their own start no host. Tests in the host use `hosting`.
"""

import gc
import importlib.util
import os
import runpy
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
spec = importlib.util.spec_from_file_location("comfyui_quickstep", ROOT / "__init__.py")
sys.modules["comfyui_quickstep"] = importlib.util.module_from_spec(spec)

from comfyui_quickstep.bench import server  # noqa: E402
from comfyui_quickstep.bench.random_weights import ensure_models, models_folder  # noqa: E402
from comfyui_quickstep.cli.environment import find_host  # noqa: E402

HOST = find_host(None, None)
BASE = Path(tempfile.mkdtemp(prefix="qs"))
KEPT_OPEN = []


def start_comfyui():
    server.copy_pack(BASE / "custom_nodes" / "Quick step.v1")
    shutil.copytree(ROOT / "tests" / "support" / "helper_pack", BASE / "custom_nodes" / "helper_pack")
    packs = [Path(each) for each in os.environ.get("QUICKSTEP_TEST_PACKS", "").split(os.pathsep) if each]
    if not any("gguf" in pack.name.lower() for pack in packs):
        packs.append(ROOT / "tests" / "support" / "gguf_pack")
    for pack in packs:
        shutil.copytree(pack, BASE / "custom_nodes" / pack.name)
    flags = shlex.split(os.environ.get("QUICKSTEP_TEST_FLAGS", ""))
    before = sys.argv, sys.stdin, sys.stdout, sys.stderr
    sys.argv = ["main.py", *server.host_arguments(BASE, models_folder()), "--quick-test-for-ci", *flags]
    sys.path.insert(0, str(HOST))
    # The host closes stdin as it exits, and wraps the other two streams for its log.
    KEPT_OPEN.extend(Path(os.devnull).open(mode) for mode in "rww")  # noqa: SIM115
    sys.stdin, sys.stdout, sys.stderr = KEPT_OPEN
    try:
        runpy.run_path(str(HOST / "main.py"), run_name="__main__")
    except SystemExit as stop:
        assert stop.code == 0
    finally:
        KEPT_OPEN.extend((sys.stdout, sys.stderr))
        sys.argv, sys.stdin, sys.stdout, sys.stderr = before


def pytest_configure(config):
    if getattr(config.option, "numprocesses", None) and not hasattr(config, "workerinput"):
        return  # This process only hands out the tests.
    if not server.has_gpu():
        os.environ["TRITON_INTERPRET"] = "1"
    if not all((ROOT / "tests" / "unit") in Path(name, "any").resolve().parents for name in config.args):
        start_comfyui()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test in the host or the browser, the quick run takes only the first case."""
    import torch

    seen = set()
    for item in items:
        if item.path.parent.name != "unit" and not item.get_closest_marker("slow"):
            if item.function in seen:
                item.add_marker(pytest.mark.thorough)
            seen.add(item.function)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def pytest_unconfigure():
    shutil.rmtree(BASE, ignore_errors=True)


@pytest.fixture(autouse=True)
def _free_the_last_tests_models():
    if "hosting" in sys.modules and sys.modules["hosting"].RESULTS[1:]:
        sys.modules["hosting"].forget_results()


@pytest.fixture(autouse=True, scope="module")
def _short_garbage_collections():
    """The host collects every ten seconds, which takes seconds once Dynamo has filled the heap."""
    if hosting := sys.modules.get("hosting"):
        hosting.forget_results()
        hosting.in_prompt(lambda: (gc.collect(), gc.freeze()))


@pytest.fixture(autouse=True, scope="module")
def _routes_depend_on_no_timing():
    """Tests sample a few steps of tiny models, and assert the route."""
    if hosting := sys.modules.get("hosting"):
        hosting.loaded("compile.runtime.cuda_graphs.cache").CALLS_THAT_REPAY_A_CAPTURE = 0
        speedup = hosting.loaded("compile.runtime.speedup")
        speedup.is_judged, speedup.MOST_ROUNDS = lambda _: False, 0


@pytest.fixture
def timing_the_host(monkeypatch):
    """Otherwise the tests run none of the host's blocks between two steps, and show no gain."""
    from hosting import loaded

    monkeypatch.setattr(loaded("compile.runtime.speedup"), "MOST_ROUNDS", 3)


@pytest.fixture
def no_speed_is_known(models, timing_the_host):
    import folder_paths
    from transformer_setups import prepare

    def forget():
        shutil.rmtree(f"{folder_paths.get_system_user_directory('quickstep')}/qs-cache/tuning", ignore_errors=True)

    prepare(models)
    forget()
    yield
    forget()


@pytest.fixture
def judged(monkeypatch):
    """A slower route is given up on a CPU too."""
    from hosting import loaded

    monkeypatch.setattr(loaded("compile.runtime.speedup"), "is_judged", lambda _: True)


@pytest.fixture
def trials(monkeypatch):
    """Lists the trials, in each of which the host takes twice our time."""
    from hosting import with_times

    seen = []
    with_times(monkeypatch, lambda tier: seen.append(tier) or (100.0, 200.0))
    return seen


@pytest.fixture(scope="session")
def host_folder():
    return HOST


@pytest.fixture(scope="session")
def models():
    """Call with names such as "loras/small-sd15". Returns the models folder that then holds them."""
    from hosting import COMMON_MODELS

    return lambda *names: ensure_models(HOST, [*names, *COMMON_MODELS])


@pytest.fixture
def graphs_on_any_device(monkeypatch):
    """Makes a CPU take the decisions about CUDA graphs, and count them."""
    from cpu_graphs import replay_on_the_cpu
    from hosting import ON_GPU, loaded

    if ON_GPU:
        yield
        return
    attention = loaded("compile.comfyui.attention")
    monkeypatch.setattr(attention, "_is_fused", lambda: True)
    with replay_on_the_cpu(monkeypatch, attention.__name__.partition(".")[0]):
        yield


@pytest.fixture
def preparations(monkeypatch, graphs_on_any_device):
    """Lists the twins that are built."""
    from hosting import loaded

    path, built = loaded("compile.runtime.fast_path").FastPath, []
    build = path.__init__
    monkeypatch.setattr(path, "__init__", lambda *details: built.append(None) or build(*details))
    return built


@pytest.fixture
def lagging_card(monkeypatch):
    """As on a slow card, the main stream is still at work when the host starts its next upload."""
    import comfy.model_management as management
    import torch
    from hosting import ON_GPU, not_foreign

    def wait_then_lag(device, stream):
        usual(device, stream)
        if ON_GPU and stream is not None and not torch.cuda.is_current_stream_capturing():
            torch.cuda._sleep(2_000_000)

    usual = management.sync_stream
    monkeypatch.setattr(management, "sync_stream", not_foreign(wait_then_lag))


@pytest.fixture
def dynamic_vram(monkeypatch, lagging_card):
    """Models that the test loads are paged: by the real Dynamic VRAM on a GPU, and by an imitation on a CPU."""
    import comfy.memory_management
    from hosting import ON_GPU

    if comfy.memory_management.aimdo_enabled != ON_GPU:
        pytest.skip("needs Dynamic VRAM")
    if ON_GPU:
        yield
        return
    from cpu_paging import paging_on_the_cpu

    with paging_on_the_cpu(monkeypatch):
        yield


@pytest.fixture
def todays_fused_layers(monkeypatch):
    """The host's `linear_input_act` does what that of today's ComfyUI does."""
    import comfy.ops

    if not hasattr(comfy.ops, "_fp16_linear_wanted"):
        from later import ops

        monkeypatch.setattr(comfy.ops, "linear_input_act", ops.linear_input_act)


@pytest.fixture
def own_traces():
    """For a test that counts graphs, or gives a stock class another forward, on which Dynamo has no guard."""
    import torch
    from hosting import loaded

    def forget():
        torch._dynamo.reset()
        loaded("compile.backends.dynamo.blocks").compiled_whole_block.cache_clear()

    forget()
    yield
    forget()


@pytest.fixture
def fp8_matmuls(monkeypatch):
    """The host multiplies in fp8, as on an RTX 40 card. On some CPUs, oneDNN takes a hundred times as long as torch."""
    import comfy.model_management
    import torch

    monkeypatch.setattr(comfy.model_management, "SUPPORT_FP8_OPS", True)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


@pytest.fixture
def fp16_accumulation():
    """As under --fast. `monkeypatch` cannot put this switch back."""
    import torch

    before, torch.backends.cuda.matmul.allow_fp16_accumulation = (
        torch.backends.cuda.matmul.allow_fp16_accumulation,
        True,
    )
    yield
    torch.backends.cuda.matmul.allow_fp16_accumulation = before


@pytest.fixture
def traceable_cpu_attention(monkeypatch):
    """A CPU's attention asks the system for its free memory, which Dynamo cannot trace."""
    import comfy.model_management
    from hosting import ON_GPU, not_foreign

    def plenty(dev=None, torch_free_too=False):
        return (2**34, 2**34) if torch_free_too else 2**34

    if not ON_GPU:
        monkeypatch.setattr(comfy.model_management, "get_free_memory", not_foreign(plenty))


@pytest.fixture
def spying_on_torch(monkeypatch):
    """A test's own `TorchFunctionMode` does not count as another node's, which would leave the call to the host."""
    from hosting import loaded

    monkeypatch.setattr(loaded("compile.runtime.runner"), "DeviceContext", object)


@pytest.fixture
def fuser_on_any_device(monkeypatch):
    """On a CPU, g++ builds the fuser's kernels."""
    from fuser import fuse_on_the_cpu
    from hosting import ON_GPU, loaded

    if not ON_GPU:
        fuse_on_the_cpu(monkeypatch, loaded)
