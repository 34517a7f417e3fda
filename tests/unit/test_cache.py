"""The cache is bounded, yields to the user's variables, and is never misread."""

import json
import os
import shlex
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from comfyui_quickstep.compile.core.cache import Cache


def test_a_users_own_variable_wins_and_ours_last_only_for_the_build(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", "mine")
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    with Cache(tmp_path).in_use():
        assert os.environ["TRITON_CACHE_DIR"] == "mine"
        assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path / "inductor")
    assert "TORCHINDUCTOR_CACHE_DIR" not in os.environ


def test_the_oldest_builds_go_when_it_is_too_large(tmp_path):
    for age in range(10):
        entry = tmp_path / "triton" / f"entry{age}"
        entry.mkdir(parents=True)
        (entry / "kernel").write_bytes(bytes(100))
        os.utime(entry, (1000 - age, 1000 - age))
    Cache(tmp_path).trim(most_bytes=1000)
    assert len(list(tmp_path.glob("triton/*"))) == 10
    Cache(tmp_path).trim(most_bytes=600)
    assert sorted(entry.name for entry in tmp_path.glob("triton/*")) == ["entry0", "entry1", "entry2"]


def test_tuning_results_survive_a_copy_and_concurrent_writers(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: Cache(tmp_path / "a").remember("which?", "cudnn"), range(50)))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert Cache(tmp_path / "b").recall("which?") == "cudnn"
    assert Cache(tmp_path / "b").recall("which else?") is None
    assert [len(file.name) for file in tmp_path.glob("b/tuning/*")] == [16]


def test_a_copied_cache_no_longer_points_at_the_original(tmp_path):
    listing = tmp_path / "triton" / "KEY" / "__grp__kernel.json"
    listing.parent.mkdir(parents=True)
    listing.write_text(json.dumps({"child_paths": {"kernel.cubin": "/elsewhere/KEY/kernel.cubin"}}))
    with Cache(tmp_path).in_use():
        assert json.loads(listing.read_text())["child_paths"] == {
            "kernel.cubin": str(listing.with_name("kernel.cubin"))
        }


def test_a_corrupt_or_unwritable_cache_only_forgets(tmp_path):
    cache = Cache(tmp_path)
    cache.remember("which?", "cudnn")
    next(tmp_path.glob("tuning/*")).write_bytes(b"\xff\x00 half a file")
    assert cache.recall("which?") is None
    blocked = Cache(next(tmp_path.glob("tuning/*")))
    blocked.remember("which?", "cudnn")
    assert blocked.recall("which?") is None


def test_builds_on_two_cards_may_end_in_any_order(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    first, second = Cache(tmp_path).in_use(), Cache(tmp_path).in_use()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert os.environ["TRITON_CACHE_DIR"] == str(tmp_path / "triton")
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
    assert shlex.split(folder) == [folder] and Path(folder).resolve() == tmp_path.resolve() / "Jo's ComfyUI/inductor"
    assert not Path(folder).parents[1].stat().st_mode & 0o077
