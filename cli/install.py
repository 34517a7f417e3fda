"""Copies the nodes into a ComfyUI. Uses the standard library only."""

import contextlib
import hashlib
import json
import shutil
import tempfile
from pathlib import Path

from ..bench.places import PACK, CommandError, is_comfyui

PACKAGE_CONTENTS = (
    *("__init__.py", "pyproject.toml", "LICENSE"),
    *("nodes", "compile", "cli", "bench", "web", "workflows", "subgraphs"),
)
_NAME = "comfyui-quickstep"
_MARKER = ".installed-by-quickstep"
"""Holds the digest of each file that was written, by its path."""


def copy_package(destination: Path) -> None:
    """Copies what the wheel holds, so that a clone and the package install the same files."""
    destination.mkdir(parents=True)
    for source in (PACK / name for name in PACKAGE_CONTENTS):
        if source.is_dir():
            shutil.copytree(source, destination / source.name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(source, destination)


def installed_copies(custom_nodes: Path) -> list[Path]:
    """The copies of Quickstep that ComfyUI would load, under any name."""
    found = (file.parents[1] for file in custom_nodes.glob("*/nodes/compile_unet.py") if file.is_file())
    return sorted(pack for pack in found if pack.suffix != ".disabled" and (pack / "compile").is_dir())


def install(folder: Path) -> None:
    """Replaces only what an earlier `install` wrote."""
    custom_nodes = custom_nodes_of(folder)
    destination = custom_nodes / _NAME
    for other in [*installed_copies(custom_nodes), destination]:
        if other.exists() and (other != destination or not (other / _MARKER).exists()):
            raise CommandError(f"{other} is already there. Update it with git pull, or remove it and try again.")
    try:
        custom_nodes.mkdir(exist_ok=True)
        # ComfyUI skips a folder with this ending, should we be killed half-way.
        with tempfile.TemporaryDirectory(suffix=".disabled", dir=custom_nodes) as scratch:
            draft = Path(scratch, "new")
            copy_package(draft)
            files = sorted(file for file in draft.rglob("*") if file.is_file())
            written = {file.relative_to(draft).as_posix(): _digest(file) for file in files}
            (draft / _MARKER).write_text(json.dumps(written, indent=0), "utf-8")
            if destination.exists():
                _update(destination, draft, list(written))
            else:
                draft.rename(destination)
    except OSError as error:
        raise CommandError(f"{custom_nodes} could not be written: {error}.") from error
    print(f"Installed into {destination}. Restart ComfyUI.")


def _update(pack: Path, draft: Path, names: list[str]) -> None:
    """File by file, so that the user's stay where they are. If it is cut short, the next run finishes it."""
    ours = _untouched_files(pack)
    for name in names:
        file = pack / name
        if name not in ours and file.exists() and _digest(file) != _digest(draft / name):
            kept = file
            while kept.exists():
                kept = kept.with_name(f"{kept.name}.yours")
            print(f"Your {name} is kept as {file.rename(kept)}.")
        file.parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(file)
    for name in ours.difference(names):
        _remove(pack / name)
    (draft / _MARKER).replace(pack / _MARKER)


def _untouched_files(pack: Path) -> set[str]:
    """What an earlier `install` wrote, and nobody has changed since."""
    try:
        written = json.loads((pack / _MARKER).read_text("utf-8"))
    except ValueError:
        raise CommandError(f"{pack} has no list of Quickstep's files. Move that folder away and try again.") from None
    return {name for name, digest in written.items() if _digest(pack / name) == digest}


def _digest(file: Path) -> str | None:
    """Whichever line ends git gave it."""
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest() if file.is_file() else None


def _remove(file: Path) -> None:
    """With its bytecode, and the folders that this leaves empty."""
    caches = file.with_name("__pycache__")
    for each in (file, *caches.glob(f"{file.stem}.*.pyc")):
        each.unlink()
    with contextlib.suppress(OSError):
        for folder in (caches, *file.parents) if caches.exists() else file.parents:
            folder.rmdir()


def custom_nodes_of(folder: Path) -> Path:
    """People also name the portable build's outer folder, the desktop app's data folder, or custom_nodes."""
    try:
        if folder.name == "custom_nodes" and folder.is_dir():
            return folder
        for base in (folder, folder / "ComfyUI"):
            if is_comfyui(base) or (base / "custom_nodes").is_dir():
                return base / "custom_nodes"
    except OSError as error:
        raise CommandError(f"{folder} is not a ComfyUI folder: {error.strerror}.") from error
    raise CommandError(f"{folder} is not a ComfyUI folder: it has neither main.py nor custom_nodes.")
