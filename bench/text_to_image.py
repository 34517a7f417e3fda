"""Times a diffusers pipeline, with the flags of OneDiff's text-to-image benchmark."""

import argparse
import inspect
import io
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import torch
from PIL import Image

from ..cli.arguments import COMPILERS
from ..compile.config.settings import parse_settings
from ..compile.config.text import SettingsError, choice
from ..compile.diffusers import compile_pipeline
from ..compile.status.status import summary
from ..compile.utils.peak_memory import GIB, PeakMemory
from ..compile.utils.user_folder import without_tilde
from .places import COMMAND, CommandError

_DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
# At 1024 these are OneDiff's sides.
_SHARES_OF_A_SIDE = (1, 0.5, 0.75, 0.25)
_TERMINAL_COLUMNS = 80


def text_to_image(options: argparse.Namespace) -> int:
    """A first process warms up on an empty cache. This one then finds that cache, as after a restart."""
    _refuse_mistakes(options)
    if options.warm_up_into:
        _report("Warm-up without the cache", f"{_Bench(options, options.warm_up_into).run()[0]:.3f} s")
        return 0
    if options.compiler == "oneflow":
        print("OneFlow is not a back end of Quickstep, so auto runs.", flush=True)
    with tempfile.TemporaryDirectory(prefix="qs", ignore_cleanup_errors=True) as cache:
        if code := subprocess.run([*COMMAND, *sys.argv[1:], "--warm-up-into", cache], check=False).returncode:
            return code
        _Bench(options, Path(cache)).measure()
    return 0


def _refuse_mistakes(options: argparse.Namespace) -> None:
    """Before the model loads, which may take minutes."""
    try:
        parse_settings(config=options.compiler_config)
        if options.scheduler:
            schedulers = [name for name in dir(diffusers) if name.endswith("Scheduler")]
            options.scheduler = choice("scheduler", options.scheduler, schedulers)
    except SettingsError as error:
        raise CommandError(str(error)) from None
    if options.output_image:
        _refuse_unwritable(options.output_image)
    folder = without_tilde(options.model)
    if folder.exists():
        if not (folder / "model_index.json").is_file():
            raise CommandError(
                f"{folder} is not a diffusers folder with a model_index.json. For a file, use --checkpoint."
            )
        options.model = str(folder)
    elif folder.is_absolute() or options.model.startswith(".") or len(folder.parts) > 2:
        raise CommandError(f"There is no folder {folder}.")


def _refuse_unwritable(file: Path) -> None:
    try:
        Image.new("RGB", (16, 16)).save(io.BytesIO(), Image.registered_extensions()[file.suffix.lower()])
    except (KeyError, OSError, ValueError):
        raise CommandError(f"{file.name} needs a picture's ending that can be written, such as .png.") from None
    with _writing(file):
        if not file.parent.is_dir():
            raise CommandError(f"There is no folder {file.parent}.")
        with file.open("ab") if file.exists() else tempfile.TemporaryFile(dir=file.parent):
            pass


@contextmanager
def _writing(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"{file} could not be written: {error.strerror or error}.") from error


@contextmanager
def _blaming(scheduler: str | None) -> Iterator[None]:
    """diffusers has no full list of the schedulers that suit a model, so only trying tells."""
    try:
        yield
    except Exception as error:
        if scheduler is None or isinstance(error, torch.OutOfMemoryError):
            raise
        raise CommandError(
            f"The pipeline failed with {scheduler} ({summary(error)}). To keep the model's own, use --scheduler none."
        ) from error


