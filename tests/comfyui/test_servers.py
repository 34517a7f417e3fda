"""Whole prompts in servers of their own: launch flags, broken tools, and the cache across restarts."""

import importlib.util
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

import pytest
from comfyui_quickstep.bench.client import PromptError, run_prompt
from comfyui_quickstep.bench.places import PACK
from comfyui_quickstep.bench.prompts import CONTESTANTS, MODELS, Job
from comfyui_quickstep.bench.server import Server
from hosting import ON_GPU, TOLERANCE, error
from repository import git, make_repository

BEST = "fused+graph" if ON_GPU else "torch"
SIDE = 256 if ON_GPU else 64
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def job(contestant="quickstep", **changes):
    return Job(
        MODELS["small-sd15"], CONTESTANTS[contestant], SIDE, SIDE, steps=6 if ON_GPU else 3, cfg=2.0, **changes
    ).prompt()


def assert_right(server, paths, tolerance=TOLERANCE, **changes):
    """Returns the node's status."""
    ours = run_prompt(server, job(**changes))
    status = ours.statuses["compile"]
    assert set(status["calls"]) == set(paths), status["line"]
    assert error(ours.latent(), run_prompt(server, job("plain", **changes)).latent()) < tolerance
    return status


@pytest.fixture
def start(host_folder, models, tmp_path):
    """Starts a server without waiting, so that several can start together."""
    with ExitStack() as servers:

        def start(name, environment=(), **options):
            folder = models("checkpoints/small-sd15", "loras/small-sd15")
            environment = {"TRITON_INTERPRET": "0", **dict(environment)}
            server = Server(host_folder, tmp_path / name, folder, environment=environment, **options)
            servers.callback(server.stop)
            return server

        yield start


def test_a_clone_under_an_odd_folder_name_samples_and_refuses_a_bad_config(start):
    with start("one", pack_name="ComfyUI Quickstep.v1.0 (main)") as server:
        assert_right(server, [BEST])
        assert_right(server, [BEST], lora_strength=2.0)
        with pytest.raises(PromptError, match=r'refused the prompt.*Did you mean "mode"'):
            run_prompt(server, job(settings={"config": '{"mod": "default"}'}))


def test_every_template_of_a_git_clone_opens(start, tmp_path):
    git("clone", make_repository(tmp_path / "origin"), tmp_path / "one" / "custom_nodes" / "quickstep")
    shipped = {file.stem: json.loads(file.read_bytes()) for file in (PACK / "workflows").glob("*.json")}
    with start("one", pack_name=None) as server:
        listed = server.request("/api/workflow_templates")["quickstep"]
        served = {name: server.request(f"/api/workflow_templates/quickstep/{quote(name)}.json") for name in listed}
    assert shipped and served == shipped


@pytest.mark.thorough
def test_a_long_chain_of_nodes_after_ours_runs(start):
    prompt = job()
    inputs = prompt["sampler"]["inputs"]
    for number in range(520):
        inputs["model"] = prompt.add(f"link {number}", "ModelComputeDtype", model=inputs["model"], dtype="default")
    with start("one") as server:
        assert list(run_prompt(server, prompt).statuses["compile"]["calls"]) == [BEST]


@pytest.mark.slow
def test_inductor_without_a_compiler_falls_back_and_says_why(start):
    with start("one", {"CXX": "no-such-compiler", "CC": "no-such-compiler"}) as server:
        status = assert_right(server, ["host", "torch+graph" if ON_GPU else "torch"], settings={"backend": "inductor"})
    assert "compiler" in status["line"]


@pytest.mark.gpu
def test_launch_flags(start):
    flag_sets = (
        ["--disable-dynamic-vram"],
        ["--disable-dynamic-vram", "--lowvram"],
        ["--disable-cuda-malloc"],
        ["--fp8_e4m3fn-unet"],
        ["--disable-smart-memory"],
    )

    def check(server):
        with server:
            for strength in (0.0, 2.0, 0.0):
                assert_right(server, [BEST], lora_strength=strength)

    with ThreadPoolExecutor() as pool:
        list(pool.map(check, [start(str(number), flags=flags) for number, flags in enumerate(flag_sets)]))


@pytest.mark.gpu
@pytest.mark.fills_the_gpu
def test_the_fast_flag(start):
    """On its own, because its cuDNN search takes nearly all of the card for a moment."""
    with start("one", flags=["--fast"]) as server:
        assert_right(server, [BEST], tolerance=5 * TOLERANCE)


@pytest.mark.gpu
def test_the_cache_across_restarts_and_faults(start):
    names = ("first", "copied", "corrupt", "blocked", "killed", "after the kill", "no compiler")
    servers = {name: start(name, {"CC": "no-such-compiler"} if name == "no compiler" else {}) for name in names}
    caches = {name: server.base / "user" / "__quickstep" for name, server in servers.items()}

    def first():
        assert assert_right(servers["first"], [BEST])["warm_up"] == "built"
        assert max(len(str(file.relative_to(caches["first"]))) for file in caches["first"].rglob("*")) < 140
        for name in ("copied", "corrupt"):
            shutil.copytree(caches["first"], caches[name])
        shutil.rmtree(caches["first"])
        assert assert_right(servers["copied"], [BEST])["warm_up"] == "cached"
        for file in filter(Path.is_file, caches["corrupt"].rglob("*")):
            file.write_bytes(file.read_bytes()[:20])
        assert "build cache was damaged" in assert_right(servers["corrupt"], [BEST])["line"]

    def blocked():
        caches["blocked"].write_text("a file where the folder should be")
        assert "is writable" in assert_right(servers["blocked"], [BEST])["line"]

    def killed():
        def kill_in_mid_build(kind, data):
            if data.get("activity") == "Building kernels" and any(caches["killed"].glob("*/triton/*/*")):
                servers["killed"].process.kill()

        with pytest.raises(PromptError):
            run_prompt(servers["killed"], job(), kill_in_mid_build)
        shutil.copytree(caches["killed"], caches["after the kill"])
        assert_right(servers["after the kill"], [BEST])

    def no_compiler():
        assert assert_right(servers["no compiler"], [BEST])["builds"] == 0

    for server in servers.values():
        server.wait_until_ready()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda check: check(), (first, blocked, killed, no_compiler)))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["inductor", "onnxruntime"])
@pytest.mark.parametrize(
    ("folder", "pack_name", "environment"),
    [("Jo's ComfyUI (1)", "quickstep", {}), ("one", "快步-é", ASCII_LOCALE), ("快步-é", "quickstep", ASCII_LOCALE)],
    ids=["spaces", "foreign pack name", "foreign folder"],
)
def test_back_ends_build_in_odd_folders_and_find_their_builds_again(start, folder, pack_name, environment, backend):
    if backend == "onnxruntime" and (ON_GPU or not importlib.util.find_spec(backend)):
        pytest.skip("needs the onnxruntime extra, and a CPU host")
    for warm_up in ("built", "cached"):
        with start(folder, environment, pack_name=pack_name) as server:
            status = assert_right(server, [backend + "+graph" * ON_GPU], settings={"backend": backend})
        assert status["warm_up"] == warm_up and not status["notes"][1:]
        assert any((server.base / "user" / "__quickstep").glob(f"*/{backend[:4]}*/*"))
