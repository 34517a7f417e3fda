"""`quickstep install` replaces what it wrote, and nothing else."""

import subprocess
from pathlib import Path

import pytest
from comfyui_quickstep.bench.places import COMMAND, PACK, CommandError
from comfyui_quickstep.cli import install as installer


@pytest.fixture
def pack(tmp_path):
    (tmp_path / "custom_nodes").mkdir()
    return tmp_path / "custom_nodes" / "comfyui-quickstep"


@pytest.fixture
def install(tmp_path, pack, monkeypatch):
    """Installs a version of the pack that has just these files."""

    def run(files):
        monkeypatch.setattr(installer, "copy_package", lambda folder: write(folder, files))
        installer.install(tmp_path)
        assert list(pack.parent.iterdir()) == [pack]

    return run


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(pack):
    files = (file for file in pack.rglob("*") if file.is_file())
    found = {file.relative_to(pack).as_posix(): file.read_text("utf-8") for file in files}
    return {name: text for name, text in found.items() if name not in ("LICENSE", ".installed-by-quickstep")}


def test_an_update_removes_its_own_old_files_and_keeps_the_users(install, pack):
    install({"a.py": "1", "old/b.py": "1", "web/c.js": "1"})
    theirs = {"notes.txt": "mine", "web/mine.js": "mine", ".hidden/deep/é.json": "mine"}
    write(pack, theirs | {"old/__pycache__/b.cpython-311.pyc": ""})
    (pack / "empty").mkdir()
    for _ in range(2):
        install({"a.py": "2", "new/d.py": "2"})
        assert contents(pack) == theirs | {"a.py": "2", "new/d.py": "2"}
    assert (pack / "empty").is_dir() and not (pack / "old").exists()


def test_what_the_user_edited_or_put_in_the_way_is_kept_and_named(install, pack, capsys):
    install({"edited.json": "1", "dropped.json": "1"})
    write(pack, {"edited.json": "mine", "dropped.json": "mine", "added.json": "mine"})
    ours = {"edited.json": "2", "added.json": "2"}
    install(ours)
    kept = dict.fromkeys(("edited.json.yours", "added.json.yours", "dropped.json"), "mine")
    assert contents(pack) == ours | kept and "edited.json.yours" in capsys.readouterr().out
    write(pack, {"edited.json": "mine again"})
    install(ours)
    assert contents(pack) == ours | kept | {"edited.json.yours.yours": "mine again"}


def test_a_copy_that_lists_no_files_is_left_as_it_is(install, pack):
    write(pack, {"__init__.py": "old", ".installed-by-quickstep": ""})
    with pytest.raises(CommandError, match="Move that folder away"):
        install({"__init__.py": "new"})
    assert contents(pack) == {"__init__.py": "old"}


def test_an_update_that_was_cut_short_is_finished_by_the_next(install, pack, monkeypatch):
    def fail_at_b(file, target, replace=Path.replace):
        if target == pack / "b.py":
            raise OSError("No space left on device")
        return replace(file, target)

    install({"a.py": "1", "b.py": "1", "c.py": "1"})
    write(pack, {"notes.txt": "mine"})
    with monkeypatch.context() as patch, pytest.raises(CommandError, match="No space left"):
        patch.setattr(Path, "replace", fail_at_b)
        install({"a.py": "2", "b.py": "2"})
    install({"a.py": "2", "b.py": "2"})
    assert contents(pack) == {"a.py": "2", "b.py": "2", "notes.txt": "mine"}


@pytest.mark.parametrize("typed", ["~nouser/x", "x" * 5000, str(PACK / "LICENSE" / "x")], ids=["~", "long", "a file"])
def test_a_folder_that_cannot_be_is_named_without_a_traceback(typed, tmp_path):
    done = subprocess.run([*COMMAND, "install", typed], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "is not a ComfyUI folder" in done.stderr and "Traceback" not in done.stderr
