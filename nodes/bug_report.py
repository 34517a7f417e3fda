"""The text of Copy report. It names no file and holds no prompt."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import comfy.model_management as management

from ..compile.comfyui.ui import diagnostics
from ..compile.status.formatting import gibibytes
from .machine import describe_machine, installed

_PACKAGES = {
    "comfy-kitchen": ("comfy-kitchen",),
    "nexfort": ("nexfort",),
    "onnxruntime": ("onnxruntime-gpu", "onnxruntime"),
}
_PATH_START = r"(?:[A-Za-z]:[\\/]|\\\\|~?/(?=\S)|file://)"
# A path may hold spaces and brackets, so one without quotes takes the rest of its line with it.
_PATH = re.compile(rf"""(["']){_PATH_START}.*?\1(?!\w)|(?<![\w.]){_PATH_START}.*""")


def bug_report(status: dict[str, Any]) -> str:
    machine = describe_machine(management.get_torch_device())
    machine["gpu_bytes"] = machine["gpu_bytes"] and gibibytes(machine["gpu_bytes"])
    machine |= {name: installed(*packages) for name, packages in _PACKAGES.items()}
    checks: dict[str, Callable[[], str]] = {
        "ComfyUI's version": partial(diagnostics.host_version, Path(management.__file__).parent),
        "CUDA graphs": diagnostics.gpu,
        "NVRTC": diagnostics.nvrtc,
        "inductor": diagnostics.inductor,
    }
    sections = {
        "Node": [
            ("Status", status["headline"]),
            ("Line", status["remark"]),
            *status["facts"].items(),
            *status["details"],
        ],
        "Machine": [(name.replace("gpu_bytes", "GPU memory"), value) for name, value in machine.items()],
        "Doctor": [(name, diagnostics.answer(check)) for name, check in checks.items()],
    }
    texts = (
        "\n".join([title, *(f"  {name}: {text}" for name, text in rows if text)]) for title, rows in sections.items()
    )
    return without_paths("\n\n".join(texts)) + "\n"


def without_paths(text: str) -> str:
    return _PATH.sub("<path>", text)
