"""Writes the tables of docs/performance.md from the result files of races on one kind of card."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .places import CommandError
from .results import FIRST_IMAGE, FORMAT_VERSION, GPU_TIME, JOB_GPU_TIME, JOB_TIME, MEMORY, STEP, cell, table

OURS, NO_TRITON = "quickstep", "quickstep-no-triton"
BEGIN, END = "<!-- Written by `python run.py report`. -->", "<!-- End of the written part. -->"
_MODELS = {
    "wan14b.fp8": "Wan 14B fp8, 81 frames at 640², 8 of 40 blocks",
    "h3.int8": "MiniMax H3 int8, 124 frames at 864 × 480, 10 of 50 blocks",
    "ltx2.fp8": "LTX-2 fp8, 121 frames at 1280 × 704, 12 of 48 blocks",
    "flux.q4k": "Flux GGUF Q4_K",
    "flux.fp8": "Flux fp8",
    "flux": "Flux bf16",
    "krea2.fp8": "Krea 2 fp8, 14 of 28 blocks",
    "qwen-image.int8": "Qwen-Image int8, 20 of 60 blocks",
    "z-image": "Z-Image bf16",
    "sdxl": "SDXL",
    "sd21": "SD2.1, 768²",
    "sd15": "SD1.5, 512²",
}
_CASES = (
    ("SDXL's step at batch 8", "sdxl", "step at batch 8, ms"),
    ("SDXL's step at ten times the pixels", "sdxl", "step at ten times the pixels, ms"),
    ("SDXL's step with an IPAdapter-like patch", "sdxl", "step with an attention patch, ms"),
    ("SD1.5's step with a ControlNet", "sd15", "step with a ControlNet, ms"),
    ("Flux fp8's step under another pack's attention", "flux.fp8-override", STEP),
    ("SDXL's step in 8 GiB", "sdxl", "step in 8 GiB, ms"),
    ("SDXL's step in 5 GiB, where it does not fit", "sdxl", "step in 5 GiB, ms"),
    ("Flux fp8's step in 8 GiB, where it does not fit", "flux.fp8", "step in 8 GiB, ms"),
    ("Encoding a new SDXL prompt", "sdxl", "new prompt text, ms"),
    ("Decoding a 1024² picture", "sdxl", "1024² decode, ms"),
    *(
        (f"Decoding 17 frames at 1024², {vae}", "sdxl", f"{vae} decode of 17 frames, ms")
        for vae in ("Wan", "Wan 2.2", "HunyuanVideo", "HunyuanVideo 1.5", "Lightricks LTX")
    ),
    ("Decoding 22 frames at 1024², MiniMax H3", "sdxl", "MiniMax H3 decode of 22 frames, ms"),
    ("Decoding a 1024² picture, Flux.2", "sdxl", "Flux.2 decode of a picture, ms"),
    ("A 4× upscale from 1024² by ESRGAN", "sdxl", "4× upscale by ESRGAN, ms"),
    ("Its GPU time", "sdxl", "GPU time of a 4× upscale by ESRGAN, ms"),
)
_JOBS = {
    "z-image": "Z-Image, 8 steps",
    "wan14b.fp8": "Wan 2.2, 4 steps on two experts of 8 blocks",
    "sdxl": "SDXL, 20 steps and ESRGAN",
}
_STAGES = ("text", "sampling", "decode", "upscale")
_WITHOUT_TRITON = (
    ("SDXL's step at batch 8", "sdxl", "step at batch 8, ms"),
    ("Decoding a 1024² picture", "sdxl", "1024² decode, ms"),
)
_PEERS = {
    "built-in": "ComfyUI's TorchCompileModel",
    "kjnodes": "KJNodes' compile node",
    "kjnodes-no-dynamic-vram": "KJNodes' with `disable_dynamic_vram`",
    "expert": "Hand-tuned torch.compile",
    "quickstep-onnx": "Our `onnxruntime` back end",
    "quickstep-onnx-optimised": "The same with `optimize_unet`",
}
_RACED_BY_PEERS = ("flux.fp8", "qwen-image.int8", "sdxl", "sd15")
_CHANGE = ("plain", OURS)

Race = Mapping[str, Any]
Races = Mapping[str, Race]
"""By the name of the file."""


def write_report(files: Sequence[Path], page: Path) -> None:
    """Replaces the marked part of `page`."""
    races = {file.name: _read(file) for file in files}
    if len(cards := {str(race["machine"].get("card")) for race in races.values()}) != 1:
        raise CommandError(
            f"A report takes result files from one kind of card, not {', '.join(sorted(cards)) or 'none'}."
        )
    before, _, rest = page.read_text("utf-8").partition(BEGIN)
    page.write_text(f"{before}{BEGIN}\n\n{section(races)}\n\n{END}{rest.partition(END)[2]}", "utf-8")


def _read(file: Path) -> Race:
    try:
        race: Race = json.loads(file.read_text("utf-8-sig"))
        if race["format"] != FORMAT_VERSION:
            raise ValueError(f"its format is {race['format']}")
        section({file.name: race})
        return race
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise CommandError(f"{file} is not a file from `bench --output`: {error}") from error


def section(races: Races) -> str:
    models = (
        _row(races, label, [(model, figure, _CHANGE) for figure in (GPU_TIME, STEP, MEMORY, FIRST_IMAGE)])
        for model, label in _MODELS.items()
    )
    cases = (_row(races, label, [(model, figure, _CHANGE)]) for label, model, figure in _CASES)
    bare = (_row(races, label, [(model, figure, (OURS, NO_TRITON))]) for label, model, figure in _WITHOUT_TRITON)
    peers = (
        _row(races, f"{name}: {_MODELS[model]}", [(model, figure, (peer,)) for figure in (GPU_TIME, STEP, FIRST_IMAGE)])
        for peer, name in _PEERS.items()
        for model in _RACED_BY_PEERS
    )
    of_a_job = (*(f"GPU time of the whole job's {stage}, ms" for stage in _STAGES), JOB_GPU_TIME, JOB_TIME)
    jobs = (_row(races, label, [(model, figure, _CHANGE) for figure in of_a_job]) for model, label in _JOBS.items())
    stages = (*(f"{stage.capitalize()}, ms" for stage in _STAGES), "All GPU time, ms", "To the saved file, s")
    figures = ("GPU time of a step, ms", "Whole step, ms", "Peak memory, GiB", "First image, s")
    parts = (
        _part("Sampling", ("Plain → Quickstep", *figures), models),
        _part("Whole jobs", ("Plain → Quickstep", *stages), jobs),
        _part("Other jobs, small cards and the rest of the pipeline", ("Plain → Quickstep", "ms"), cases),
        _part("Without Triton", ("Quickstep with it → without it", "ms"), bare),
        _part("Other compilers", ("", *figures[:2], figures[-1]), peers),
    )
    return "\n\n".join(filter(None, parts))


def _part(title: str, header: Sequence[str], rows: Iterable[list[str]]) -> str:
    filled = [row for row in rows if row[-1]]
    return f"## {title}\n\n{table((*header, 'File'), filled)}" if filled else ""


def _row(races: Races, label: str, wanted: Iterable[tuple[str, str, Sequence[str]]]) -> list[str]:
    found = [_find(races, *each) for each in wanted]
    files = dict.fromkeys(file for _, file in found if file)
    links = ", ".join(f"[{Path(file).stem}](results/{file})" for file in files)
    return [label, *(text for text, _ in found), links]


def _find(races: Races, model: str, figure: str, contestants: Sequence[str]) -> tuple[str, str]:
    """Their figures, all from one race, and its file. A race under launch flags counts only if there is no other."""
    for file, race in sorted(races.items(), key=lambda item: bool(item[1].get("flags"))):
        for name, lanes in race["figures"].items():
            values = [lanes.get(each, {}).get(figure) for each in contestants]
            if name.partition(" ")[0] == model and None not in values:
                return " → ".join(map(cell, values)), file
    return "", ""
