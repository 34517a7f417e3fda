"""Saves a converted model. ComfyUI 0.33's own ModelSave node fails on every int8 model under Dynamic VRAM."""

from pathlib import Path

import comfy.utils
import folder_paths

from ..protocols import Patcher

_SUFFIX = ".safetensors"


def file_for(name: str) -> Path | None:
    """A new file, which is numbered as ComfyUI numbers its outputs. ComfyUI refuses a name outside that folder."""
    if not (name := name.strip().removesuffix(_SUFFIX)):
        return None
    output = folder_paths.get_output_directory()
    folder, stem, number, *_ = folder_paths.get_save_image_path(f"diffusion_models/{name}", output)
    return Path(folder, f"{stem}_{number:05}_{_SUFFIX}")


def save(patcher: Patcher, file: Path) -> None:
    """`patcher` must not have been loaded yet, and must have no LoRAs of its own."""
    weights = patcher.model.state_dict_for_saving(patcher.model.diffusion_model.state_dict())
    comfy.utils.save_torch_file({name: each.contiguous() for name, each in weights.items()}, str(file))
