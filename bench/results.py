"""The figures of a race, as a JSON file and as Markdown tables."""

import json
import threading
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import TypedDict

from .prompts import Job
from .server import Server

FORMAT_VERSION = 1
# The names of the figures that the report reads.
STEP, GPU_TIME = "step, ms", "GPU time, ms"
OUTSIDE_ATTENTION, REST = "GPU time outside attention, ms", "GPU time outside attention and matmuls, ms"
MEMORY, ACTIVATIONS = "peak GPU memory while sampling, GiB", "peak memory of activations, GiB"
FIRST_IMAGE, RESTART = "first image with empty caches, s", "first image after a restart, s"
JOB_TIME = "whole job, s"


class RaceData(TypedDict):
    format: int
    command: str
    date: str
    flags: list[str]
    machine: dict[str, str]
    figures: dict[str, dict[str, dict[str, object]]]
    """By model and size, then by contestant, then by the figure's name."""


class Results:
    """Saved after each figure, so that a race that is cut short still leaves what it measured."""

    def __init__(self, command: str, flags: Sequence[str], file: Path | None) -> None:
        self._file = file
        self._lock = threading.Lock()
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self.data = RaceData(
            format=FORMAT_VERSION, command=command, date=now, flags=list(flags), machine={}, figures={}
        )

    @property
    def failed(self) -> bool:
        lanes = [lane for model in self.data["figures"].values() for lane in model.values()]
        return any(name.startswith("failed") for lane in lanes for name in lane)

    def describe_machine(self, server: Server) -> None:
        if not self.data["machine"]:
            stats = server.request("/system_stats")
            card = stats["devices"][0]["name"].removeprefix("cuda:0 ").partition(" : ")[0]
            system = stats["system"]
            versions = {"ComfyUI": system["comfyui_version"], "torch": system["pytorch_version"]}
            self.data["machine"] = {"card": card, **versions, "Python": system["python_version"].split()[0]}

    def record(self, job: Job, figures: Mapping[str, object]) -> None:
        model = f"{job.model.name} {job.width}x{job.height}"
        with self._lock:
            self.data["figures"].setdefault(model, {})[job.contestant.name] = dict(figures)
            if self._file is not None:
                save(self.data, self._file)


def save(data: RaceData, file: Path) -> None:
    file.write_text(json.dumps(data, indent=1, ensure_ascii=False) + "\n", "utf-8")


def markdown(data: RaceData) -> str:
    parts = [", ".join(f"{name} {value}" for name, value in data["machine"].items())]
    for model, lanes in data["figures"].items():
        names = list(dict.fromkeys(name for lane in lanes.values() for name in lane))
        numeric = [name for name in names if not name.startswith(("path", "failed", "kernels", "output"))]
        parts.append(table([model, *lanes], ([name, *(lane.get(name) for lane in lanes.values())] for name in numeric)))
        remarks = [(who, name, lane[name]) for who, lane in lanes.items() for name in lane if name not in numeric]
        parts.append(
            "\n".join(f"- {who}, {name}: {text}" for who, name, text in remarks if text and isinstance(text, str))
        )
    return "\n\n".join(part for part in parts if part)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([cell(value) for value in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)
