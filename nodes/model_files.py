"""Tells from the names and types in a model file which of its parts a Compile node can speed up. No weight is read."""

import re
from collections.abc import Iterable

import folder_paths
import safetensors

_FOLDERS = ("checkpoints", "vae", "text_encoders", "controlnet")
_SIGNS = {
    "VAE": re.compile(
        r"decoder\.(up\.0\.block|up_blocks\.0\.res(nets|_blocks))\.0\.conv1\.(conv\.)?weight"  # Pictures, Hunyuan, LTX
        r"|decoder\.middle\.0\.residual\.0\.gamma"  # Wan
        r"|^decoder\.transformer_blocks\.0\.scale1"  # H3
    ),
    "CLIP": re.compile(r"text_model\.encoder\.layers\.0\.|(?<!visual\.)transformer\.resblocks\.0\."),
    "CONTROL_NET": re.compile(r"zero_convs\.0\.0\.weight|controlnet_down_blocks\.0\.weight"),
}
_TEXT_LAYER = re.compile(r"(DenseReluDense\.wo|model\.layers\.\d+\.mlp\.down_proj)\.weight$")
_OTHER_TEXT_KINDS = re.compile(r"\.linear_attn\.|\.layer_scalar$")  # Qwen3.5, Gemma 4
_NARROW_TYPES = ("F16", "BF16", "F8_E4M3", "F8_E5M2")
_QUANTISED_DECODER = re.compile(r"^decoder\..*\.(comfy_quant|weight_scale)$")
_OTHER_KINDS = re.compile(r"^audio_vae\.|^vocoder\.")


def parts_that_gain(names: Iterable[str]) -> list[str]:
    """The types of their sockets. `names` are the values of a loader's widgets, of which some are files."""
    files = {folder_paths.get_full_path(folder, name) for name in names for folder in _FOLDERS}
    types = {key: kind for file in filter(None, files) for key, kind in _types_in(file).items()}
    keys = [key for key in types if not _OTHER_KINDS.search(key)]
    if any(map(_QUANTISED_DECODER.search, keys)):
        keys = [key for key in keys if not key.startswith("decoder.")]
    return [
        part
        for part, sign in _SIGNS.items()
        if any(map(sign.search, keys)) or (part == "CLIP" and _has_a_narrow_text_encoder(types))
    ]


def _has_a_narrow_text_encoder(types: dict[str, str]) -> bool:
    """A T5 or a language model, mostly in 16 bits or fp8."""
    narrow = [kind in _NARROW_TYPES for key, kind in types.items() if _TEXT_LAYER.search(key)]
    return 2 * sum(narrow) > len(narrow) and not any(map(_OTHER_TEXT_KINDS.search, types))


def _types_in(file: str) -> dict[str, str]:
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            return {key: opened.get_slice(key).get_dtype() for key in list(opened.keys())}
    except (OSError, safetensors.SafetensorError):  # A file of another format.
        return {}
