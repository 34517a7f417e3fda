"""The optimisations that rest on details of ComfyUI's code. It reads that code, and imports none of it."""

import ast
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

# The names that `load` uses in 0.30 and 0.33. One with other names may do more than we repeat.
_KNOWN_LOADS = ("4765d65eac21", "07deb9fb1a0b")


def optimisations_off(comfy: Path) -> list[str]:
    """`comfy` is the host's folder of that name."""
    needs: dict[str, Callable[[Path], bool]] = {
        "an unchanged model is set up again for each run": knows_load,
        "a UNet's skip connections are joined by ComfyUI's slower code": takes_a_joined_skip,
        "transformers run plain under Dynamic VRAM": fetches_blocks,
    }
    return [loss for loss, is_there in needs.items() if not is_there(comfy)]


def knows_load(comfy: Path) -> bool:
    return _load_digest(comfy) in _KNOWN_LOADS


@functools.cache
def takes_a_joined_skip(comfy: Path) -> bool:
    return "if hsp is not None" in _source(comfy / "ldm/modules/diffusionmodules/openaimodel.py")


def fetches_blocks(comfy: Path) -> bool:
    return all(
        f"def {name}(" in _source(comfy / "model_prefetch.py") for name in ("make_prefetch_queue", "prefetch_queue_pop")
    )


@functools.cache
def _load_digest(comfy: Path) -> str:
    nodes: list[ast.AST] = [ast.parse(_source(comfy / "model_patcher.py"))]
    for name in ("ModelPatcherDynamic", "load"):
        nodes = [each for node in nodes for each in ast.iter_child_nodes(node) if getattr(each, "name", None) == name]
    names = {getattr(each, "attr", getattr(each, "id", "")) for node in nodes for each in ast.walk(node)}
    return hashlib.sha256(" ".join(sorted(names)).encode()).hexdigest()[:12]


def _source(file: Path) -> str:
    return file.read_text("utf-8") if file.is_file() else ""
