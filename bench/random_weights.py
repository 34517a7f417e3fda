"""Writes model files with real architectures and random weights, for the stock loaders to read."""

import os
import random
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from .places import COMMAND, CommandError, work_folder

if TYPE_CHECKING:
    import torch

SUFFIX = ".safetensors"
_POOL_SIZE = 2**25
_LORA_SCALE = 0.05


def models_folder() -> Path:
    return work_folder() / "models"


def file_name(model: str) -> str:
    """What a loader node calls `model`."""
    return model.partition("/")[2] + SUFFIX


def ensure_models(host: Path, models: Iterable[str]) -> Path:
    """Write those of `models` that are missing, and return their models folder.

    A model is named FOLDER/ARCHITECTURE, such as "checkpoints/sd15". Add "@2" for other weights.
    """
    missing = sorted({model for model in models if not (models_folder() / (model + SUFFIX)).exists()})
    if missing:
        print(f"Writing random weights: {', '.join(missing)}", flush=True)
        command = [*COMMAND, "models", "--current-python", "--host", str(host), *missing]
        if subprocess.run(command, env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}, check=False).returncode:
            raise CommandError("The random-weight models could not be written; see above.")
    return models_folder()


def write_models(host: Path, models: Iterable[str]) -> None:
    """Imports ComfyUI into this process, so it is run in a process of its own."""
    sys.path.insert(0, str(host))
    sys.argv = ["main.py", "--cpu"]
    import comfy.options

    comfy.options.enable_args_parsing()
    from safetensors.torch import save_file

    from .architectures import shapes_for

    for model in models:
        folder, _, name = model.partition("/")
        try:
            shapes = shapes_for(folder, name.partition("@")[0])
        except KeyError:
            raise CommandError(f"There is no random-weight model {model}.") from None
        file = models_folder() / (model + SUFFIX)
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_suffix(f".{os.getpid()}.part")
        save_file(_random_tensors(shapes, seed=model), draft)
        draft.replace(file)


def _random_tensors(shapes: "dict[str, torch.Size]", seed: str) -> "dict[str, torch.Tensor]":
    """Scaled by fan-in, so that activations keep their size. Cut from one pool, which is much faster."""
    import torch

    chooser = random.Random(seed)
    pool = torch.randn(_POOL_SIZE, generator=torch.Generator().manual_seed(chooser.getrandbits(32)))
    dtype = torch.bfloat16 if "flux" in seed or "z-image" in seed else torch.float16
    tensors = {}
    for name, shape in shapes.items():
        count = shape.numel()
        start = chooser.randrange(max(1, _POOL_SIZE - count))
        noise = (pool[start:] if count <= _POOL_SIZE else pool.repeat(count // _POOL_SIZE + 1))[:count].view(shape)
        if len(shape) > 1:
            values = noise * (shape[0] / count) ** 0.5 * (_LORA_SCALE if "lora_up" in name else 1)
        else:
            values = noise * 0.1 + name.endswith(("weight", "scale"))
        tensors[name] = values.to(dtype)
    return tensors
