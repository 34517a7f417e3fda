"""Samples one picture with and without Compile UNet in the real server, and says what changed."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch

from ..bench.lane import Lane
from ..bench.places import work_folder
from ..bench.prompts import CONTESTANTS, Job, Model
from ..bench.race import relative_error
from ..bench.random_weights import ensure_models
from ..bench.server import Server, has_gpu


def demo(host: Path, model: Model, keep_server: bool) -> None:
    models = ensure_models(host, model.random_weights)
    size, steps = (512, 20) if has_gpu() else (128, 4)
    plain = Job(model, CONTESTANTS["plain"], size, size, steps=steps)
    print("Starting ComfyUI.", flush=True)
    with (
        _base_folder(keep_server) as base,
        Server(host, base, models, files=[model.file] if model.file else []) as server,
    ):
        print(f"Sampling {model.name} at {size}x{size}, {steps} steps.", flush=True)
        lanes = Lane(plain, server), Lane(replace(plain, contestant=CONTESTANTS["quickstep"]), server)
        latents, times = [], []
        for lane, label in zip(lanes, ("Plain ComfyUI", "Compile UNet"), strict=True):
            latents.append(lane.run(seed=0).latent())
            times.append(lane.step_ms())
            print(f"{label + ':':15}{times[-1]:8.1f} ms a step, {1000 / times[-1]:.1f} it/s", flush=True)
        print(f"Speed:         {times[0] / times[1]:8.2f} times plain ComfyUI's")
        print(f"Difference:    {relative_error(latents[1], latents[0]):8.1e} of the latent")
        print(f"Path:          {lanes[1].path}")
        if not has_gpu():
            print(f"{why_no_gpu()}. The kernels and CUDA graphs that give the gain need one.")
        if keep_server:
            workflows = base / "user" / "default" / "workflows"
            print(f"Your pictures are kept in {base / 'output'}, and your workflows in {workflows}.")
            print(f"ComfyUI is at {server.url}. Press Ctrl+C to stop it.", flush=True)
            with suppress(KeyboardInterrupt):
                server.process.wait()


@contextmanager
def _base_folder(is_kept: bool) -> Iterator[Path]:
    if is_kept:
        base = work_folder() / "demo"
        shutil.rmtree(base / "custom_nodes" / "quickstep", ignore_errors=True)  # The last demo's copy of the pack.
        yield base
    else:
        with tempfile.TemporaryDirectory(prefix="qs", ignore_cleanup_errors=True) as scratch:
            yield Path(scratch)


def why_no_gpu() -> str:
    if torch.version.cuda or torch.version.hip:
        return "PyTorch sees no GPU here"
    return f"This PyTorch ({torch.__version__}) was built for CPUs only, so it cannot use a GPU"
