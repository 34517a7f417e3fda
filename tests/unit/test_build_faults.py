"""A build of kernels can be cancelled, outlives a full disk, and names what it lacks."""

import errno
import os
import sysconfig
import threading
from dataclasses import replace

import pytest
import torch
from comfyui_quickstep.compile.cache.store import Cache
from comfyui_quickstep.compile.config.settings import Settings
from comfyui_quickstep.compile.config.target import Target
from comfyui_quickstep.compile.ops import builds as kernel_builds
from comfyui_quickstep.compile.ops.triton_support import explain_build_failure
from comfyui_quickstep.compile.status.status import Status

pytest.importorskip("triton")


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Makes `Builds` whose units are plain functions, so that no card is needed."""
    monkeypatch.setattr(kernel_builds.Builds, "_on_device", lambda _, unit: unit())
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)

    def make(units, poll_cancel=lambda: None):
        target = Target(Settings(), torch.float32, torch.device("cpu"), Cache(tmp_path), poll_cancel)
        return kernel_builds.Builds(target, Status(), units, {})

    return make


def test_cancel_skips_the_units_that_have_not_begun(builds):
    class Cancelled(BaseException):
        pass

    def cancel():
        threading.Timer(0.5, go_on.set).start()
        raise Cancelled

    go_on, done = threading.Event(), []
    with pytest.raises(Cancelled):
        builds([lambda: done.append(go_on.wait())] * 40, cancel).run()
    assert 0 < len(done) <= 8


def test_on_a_full_disk_the_kernels_are_built_elsewhere(builds, tmp_path):
    def unit():
        folders.append(os.environ["TRITON_CACHE_DIR"])
        if folders[-1].startswith(str(tmp_path)):
            raise OSError(errno.ENOSPC, "No space left on device")

    folders, build = [], builds([unit])
    build.run()
    assert len(set(folders)) == 2 and "No space left" in build.status.line() and str(tmp_path) in build.status.line()


def test_when_no_disk_has_room_triton_is_not_given_up(builds):
    def unit():
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space left"):
        builds([unit]).run()


@pytest.mark.parametrize("first", [None, OSError(errno.ENOSPC, "No space left on device")])
def test_the_driver_running_out_of_memory_is_not_blamed_on_triton(builds, first):
    def unit():
        raise next(errors, None) or RuntimeError("Triton Error [CUDA]: out of memory")

    errors = iter([first])
    with pytest.raises(RuntimeError, match="out of memory"):
        builds([unit]).run()


def test_an_optional_kernel_that_ran_out_of_memory_is_not_given_up(builds):
    def unit():
        raise RuntimeError("Triton Error [CUDA]: out of memory")

    with pytest.raises(RuntimeError, match="out of memory"):
        replace(builds([]), optional={("attention", 64): unit}).run()


@pytest.mark.parametrize(
    ("has_headers", "capability", "words"),
    [(False, (8, 6), "Python's headers"), (True, (6, 1), "does not support this card"), (True, (8, 6), "reinstall")],
)
def test_a_failed_build_names_its_cause(tmp_path, monkeypatch, has_headers, capability, words):
    if has_headers:
        (tmp_path / "Python.h").touch()
    monkeypatch.setattr(sysconfig, "get_paths", lambda: {"include": str(tmp_path)})
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert words in explain_build_failure(RuntimeError("ptxas failed"))


def test_an_optional_kernel_is_built_elsewhere_when_the_cache_is_damaged(builds, tmp_path):
    def unit():
        if os.environ["TRITON_CACHE_DIR"].startswith(str(tmp_path)):
            raise ValueError("Unterminated string")

    build = replace(builds([]), optional={("attention", 64): unit})
    assert build.run() == {("attention", 64)} and "build cache failed" in build.status.line()
