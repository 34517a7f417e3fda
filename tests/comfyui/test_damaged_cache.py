"""Whatever happens to the build cache, the first job after it is right, and the second at the latest is compiled."""

import contextlib
import os
import shutil
import subprocess
import time

import psutil
import pytest
from comfyui_quickstep.bench.client import PromptError, run_prompt
from comfyui_quickstep.bench.server import Server
from hosting import ON_GPU
from test_servers import assert_right, job

pytestmark = pytest.mark.slow
INDUCTOR = "inductor+graph" if ON_GPU else "inductor"
SETTINGS = {"backend": "inductor", "dynamic": "off"}


@pytest.fixture(scope="module")
def start(host_folder, models):
    folder = models("checkpoints/small-sd15")
    return lambda base: Server(host_folder, base, folder, environment={"TRITON_INTERPRET": "0"})


def cache_in(base):
    return base / "user" / "__quickstep"


def compiles(server, **changes):
    return assert_right(server, [INDUCTOR], settings=SETTINGS, **changes)


@pytest.fixture(scope="module")
def built(start, tmp_path_factory):
    base = tmp_path_factory.mktemp("built")
    with start(base) as server:
        assert compiles(server)["builds"]
    return cache_in(base)


@pytest.fixture
def cache(built, tmp_path):
    return shutil.copytree(built, cache_in(tmp_path))


def libraries(cache):
    return [file for file in cache.rglob("*") if file.suffix in (".so", ".pyd", ".cubin", ".hsaco")]


def test_a_sound_copy_is_not_built_again(start, cache, tmp_path):
    before = {file: file.stat().st_mtime_ns for file in libraries(cache)}
    with start(tmp_path) as server:
        status = compiles(server)
    assert status["warm_up"] == "cached" and "damaged" not in status["line"]
    assert before and before == {file: file.stat().st_mtime_ns for file in before}


@pytest.mark.parametrize("damage", ["zeroed", "truncated", "all zeroed"])
def test_damaged_files_are_built_again(start, cache, tmp_path, damage):
    for file in filter(os.path.isfile, cache.rglob("*")) if damage == "all zeroed" else libraries(cache):
        content = file.read_bytes()
        file.write_bytes(content[: len(content) // 4] if damage == "truncated" else bytes(len(content)))
    with start(tmp_path) as server:
        assert "the build cache was damaged" in compiles(server)["line"]


def test_a_server_is_killed_in_the_middle_of_a_build(start, tmp_path):
    def kill_at_the_first_kernel(*_):
        written = [file for file in libraries(cache_in(tmp_path)) if ON_GPU or ".main." in file.name]
        if written and server.process.poll() is None:
            for process in [psutil.Process(server.process.pid), *psutil.Process(server.process.pid).children(True)]:
                process.kill()
            time.sleep(0.5)
            os.truncate(written[0], written[0].stat().st_size // 4)  # As if its linker had not finished.

    with start(tmp_path) as server, pytest.raises(PromptError):
        run_prompt(server, job(settings=SETTINGS), kill_at_the_first_kernel)
    with start(tmp_path) as server:
        compiles(server)


@pytest.fixture
def mount(tmp_path):
    """Puts the cache on a small disk of its own."""
    cache = cache_in(tmp_path)
    cache.mkdir(parents=True)

    def mount(options):
        command = ["mount", "-t", "tmpfs", "-o", options, "tmpfs", cache]
        if not shutil.which("mount") or subprocess.run(command, check=False).returncode:
            pytest.skip("needs the right to mount a disk in memory")

    yield mount
    if os.path.ismount(cache):
        subprocess.run(["umount", "--lazy", cache], check=True)


@pytest.mark.parametrize("options", ["size=16k", "ro"], ids=["full", "read-only"])
def test_a_cache_that_cannot_be_written_is_named_and_the_build_goes_elsewhere(start, mount, tmp_path, options):
    mount(options)
    with start(tmp_path) as server:
        assert f"check that {cache_in(tmp_path)} is writable" in compiles(server)["line"]


def test_a_read_only_cache_is_used_where_the_variable_points(built, host_folder, models, mount, tmp_path):
    mount("size=512m")
    shutil.copytree(built, cache_in(tmp_path), dirs_exist_ok=True)
    subprocess.run(["mount", "-o", "remount,ro", cache_in(tmp_path)], check=True)
    environment = {"TRITON_INTERPRET": "0", "QUICKSTEP_CACHE_DIR": str(cache_in(tmp_path))}
    with Server(host_folder, tmp_path / "other", models(), environment=environment) as server:
        status = compiles(server)
    assert status["warm_up"] == "cached" and "cache" not in " ".join(status["notes"])


def test_a_disk_that_fills_up_in_a_build_costs_one_job_its_speed(start, mount, tmp_path):
    def fill_at_the_first_kernel(*_):
        if any(ON_GPU or ".main." in file.name for file in libraries(cache_in(tmp_path))):
            with (cache_in(tmp_path) / "filler").open("ab", buffering=0) as filler, contextlib.suppress(OSError):
                filler.write(bytes(128 * 2**20))

    mount("size=128m")
    with start(tmp_path) as server:
        status = run_prompt(server, job(settings=SETTINGS), fill_at_the_first_kernel).statuses["compile"]
        assert list(status["calls"]) == ["host"] and "could not be written" in status["line"]
        compiles(server, seed=2)
