"""The package, installed outside the checkout from a wheel and from a git URL, and its `quickstep` command."""

import os
import re
import subprocess
import sys
import sysconfig
import venv
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest
from comfyui_quickstep.bench.client import run_prompt
from comfyui_quickstep.bench.places import PACK
from comfyui_quickstep.bench.server import Server
from comfyui_quickstep.cli.install import PACKAGE_CONTENTS
from repository import make_repository
from test_servers import BEST, job

pytest.importorskip("build")
pytest.importorskip("hatchling")


def run(*words, cwd=None, **variables):
    left_out = ("COMFYUI_DIR", "QUICKSTEP_HOME", "PYTHONPATH")
    environment = {name: value for name, value in os.environ.items() if name not in left_out}
    environment |= {"TRITON_INTERPRET": "0", **variables}
    return subprocess.run(list(map(str, words)), cwd=cwd, env=environment, capture_output=True, text=True, check=False)


def succeeds(*words, **options):
    done = run(*words, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def installed(folder, source, borrow):
    """The scripts of a new environment with `source` in it. With `borrow` it sees this one's packages too."""
    venv.create(folder, symlinks=sys.platform != "win32")
    scripts = folder / ("Scripts" if sys.platform == "win32" else "bin")
    packages = Path(
        succeeds(scripts / "python", "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip()
    )
    link = packages / "borrowed.pth"
    link.write_text(sysconfig.get_path("purelib"))
    succeeds(scripts / "python", "-m", "pip", "install", "--no-index", "--no-build-isolation", source)
    if not borrow:
        link.unlink()
    return scripts


def files_in(folder):
    files = (file for name in PACKAGE_CONTENTS for file in (folder / name, *(folder / name).rglob("*")))
    return {file.relative_to(folder).as_posix() for file in files if file.is_file() and file.suffix != ".pyc"}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return make_repository(tmp_path_factory.mktemp("origin") / "a repo.v1")


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built by way of the source archive, from a tree with scratch files in it."""
    for stray in (".scratch/torch.whl", ".quickstep/models/large.safetensors"):
        (repository / stray).parent.mkdir(parents=True)
        (repository / stray).touch()
    folder = tmp_path_factory.mktemp("dist")
    succeeds(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)
    return next(folder.glob("comfyui_quickstep-*-py3-none-any.whl"))


@pytest.fixture(scope="module")
def bare(wheel, tmp_path_factory):
    """The command, in an environment that has nothing else."""
    return installed(tmp_path_factory.mktemp("bare"), wheel, borrow=False) / "quickstep"


@pytest.fixture(scope="module")
def from_git(repository, tmp_path_factory):
    return installed(tmp_path_factory.mktemp("git"), f"git+{repository.as_uri()}", borrow=True)


def test_the_wheel_holds_the_pack_and_asks_for_nothing(wheel, repository):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = message_from_bytes(archive.read(next(name for name in names if name.endswith("/METADATA"))))
    inside = {name for name in names if ".dist-info/" not in name}
    assert inside == {f"comfyui_quickstep/{name}" for name in files_in(repository)}
    assert metadata["Name"] == "comfyui-quickstep" and any("GPLv3" in each for each in metadata.get_all("Classifier"))
    extras = {"diffusers", "nexfort", "onnxruntime", "onnxruntime-gpu", "ray"}
    assert set(metadata.get_all("Provides-Extra")) == extras
    assert all("extra ==" in each for each in metadata.get_all("Requires-Dist"))


def test_comfyui_reads_the_project_file():
    from comfy_config.config_parser import extract_node_configuration

    found = extract_node_configuration(str(PACK))
    assert (found.project.name, found.tool_comfy.display_name) == ("comfyui-quickstep", "Quickstep")


def test_with_nothing_else_installed_doctor_says_how_to_get_the_rest(bare, tmp_path):
    listed = {line.split()[0] for line in succeeds(bare, "--help").splitlines() if line.startswith("    ")}
    assert {"demo", "bench", "install", "doctor"} <= listed and not listed & {"test", "types", "report"}
    assert re.fullmatch(r"Quickstep \d+(\.\d+)+", succeeds(bare, "--version").strip())
    lines = succeeds(bare, "doctor", cwd=tmp_path).splitlines()[1:]
    assert len(lines) == 10 and all(line[13:].startswith("no ") for line in lines)
    assert all("--host" in line for line in lines[:2]) and all("pip install torch" in line for line in lines[2:])


def test_install_updates_its_own_copy_and_no_other(bare, repository, tmp_path):
    host = tmp_path / "My ComfyUI 1.0" / "ComfyUI"
    (host / "comfy").mkdir(parents=True)
    for name in ("main.py", "comfy/model_patcher.py"):
        (host / name).touch()
    assert "quickstep install" in succeeds(bare, "doctor", "--host", host)
    pack, mine = host / "custom_nodes" / "comfyui-quickstep", set()
    for typed in (host, f'"{host.parent}" ', pack.parent):
        succeeds(bare, "install", typed)
        assert files_in(pack) == files_in(repository) | mine and list(pack.parent.iterdir()) == [pack]
        (pack / "nodes" / "mine.py").touch()
        mine = {"nodes/mine.py"}
    assert f"the nodes are in {pack}" in succeeds(bare, "doctor", "--host", host)

    clone = pack.rename(pack.with_name("my clone"))
    for folder, message in ((host, "my clone is already there"), (tmp_path, "is not a ComfyUI folder")):
        done = run(bare, "install", folder)
        assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr
    assert list(pack.parent.iterdir()) == [clone] and (clone / "nodes" / "mine.py").exists()


@pytest.mark.slow
def test_from_a_git_url_the_library_imports_and_the_installed_nodes_sample(from_git, host_folder, models, tmp_path):
    script = (
        "import sys, comfyui_quickstep as q; assert 'torch' not in sys.modules;"
        "from comfyui_quickstep.bench.places import work_folder;"
        "print(q.compile_pipeline.__module__, work_folder()); assert 'comfy' not in sys.modules"
    )
    caches = dict.fromkeys(("XDG_CACHE_HOME", "LOCALAPPDATA"), str(tmp_path))
    printed = succeeds(from_git / "python", "-c", script, cwd=tmp_path, **caches)
    assert printed.strip() == f"comfyui_quickstep.compile.diffusers {tmp_path.resolve() / 'quickstep'}"
    (tmp_path / "custom_nodes").mkdir()
    succeeds(from_git / "quickstep", "install", tmp_path)
    options = {"pack_name": None, "environment": {"TRITON_INTERPRET": "0"}}
    with Server(host_folder, tmp_path, models("checkpoints/small-sd15"), **options) as server:
        assert list(run_prompt(server, job()).statuses["compile"]["calls"]) == [BEST]


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ("demo",),
        ("bench", "--models", "small-sd15", "--contestants", "quickstep", "--scenarios", "speed", "--steps", 2),
    ],
)
def test_the_installed_command_measures(wheel, host_folder, models, tmp_path, words):
    home = models("checkpoints/small-sd15").parent
    command = installed(tmp_path / "env", wheel, borrow=True) / "quickstep"
    printed = succeeds(
        command, *words, "--current-python", "--host", host_folder, cwd=tmp_path, QUICKSTEP_HOME=str(home)
    )
    assert "kernels" in printed and "step" in printed
