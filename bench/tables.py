"""What the tables of docs/performance.md show."""

from collections.abc import Sequence
from dataclasses import dataclass

from .results import ACTIVATIONS, FIRST_IMAGE, GPU_TIME, JOB_TIME, MEMORY, REST, RESTART, STEP, cell

PLAIN, OURS, NO_TRITON = "plain", "quickstep", "quickstep-no-triton"

Values = Sequence[float | None]
"""One figure of each of a row's contestants."""


@dataclass(frozen=True)
class Column:
    title: str
    figure: str
    """The figure's name in a result file. `{}` stands for the row's `case`."""

    def figures(self, case: str) -> list[str]:
        return [self.figure.format(case)]

    def text(self, figures: Sequence[Values]) -> str:
        (values,) = figures
        return "" if values[-1] is None else " → ".join(cell(value) or "?" for value in values)


class OurFigure(Column):
    """A figure that plain ComfyUI does not have, such as a ratio of the two sides."""

    def text(self, figures: Sequence[Values]) -> str:
        (values,) = figures
        return cell(values[-1])


class GainWithPlainAttention(Column):
    """The ratio of the GPU times, if our attention had taken as long as plain ComfyUI's."""

    def figures(self, case: str) -> list[str]:
        return [GPU_TIME, self.figure]

    def text(self, figures: Sequence[Values]) -> str:
        (plain, ours), (plain_attention, our_attention) = figures
        if plain is None or ours is None or plain_attention is None or our_attention is None:
            return ""
        return f"**{plain / (ours - our_attention + plain_attention):.2f}×**"


@dataclass(frozen=True)
class Row:
    label: str
    model: str
    case: str = ""
    contestants: tuple[str, ...] = (PLAIN, OURS)
    """`OURS` is Quickstep without Triton where the race has that contestant, and otherwise with Triton."""


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    key_columns: int = 1
    """A row is shown if a race has the figure of one of the first so many columns, for the row's last contestant."""


_MODELS = {
    "qwen-image.int8": "Qwen-Image int8",
    "qwen-image.int8-int8-attention": "Qwen-Image int8, with int8 attention",
    "flux.fp8": "Flux fp8",
    "flux.fp8-before-ada": "Flux fp8, loaded as on an RTX 30 card",
    "flux.fp8-before-ada-quantized": "Flux fp8, loaded as on an RTX 30 card, after Quantize to int8",
    "flux.q4k": "Flux GGUF Q4_K",
    "krea2.fp8": "Krea 2 fp8",
    "z-image": "Z-Image bf16",
    "z-image-quantized": "Z-Image, after Quantize to int8",
    "h3.int8": "MiniMax H3 int8",
    "h3.int8-int8-attention": "MiniMax H3 int8, with int8 attention",
    "ltx2.fp8": "LTX-2 fp8",
    "ltx2.fp8-int8-attention": "LTX-2 fp8, with int8 attention",
    "wan14b.fp8": "Wan 14B fp8",
    "sdxl": "SDXL",
    "sd21": "SD2.1",
    "sd15": "SD1.5",
}
_UNETS = ("sdxl", "sd21", "sd15")
_PEERS = {
    "built-in": "ComfyUI's TorchCompileModel",
    "kjnodes": "KJNodes' compile node",
    "kjnodes-no-dynamic-vram": "KJNodes' compile node, with `disable_dynamic_vram`",
    "expert": "Hand-tuned torch.compile",
    "quickstep-onnx": "Our `onnxruntime` back end",
    "quickstep-onnx-optimised": "Our `onnxruntime` back end, with `optimize_unet`",
}
_SETUPS = (
    "Compile UNet",
    *(f"{lever}{more}" for lever in ("int8 weights", "int8 attention") for more in ("", " + Compile UNet")),
)
_ATTENTION = "profile: attention, ms"
_STEP, _FIRST_IMAGE = Column("Step by the clock, ms", STEP), Column("First image, s", FIRST_IMAGE)
_GPU_TIME = Column("GPU time of a step, ms", GPU_TIME)
_EACH_MODEL = [Row(label, model) for model, label in _MODELS.items()]

