"""The archive that the Comfy Registry makes: the pack less `.comfyignore`."""

import re
import shutil
import subprocess

import pytest
from comfyui_quickstep.bench.places import PACK
from comfyui_quickstep.bench.server import Server
from repository import git
from test_servers import BEST, assert_right


@pytest.fixture
def archive(tmp_path):
    git("init", "--bare", tmp_path / "empty.git")
    command = ["git", "--git-dir", tmp_path / "empty.git", "--work-tree", PACK, "ls-files", "-z", "--others"]
    command += ["--exclude-from", ".gitignore", "--exclude-from", ".comfyignore"]
    names = subprocess.run(command, cwd=PACK, capture_output=True, check=True).stdout.decode().split("\0")[:-1]
    folder = tmp_path / "custom_nodes" / "comfyui-quickstep"
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(PACK / name, folder / name)
    return folder


def test_it_holds_the_nodes_and_nothing_that_the_registry_forbids(archive):
    kept = {each.name for each in archive.iterdir()}
    assert kept >= {"__init__.py", "pyproject.toml", "LICENSE", "compile", "nodes", "web", "workflows", "subgraphs"}
    assert not kept & {"tests", "run.py", "cli", "bench"}
    code = {file: file.read_text("utf-8") for kind in ("py", "js") for file in archive.rglob(f"*.{kind}")}
    forbidden = re.compile(r"\b(subprocess|eval|exec|os\.system|os\.popen)\b|\bfrom \.+(bench|cli)\b")
    assert not {file.name: found[0] for file, text in code.items() if (found := forbidden.search(text))}


@pytest.mark.slow
def test_it_loads_every_node_and_samples_on_the_fast_path(archive, host_folder, models, tmp_path):
    import nodes

    options = {"pack_name": None, "environment": {"TRITON_INTERPRET": "0"}}
    with Server(host_folder, tmp_path, models("checkpoints/small-sd15"), **options) as server:
        ours = {name for name in nodes.NODE_CLASS_MAPPINGS if name.startswith("Quickstep")}
        assert ours and ours <= server.request("/object_info").keys()
        assert_right(server, [BEST])
