"""Writes model files with real architectures and random weights, for the stock loaders to read."""

import functools
import json
import os
import random
import re
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .places import COMMAND, CommandError, work_folder

if TYPE_CHECKING:
    import torch

_GGUF_FORMATS = (".q4k", ".gguf")
_POOL_SIZE = 2**23
_SCALES = {"lora_up": 0.05, "SelfAttention.q.": 1 / 8}
"""By a part of the weight's name. T5 does not scale its attention, which would otherwise magnify all rounding."""
_FP8, _INT8 = {"format": "float8_e4m3fn"}, {"format": "int8_tensorwise"}
FORMATS: dict[str, tuple[Any, ...]] = {
    "": (),
    "fp8": (_FP8,),
    "fp8-unpacked": ({**_FP8, "full_precision_matrix_mult": True},),
    "int8": ({**_INT8, "convrot": True},),
    "int8-unrotated": (_INT8,),
    "mixed": ({**_INT8, "convrot": True}, _FP8, None),
}
"""What a file says of the linear layers in its blocks, in turn."""
_IN_BF16 = ("flux", "z-image", "qwen-image", "krea2", "h3", "ltx2", "qwen3", "qwen25", "gemma3")
_QUANTISED_FOLDERS = ("diffusion_models", "text_encoders")
_PIPELINE = "diffusers/sdxl"
_TYPE_NAMES = {
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float8_e4m3fn": "F8_E4M3",
    "int8": "I8",
    "uint8": "U8",
}


def models_folder() -> Path:
    return work_folder() / "models"


def file_name(model: str) -> str:
    """What a loader node calls `model`."""
    return model.partition("/")[2] + (".gguf" if model.endswith(_GGUF_FORMATS) else ".safetensors")


def _file_of(model: str) -> Path:
    return models_folder() / (model if model == _PIPELINE else f"{model.partition('/')[0]}/{file_name(model)}")


def ensure_models(host: Path, models: Iterable[str]) -> Path:
    """Write those of `models` that are missing, and return their models folder.

    A model is named FOLDER/ARCHITECTURE, such as "checkpoints/sd15". Add ".fp8" or another of `FORMATS` for
    quantised blocks, and then "@2" for other weights. ".q4k" and ".gguf" give GGUF files, of Q4_K and of mixed types.
    """
    missing = sorted({model for model in models if not _file_of(model).exists()})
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
    from .architectures import shapes_for, tokenizer_of

    for model in models:
        if model == _PIPELINE:
            _write_pipeline(host, _file_of(model))
            continue
        folder, _, name = model.partition("/")
        architecture, _, form = name.partition("@")[0].partition(".")
        try:
            shapes = shapes_for(folder, architecture)
            formats = FORMATS[form] if folder in _QUANTISED_FOLDERS and not model.endswith(_GGUF_FORMATS) else ()
        except KeyError:
            raise CommandError(f"There is no random-weight model {model}.") from None
        file = _file_of(model)
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_suffix(f".{os.getpid()}.part")
        if file.suffix == ".gguf":
            from .random_gguf import write_gguf

            write_gguf(draft, shapes, form)
        else:
            _write(draft, shapes, formats, model, tokenizer_of(architecture))
        draft.replace(file)


def _write_pipeline(host: Path, folder: Path) -> None:
    from .random_pipeline import write_sdxl

    draft = folder.with_suffix(f".{os.getpid()}.part")
    write_sdxl(draft, host, lambda file, shapes: _write(file, shapes, (), file.parent.name, {}))
    shutil.rmtree(folder, ignore_errors=True)
    draft.replace(folder)
    print(folder)


def _write(
    file: Path, shapes: "dict[str, torch.Size]", formats: Sequence[Any], seed: str, given: "dict[str, torch.Tensor]"
) -> None:
    """Streams the file. The safetensors library would need all of it in memory: 24 GB for Flux.

    Weights are scaled by fan-in, so that activations keep their size, and cut from one pool.
    """
    import torch

    chooser = random.Random(seed)
    pool = torch.randn(_POOL_SIZE, generator=torch.Generator().manual_seed(chooser.getrandbits(32)))
    usual = torch.bfloat16 if any(word in seed for word in _IN_BF16) else torch.float16

    @functools.lru_cache(maxsize=12)
    def scaled_pool(scale: float, mean: int, dtype: torch.dtype) -> torch.Tensor:
        values = pool * scale + mean
        return (values.round().clamp(-127, 127) if dtype == torch.int8 else values).to(dtype)

    gains = ("weight",) if "krea2" in seed else ("weight", "scale", "_var", "_std")  # Krea 2 adds the 1 itself.
    sources: dict[str, Any] = dict(given)
    """Each tensor itself, or the arguments of its pool."""
    turns: Counter[str] = Counter()
    for name, shape in list(shapes.items()):
        scale = next((scale for part, scale in _SCALES.items() if part in name), 1)
        spread = (shape[0] / shape.numel()) ** 0.5 * scale if len(shape) > 1 else 0.1
        sources[name] = (spread, int(len(shape) < 2 and name.endswith(gains)), usual)
        block = re.match(r"(\w*blocks|\w*layers|model\.layers|encoder\.block)\.\d+", name)
        if formats and block and name.endswith("weight") and len(shape) == 2 and shape[1] % 256 == 0:
            turns[block[0]] += 1
            if described := formats[turns[block[0]] % len(formats)]:
                is_int8 = described["format"] == _INT8["format"]
                steps = 30.0 if is_int8 else 80.0
                sources[name] = (steps, 0, torch.int8 if is_int8 else torch.float8_e4m3fn)
                sources[f"{name}_scale"] = torch.full((shape[0], 1) if is_int8 else (), spread / steps)
                tag = torch.tensor(list(json.dumps(described).encode()), dtype=torch.uint8)
                sources[name.removesuffix("weight") + "comfy_quant"] = tag

    def type_of(name: str) -> torch.dtype:
        dtype: torch.dtype = sources[name][-1] if name in shapes else sources[name].dtype
        return dtype

    entries, end = {}, 0
    names = sorted(sources, key=lambda name: -type_of(name).itemsize)  # So that each tensor is aligned.
    for name in names:
        shape, dtype = shapes[name] if name in shapes else sources[name].shape, type_of(name)
        span = [end, end := end + dtype.itemsize * shape.numel()]
        entries[name] = {
            "dtype": _TYPE_NAMES[str(dtype).removeprefix("torch.")],
            "shape": list(shape),
            "data_offsets": span,
        }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with file.open("wb") as output:
        output.write(len(header).to_bytes(8, "little") + header)
        for name in names:
            if name not in shapes:
                output.write(sources[name].numpy().tobytes())
                continue
            values, count = scaled_pool(*sources[name]), shapes[name].numel()
            for done in range(0, count, _POOL_SIZE // 2):
                start = chooser.randrange(_POOL_SIZE // 2)
                output.write(values[start : start + min(_POOL_SIZE // 2, count - done)].view(torch.uint8).numpy().data)