TABLES = {
    "transformers": Table(
        "GPU time of a step, ms",
        [
            Column("Rest", REST),
            Column("Matmuls", "profile: matmuls, ms"),
            Column("Attention", _ATTENTION),
            Column("All", GPU_TIME),
            GainWithPlainAttention("Gain with the same attention", _ATTENTION),
        ],
        [row for row in _EACH_MODEL if row.model not in _UNETS],
    ),
    "activations": Table("Model", [Column("Activations, GiB", ACTIVATIONS)], _EACH_MODEL),
    "steps": Table(
        "Model",
        [
            _STEP,
            _GPU_TIME,
            Column("Peak memory, GiB", MEMORY),
            _FIRST_IMAGE,
            Column("After a restart, s", RESTART),
        ],
        _EACH_MODEL,
    ),
    "jobs": Table(
        "Job",
        [
            Column("Whole job, s", JOB_TIME),
            *(
                Column(f"{stage.capitalize()}, s", f"whole job's {stage}, s")
                for stage in ("text", "sampling", "decode", "upscale", "saving")
            ),
        ],
        [
            Row("Qwen-Image int8, 8 steps in 12 GiB, int8 attention", "qwen-image.int8-int8-attention"),
            Row("MiniMax H3 int8, 8 steps in 12 GiB, int8 attention", "h3.int8-int8-attention"),
            Row("LTX-2 fp8, 8 steps in 12 GiB, int8 attention", "ltx2.fp8-int8-attention"),
            Row("Z-Image bf16, 8 steps", "z-image"),
            Row("Wan 2.2 fp8, 4 steps on two experts", "wan14b.fp8"),
            Row("SDXL, 20 steps and a 4× upscale", "sdxl"),
        ],
    ),
    "small cards": Table(
        "Model and free memory",
        [
            Column("Step by the clock, ms", "step {}, ms"),
            Column("GPU time, ms", "GPU time {}, ms"),
            Column("Copies to the card, ms", "copies {}, ms"),
            OurFigure("Quickstep's step ÷ plain step, interleaved", "step {} over plain's, by turns"),
        ],
        [
            Row(f"{_MODELS[model]} {case}", model, case)
            for model, gib in (("qwen-image.int8", 4), ("flux.fp8", 8), ("h3.int8", 8), ("sdxl", 8), ("sdxl", 5))
            for case in (f"in {gib} GiB", f"in {gib} GiB with a LoRA")
        ],
        key_columns=2,
    ),
    "other cases": Table(
        "Case",
        [Column("Time, ms", "{}, ms")],
        [
            Row("SDXL's step at batch 8", "sdxl", "step at batch 8"),
            Row("SDXL's step at ten times the pixels", "sdxl", "step at ten times the pixels"),
            Row("SDXL's step with an IPAdapter-like patch", "sdxl", "step with an attention patch"),
            Row(
                "SDXL with a hires pass and six crops, GPU time",
                "sdxl",
                "GPU time of a job with a hires pass and six crops",
            ),
            Row("SD1.5's step with a ControlNet", "sd15", "step with a ControlNet"),
            Row("Flux GGUF's step with a LoRA, GPU time", "flux.q4k", "GPU time with a LoRA"),
            Row("Encoding a new SDXL prompt", "sdxl", "new prompt text"),
            Row("Decoding a 1024² picture, SDXL", "sdxl", "1024² decode"),
            Row("Decoding a 1024² picture, Flux.2", "sdxl", "Flux.2 decode of a picture"),
            *(
                Row(f"Decoding 17 frames at 1024², {vae}", "sdxl", f"{vae} decode of 17 frames")
                for vae in ("Wan", "Wan 2.2", "HunyuanVideo", "HunyuanVideo 1.5", "Lightricks LTX")
            ),
            Row("Decoding 22 frames at 1024², MiniMax H3", "sdxl", "MiniMax H3 decode of 22 frames"),
            *(
                Row(f"A 4× upscale from {size} by ESRGAN{which}", model, case)
                for model, size in (("sd15", "512²"), ("sdxl", "1024²"))
                for which, case in (("", "4× upscale by ESRGAN"), (", GPU time", "GPU time of a 4× upscale by ESRGAN"))
            ),
        ],
    ),
    "status": Table(
        "Model",
        [Column("Gain in the status", "gain in the status{}"), Column("Benchmark", "gain by the Benchmark node{}")],
        [
            Row(f"{label}{ending}", model, case, (OURS,))
            for model, label in _MODELS.items()
            for case, ending in (("", ""), (" with a LoRA", " (LoRA)"))
        ],
        key_columns=2,
    ),
    "comparison": Table(
        "Model and set-up",
        [Column("Times as fast", "speed-up with {}")],
        [Row(f"{label}: {setup}", model, setup, (OURS,)) for model, label in _MODELS.items() for setup in _SETUPS],
    ),
    "other compilers": Table(
        "Model and compiler",
        [_STEP, _GPU_TIME, _FIRST_IMAGE],
        [
            Row(f"{label}: {name}", model, contestants=(peer,))
            for model, label in _MODELS.items()
            for peer, name in _PEERS.items()
        ],
    ),
}
"""By the name that the page marks each table's place with."""
