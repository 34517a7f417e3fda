"""What later versions of ComfyUI have changed, in our own words. Each file is loaded as one of the host's modules."""

import importlib.util
import sys
from pathlib import Path

_FOLDER = Path(__file__).parent


def _as_the_hosts(name):
    spec = importlib.util.spec_from_file_location(f"comfy.later_{name}", _FOLDER / f"{name}.py")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


blocks, ops, qwen_image, recording = map(_as_the_hosts, ("blocks", "ops", "qwen_image", "recording"))
int8_attention = _as_the_hosts("int8_attention")
