"""The ladder: step time and memory as one switch after another goes on."""

from typing import Any

from ..compile.settings import FUSION_NAMES
from .lane import Lane

PLAIN = "plain"
RUNGS = (
    "nothing",
    "attention",
    "channels_last",
    *(name for name in FUSION_NAMES if name != "attention"),
    "cuda_graphs",
)
# Without a graph a step at batch 1 waits for Python, which hides what the kernels gain.
COLUMNS = {"at batch 1": (1, False), "at batch 1 in a graph": (1, True), "at batch 8": (8, False)}
_STEPS = 6


def figure_name(column: str, rung: str, unit: str) -> str:
    return f"ladder {column}: {'' if rung == PLAIN else '+ '}{rung}, {unit}"


def ablation(lane: Lane) -> None:
    for column, (batch, graph) in COLUMNS.items():
        lane.unload()
        if lane.job.contestant.node is None and not graph:
            _measure(lane, column, PLAIN, batch=batch)
        if lane.job.contestant.node != "quickstep":
            continue
        for count, rung in enumerate(RUNGS[: -1 if graph else None], 1):
            on = RUNGS[:count]
            settings = {
                "channels_last": "channels_last" in on,
                "cuda_graphs": graph or "cuda_graphs" in on,
                "config": {"fusions": {name: name in on for name in FUSION_NAMES}},
            }
            _measure(lane, column, rung, batch=batch, settings=settings)


def _measure(lane: Lane, column: str, rung: str, **changes: Any) -> None:
    def step() -> None:
        lane.figures[figure_name(column, rung, "ms")] = lane.clocked_step_ms(_STEPS, **changes)

    lane.run(steps=1, **changes)
    lane.empty_cache()
    lane.figures[figure_name(column, rung, "GiB")] = lane.peak_gib(step)
    if lane.path.startswith("Plain ComfyUI"):
        lane.figures[f"failed: {rung} {column}"] = lane.path
