"""The cache is bounded, yields to the user's variables, and is never misread."""

import errno
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from comfyui_quickstep.compile.backends.dynamo.cache_use import counting_builds, one_build
from comfyui_quickstep.compile.backends.onnx.store import stored
from comfyui_quickstep.compile.cache import manifest as ledger
from comfyui_quickstep.compile.cache.store import Cache
from comfyui_quickstep.compile.config.settings import Settings
from comfyui_quickstep.compile.config.target import Target
from comfyui_quickstep.compile.status.status import Status

LIBRARY, CUBIN, LISTING = "inductor/ab/kernel.so", "triton/KEY/kernel.cubin", "triton/KEY/__grp__kernel.json"
FILES = {LIBRARY: "library", CUBIN: "machine code", LISTING: '{"child_paths": {}}'}


def ours_in(root):
    return root / "qs-cache"


def write_into(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def write(root, files):
    write_into(ours_in(root), files)


def build(root, files=None):
    """Returns the status's notes."""
    status = Status()
    with Cache(root).building(status):
        write(root, files or {})
    return status.notes


def present(root):
    return {name for name in FILES if (ours_in(root) / name).exists()}


def test_a_users_own_variable_wins_and_ours_last_only_for_the_build(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", "mine")
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    with Cache(tmp_path).in_use():
        assert os.environ["TRITON_CACHE_DIR"] == "mine"
        assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(ours_in(tmp_path) / "inductor")
    assert "TORCHINDUCTOR_CACHE_DIR" not in os.environ


@pytest.mark.parametrize("inside", ["", "qs-cache"], ids=["beside our folder", "under the name of our folder"])
def test_the_users_files_are_never_touched(tmp_path, inside):
    names = (*FILES, "ledger", "home", "building/plan", *(f"onnx-baked/{number}/model.onnx" for number in range(3)))
    write_into(tmp_path / inside, dict.fromkeys(names, "mine"))
    for _ in range(2):  # As before and after a restart.
        cache, status = Cache(tmp_path), Status()
        with cache.building(status):
            write_into(cache.builds, FILES)
        stored(cache, "onnx-baked", "key", lambda folder: (folder / "model.onnx").touch(), status)
        cache.trim(most_bytes=0)
        cache.clear_builds()
        assert cache.folder.name == ("qs-cache-2" if inside else "qs-cache") and not status.notes
    assert [(tmp_path / inside / name).read_text() for name in names] == ["mine"] * len(names)


def test_the_oldest_builds_go_when_it_is_too_large(tmp_path):
    build(tmp_path)
    for age in range(10):
        entry = ours_in(tmp_path) / "triton" / f"entry{age}"
        entry.mkdir(parents=True)
        (entry / "kernel").write_bytes(bytes(100))
        os.utime(entry, (1000 - age, 1000 - age))
    Cache(tmp_path).trim(most_bytes=1000)
    assert len(list(ours_in(tmp_path).glob("triton/*"))) == 10
    Cache(tmp_path).trim(most_bytes=600)
    assert sorted(entry.name for entry in ours_in(tmp_path).glob("triton/*")) == ["entry0", "entry1", "entry2"]


def test_tuning_results_survive_a_copy_and_concurrent_writers(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: Cache(tmp_path / "a").remember("which?", "cudnn"), range(50)))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert Cache(tmp_path / "b").recall("which?") == "cudnn"
    assert Cache(tmp_path / "b").recall("which else?") is None
    assert [len(file.name) for file in tmp_path.glob("b/*/tuning/*")] == [16]


def test_a_copied_cache_no_longer_points_at_the_original(tmp_path):
    build(
        tmp_path / "a", {LISTING: json.dumps({"child_paths": {"kernel.cubin": str(ours_in(tmp_path / "a") / CUBIN)}})}
    )
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b")
    for _ in range(2):
        assert build(copy) == []
        assert json.loads((ours_in(copy) / LISTING).read_text())["child_paths"] == {
            "kernel.cubin": str(ours_in(copy) / CUBIN)
        }


def test_a_corrupt_or_unwritable_cache_only_forgets(tmp_path):
    cache = Cache(tmp_path)
    cache.remember("which?", "cudnn")
    next(tmp_path.glob("*/tuning/*")).write_bytes(b"\xff\x00 half a file")
    assert cache.recall("which?") is None
    blocked = Cache(next(tmp_path.glob("*/tuning/*")))
    blocked.remember("which?", "cudnn")
    assert blocked.recall("which?") is None


def test_builds_on_two_cards_may_end_in_any_order(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    first, second = Cache(tmp_path).in_use(), Cache(tmp_path).in_use()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert os.environ["TRITON_CACHE_DIR"] == str(ours_in(tmp_path) / "triton")
    assert "TRITON_CACHE_DIR" not in os.environ


@pytest.mark.skipif(sys.platform == "win32", reason="a link needs special rights on Windows")
@pytest.mark.parametrize("mode", [0o700, 0o777])
def test_inductor_reaches_an_odd_folder_by_a_link_that_no_one_else_can_change(tmp_path, monkeypatch, mode):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / f"quickstep-{os.getuid()}").mkdir()
    (tmp_path / f"quickstep-{os.getuid()}").chmod(mode)
    with Cache(tmp_path / "Jo's ComfyUI").in_use():
        folder = os.environ["TORCHINDUCTOR_CACHE_DIR"]
    assert (
        shlex.split(folder) == [folder]
        and Path(folder).resolve() == tmp_path.resolve() / "Jo's ComfyUI/qs-cache/inductor"
    )
    assert not Path(folder).parents[1].stat().st_mode & 0o077


@pytest.mark.parametrize("damage", ["", "lib", "\0" * 7, "librarY"], ids=["empty", "cut", "zeroed", "one bit"])
@pytest.mark.parametrize("is_old", [False, True])
def test_a_damaged_file_is_deleted_and_the_others_stay(tmp_path, monkeypatch, damage, is_old):
    monkeypatch.setattr(ledger, "_SECONDS_TO_REACH_THE_DISK", -1 if is_old else 600)
    assert build(tmp_path, FILES) == build(tmp_path) == [] and present(tmp_path) == set(FILES)
    time.sleep(0.02)
    write(tmp_path, {LIBRARY: damage})
    assert "damaged" in build(tmp_path)[0] and present(tmp_path) == {CUBIN, LISTING}
    write(tmp_path, {CUBIN: damage})
    assert "damaged" in build(tmp_path)[0] and present(tmp_path) == set()
    assert build(tmp_path) == []


def test_files_are_read_again_only_until_they_have_reached_the_disk(tmp_path, monkeypatch):
    read, checksum = [], ledger.checksum
    monkeypatch.setattr(ledger, "checksum", lambda file: read.append(file) or checksum(file))
    build(tmp_path, FILES)
    time.sleep(0.02)
    counts = []
    for seconds in (600, 600, -1, -1):
        monkeypatch.setattr(ledger, "_SECONDS_TO_REACH_THE_DISK", seconds)
        read.clear()
        build(tmp_path)
        counts.append(len(read))
    assert counts == [3, 3, 3, 0]


@pytest.mark.parametrize("content", [b"", bytes(100), b'1\n{"a": 1}'])
def test_without_a_sound_ledger_no_file_is_trusted(tmp_path, content):
    build(tmp_path, FILES)
    (ours_in(tmp_path) / "ledger").write_bytes(content)
    assert "damaged" in build(tmp_path)[0] and present(tmp_path) == set()


BUILDER = """
import importlib.util, sys
from pathlib import Path
sys.modules["pack"] = importlib.util.module_from_spec(importlib.util.spec_from_file_location("pack", sys.argv[1]))
from pack.compile.cache.manifest import CacheManifest
with CacheManifest(Path(sys.argv[2]), ["inductor", "triton"]).building():
    print(flush=True)
    input()
"""


@pytest.mark.parametrize("is_killed", [False, True])
def test_another_servers_build_is_left_alone_unless_it_was_killed(tmp_path, is_killed):
    build(tmp_path, {CUBIN: "earlier"})
    command = [sys.executable, "-B", "-c", BUILDER, Path(ledger.__file__).parents[2] / "__init__.py", ours_in(tmp_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline(), "the other server did not start"
        write(tmp_path, {LIBRARY: "half a lib"})
        assert build(tmp_path) == [] and present(tmp_path) == {CUBIN, LIBRARY}
        with Cache(tmp_path).building(Status()):
            write(tmp_path, {LIBRARY: "half a libr"})
        if is_killed:
            other.kill()
        else:
            write(tmp_path, {LIBRARY: "a whole library"})
            other.communicate(b"\n")
    build(tmp_path)
    assert present(tmp_path) == ({CUBIN} if is_killed else {CUBIN, LIBRARY})
    assert list((ours_in(tmp_path) / "building").iterdir()) == []


def test_a_kernel_that_is_built_in_the_middle_of_a_call_is_kept(tmp_path):
    build(tmp_path, {LIBRARY: "library"})
    with Cache(tmp_path).in_use():
        write(tmp_path, {CUBIN: "machine code"})
    assert build(tmp_path) == [] and present(tmp_path) == {CUBIN, LIBRARY}


@pytest.mark.parametrize("fault", ["no folder", "full", "a write failed"])
def test_one_spare_stands_in_for_a_cache_that_cannot_be_written(tmp_path, monkeypatch, fault):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    cache, usage, folders = Cache(tmp_path / "cache"), shutil.disk_usage, set()
    if fault == "no folder":
        cache.root.touch()
    elif fault == "full":
        monkeypatch.setattr(
            shutil, "disk_usage", lambda at: usage(at)._replace(free=0 if at == cache.folder else 2**40)
        )
    else:
        cache.avoid(OSError(errno.EDQUOT, "Disk quota exceeded"))
    for status in (Status(), Status()):
        with cache.building(status):
            folders.add(Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]))
        assert str(cache.root) in status.line()
    assert len(folders) == 1 and tmp_path not in folders.pop().parents


def test_a_cache_that_cannot_be_written_is_told_from_other_errors(tmp_path):
    wrapped, is_at_fault = RuntimeError("the build failed"), Cache(tmp_path).could_not_take
    wrapped.__cause__ = OSError(errno.ENOSPC, "Kein Platz")
    assert is_at_fault(wrapped) and is_at_fault(RuntimeError("ld: final link failed: No space left on device"))
    assert is_at_fault(PermissionError(errno.EACCES, "Zugriff verweigert", str(ours_in(tmp_path) / LIBRARY)))
    assert not is_at_fault(PermissionError(errno.EACCES, "Permission denied", "/usr/bin/g++"))
    assert not is_at_fault(FileNotFoundError(errno.ENOENT, "g++"))


def test_a_failed_build_is_deleted_and_what_its_step_built_before_is_kept(tmp_path):
    status = Status()
    target = Target(Settings(), torch.float32, torch.device("cpu"), Cache(tmp_path), lambda: None)
    with counting_builds(target, status):
        with one_build():
            write(tmp_path, {CUBIN: "machine code"})
        with pytest.raises(RuntimeError), one_build():
            write(tmp_path, {LIBRARY: "half a lib", "triton/OTHER/kernel.cubin": "machine code"})
            raise RuntimeError("the linker was killed")
    assert status.notes == build(tmp_path) == [] and present(tmp_path) == {CUBIN}


def test_a_failed_build_is_deleted_from_the_cache_that_stands_in(tmp_path):
    cache = Cache(tmp_path)
    cache.avoid(OSError(errno.EDQUOT, "Disk quota exceeded"))
    target = Target(Settings(), torch.float32, torch.device("cpu"), cache, lambda: None)
    with counting_builds(target, Status()), pytest.raises(RuntimeError), one_build():
        folder = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).parent
        write_into(folder, {LIBRARY: "half a lib"})
        raise RuntimeError("the linker was killed")
    assert tmp_path not in folder.parents and not (folder / LIBRARY).exists()
