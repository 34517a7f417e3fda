"""The optimisations that rest on details of ComfyUI's code. It reads that code, and imports none of it."""

import functools
from collections.abc import Callable
from pathlib import Path


def optimisations_off(comfy: Path) -> list[str]:
    """`comfy` is the host's folder of that name."""
    needs: dict[str, Callable[[Path], bool]] = {
        "a UNet's skip connections are joined by ComfyUI's slower code": takes_a_joined_skip,
        "transformers run plain under Dynamic VRAM": fetches_blocks,
    }
    return [loss for loss, is_there in needs.items() if not is_there(comfy)]


@functools.cache
def takes_a_joined_skip(comfy: Path) -> bool:
    return "if hsp is not None" in _source(comfy / "ldm/modules/diffusionmodules/openaimodel.py")


def fetches_blocks(comfy: Path) -> bool:
    return all(
        f"def {name}(" in _source(comfy / "model_prefetch.py") for name in ("make_prefetch_queue", "prefetch_queue_pop")
    )


def _source(file: Path) -> str:
    return file.read_text("utf-8") if file.is_file() else ""
