"""Writes model files with real architectures and random weights, for the stock loaders to read."""

import functools
import json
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
_POOL_SIZE = 2**23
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
        _write(draft, shapes, seed=model)
        draft.replace(file)


def _write(file: Path, shapes: "dict[str, torch.Size]", seed: str) -> None:
    """Streams the file. The safetensors library would need all of it in memory: 24 GB for Flux.

    Weights are scaled by fan-in, so that activations keep their size, and cut from one pool.
    """
    import torch

    chooser = random.Random(seed)
    pool = torch.randn(_POOL_SIZE, generator=torch.Generator().manual_seed(chooser.getrandbits(32)))
    dtype, dtype_name = (torch.bfloat16, "BF16") if "flux" in seed or "z-image" in seed else (torch.float16, "F16")

    @functools.lru_cache(maxsize=12)
    def scaled_pool(scale: float, mean: int) -> torch.Tensor:
        return (pool * scale + mean).to(dtype).view(torch.int16)

    entries, end = {}, 0
    for name, shape in shapes.items():
        entries[name] = {
            "dtype": dtype_name,
            "shape": list(shape),
            "data_offsets": [end, end := end + 2 * shape.numel()],
        }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with file.open("wb") as output:
        output.write(len(header).to_bytes(8, "little") + header)
        for name, shape in shapes.items():
            if len(shape) > 1:
                values = scaled_pool((shape[0] / shape.numel()) ** 0.5 * (_LORA_SCALE if "lora_up" in name else 1), 0)
            else:
                values = scaled_pool(0.1, int(name.endswith(("weight", "scale"))))
            for done in range(0, shape.numel(), _POOL_SIZE // 2):
                start = chooser.randrange(_POOL_SIZE // 2)
                output.write(values[start : start + min(_POOL_SIZE // 2, shape.numel() - done)].numpy().data)
