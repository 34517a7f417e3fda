"""Tells from the names in a model file which of its parts a Compile node can speed up. No weight is read."""

import re
from collections.abc import Iterable

import folder_paths
import safetensors

_FOLDERS = ("checkpoints", "vae", "text_encoders", "controlnet")
_SIGNS = {
    "VAE": re.compile(
        r"decoder\.(up\.0\.block|up_blocks\.0\.res(nets|_blocks))\.0\.conv1\.(conv\.)?weight"  # Pictures, Hunyuan, LTX
        r"|decoder\.middle\.0\.residual\.0\.gamma"  # Wan
    ),
    "CLIP": re.compile(r"text_model\.encoder\.layers\.0\.|(?<!visual\.)transformer\.resblocks\.0\."),
    "CONTROL_NET": re.compile(r"zero_convs\.0\.0\.weight|controlnet_down_blocks\.0\.weight"),
}
_OTHER_KINDS = re.compile(r"^audio_vae\.|^vocoder\.")


def parts_that_gain(names: Iterable[str]) -> list[str]:
    """The types of their sockets. `names` are the values of a loader's widgets, of which some are files."""
    files = {folder_paths.get_full_path(folder, name) for name in names for folder in _FOLDERS}
    keys = [key for file in filter(None, files) for key in _keys_in(file) if not _OTHER_KINDS.search(key)]
    parts = [part for part, sign in _SIGNS.items() if any(map(sign.search, keys))]
    return [part for part in parts if part != "CONTROL_NET" or "lora_controlnet" not in keys]


def _keys_in(file: str) -> list[str]:
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            return list(opened.keys())
    except (OSError, safetensors.SafetensorError):  # A file of another format.
        return []