class _Bench:
    def __init__(self, options: argparse.Namespace, cache: Path) -> None:
        os.environ.update(TRITON_CACHE_DIR=str(cache / "triton"), TORCHINDUCTOR_CACHE_DIR=str(cache / "inductor"))
        self._options = options
        self._pipeline = _load(options)
        self._step_ends: list[float] = []
        backend, mode = COMPILERS[options.compiler]
        if backend == "recipe":
            _compile_as_diffusers_advises(self._pipeline, mode)
        elif backend != "none":
            compile_pipeline(self._pipeline, backend, mode=mode, config=options.compiler_config, cache_dir=cache)

    def measure(self) -> None:
        options = self._options
        _report("Warm-up with the cache", f"{self.run()[0]:.3f} s")
        with PeakMemory(_DEVICE) as peak:
            seconds, picture = self.run()
        ends = self._step_ends
        speed = f"{(len(ends) - 1) / (ends[-1] - ends[0]):.3f}" if len(ends) > 1 else "needs two steps or more"
        _report("Iterations per second", speed)
        _report("End-to-end time", f"{seconds:.3f} s at {picture.width}x{picture.height}, {options.steps} steps")
        on_gpu = "" if peak.gpu_bytes is None else f"{peak.gpu_bytes / GIB:.3f} GiB on the GPU, "
        _report("Peak memory", f"{on_gpu}{peak.ram_bytes / GIB:.3f} GiB of RAM")
        paths = [f"{name}: {status.line()}" for name, status in self._statuses().items() if status.calls]
        _report("Path", "; ".join(paths) or ("torch.compile" if options.compiler == "recipe" else "Plain diffusers"))
        if options.print_output:
            print(_as_text(picture))
        if options.output_image:
            with _writing(options.output_image):
                picture.save(options.output_image)
        if options.run_multiple_resolutions:
            for size in itertools.product(*map(self._sides, picture.size)):
                _report("First run at {}x{}".format(*size), f"{self.run(size)[0]:.3f} s")

    def run(self, size: tuple[int, ...] | None = None) -> tuple[float, Image.Image]:
        options = self._options
        width, height = size or (options.width or options.height, options.height or options.width)
        inputs = {"prompt": options.prompt, "num_inference_steps": options.steps}
        inputs |= {"width": width, "height": height} if width else {}
        inputs["generator"] = torch.Generator(_DEVICE).manual_seed(options.seed)
        parameters = inspect.signature(self._pipeline.__call__).parameters
        callbacks = [name for name in ("callback_on_step_end", "callback") if name in parameters]
        inputs |= dict.fromkeys(callbacks[:1], self._end_step)
        for status in self._statuses().values():
            status.begin()
        self._step_ends.clear()
        began = _now()
        try:
            with _blaming(options.scheduler):
                picture = self._pipeline(**inputs).images[0]
        except ValueError as error:
            raise CommandError(f"The pipeline refused its inputs: {error}") from error
        return _now() - began, picture

    def _end_step(self, *given: Any) -> Any:
        self._step_ends.append(_now())
        return given[-1]

    def _statuses(self) -> dict[str, Any]:
        return dict(getattr(self._pipeline, "quickstep", {}))

    def _sides(self, side: int) -> list[int]:
        unit = max(8, 2 * getattr(self._pipeline, "vae_scale_factor", 8))
        return list(dict.fromkeys(max(1, round(side * share / unit)) * unit for share in _SHARES_OF_A_SIDE))


def _compile_as_diffusers_advises(pipeline: Any, mode: str) -> None:
    name = "unet" if hasattr(pipeline, "unet") else "transformer"
    model = getattr(pipeline, name).to(memory_format=torch.channels_last)
    setattr(pipeline, name, torch.compile(model, mode=mode, fullgraph=True))


def _gpu_dtype(model: str, variant: str | None) -> torch.dtype:
    """Transformers such as Flux are trained in bf16, and overflow in fp16."""
    if variant in ("fp16", "bf16"):
        return torch.float16 if variant == "fp16" else torch.bfloat16
    return torch.bfloat16 if "transformer" in diffusers.DiffusionPipeline.load_config(model) else torch.float16


def _load(options: argparse.Namespace) -> Any:
    try:
        dtype = torch.float32 if _DEVICE.type == "cpu" else _gpu_dtype(options.model, options.variant)
        pipeline = diffusers.DiffusionPipeline.from_pretrained(
            options.model, variant=options.variant, torch_dtype=dtype
        )
    except (OSError, ValueError) as error:
        raise CommandError(
            f"{options.model} could not be loaded as a folder or a hub id ({summary(error)})."
        ) from error
    if options.scheduler:
        with _blaming(options.scheduler):
            pipeline.scheduler = getattr(diffusers, options.scheduler).from_config(pipeline.scheduler.config)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(_DEVICE)


def _now() -> float:
    if _DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _report(label: str, value: str) -> None:
    print(f"{label + ':':28}{value}", flush=True)


def _as_text(picture: Image.Image) -> str:
    """Two pixels to a character: the upper is its colour, and the lower its background."""
    columns = min(_TERMINAL_COLUMNS, picture.width)
    rows = max(1, round(columns * picture.height / picture.width / 2))
    small: Any = picture.convert("RGB").resize((columns, 2 * rows)).load()
    cell = "\033[38;2;{};{};{};48;2;{};{};{}m▀"
    lines = ("".join(cell.format(*small[x, 2 * y], *small[x, 2 * y + 1]) for x in range(columns)) for y in range(rows))
    return "\n".join(f"{line}\033[0m" for line in lines)
