"""Copies the nodes into a ComfyUI. Uses the standard library only."""

import shutil
import tempfile
from pathlib import Path

from ..bench.places import PACK, CommandError, is_comfyui
from ..bench.server import copy_pack

_NAME = "comfyui-quickstep"
_MARKER = ".installed-by-quickstep"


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
            copy_pack(draft)
            shutil.copy(PACK / "LICENSE", draft)
            (draft / _MARKER).touch()
            if destination.exists():
                destination.rename(Path(scratch, "old"))
            draft.rename(destination)
    except OSError as error:
        raise CommandError(f"{custom_nodes} could not be written: {error}.") from error
    print(f"Installed into {destination}. Restart ComfyUI.")


def custom_nodes_of(folder: Path) -> Path:
    """People also name the portable build's outer folder, the desktop app's data folder, or custom_nodes."""
    if folder.name == "custom_nodes" and folder.is_dir():
        return folder
    for base in (folder, folder / "ComfyUI"):
        if is_comfyui(base) or (base / "custom_nodes").is_dir():
            return base / "custom_nodes"
    raise CommandError(f"{folder} is not a ComfyUI folder: it has neither main.py nor custom_nodes.")
