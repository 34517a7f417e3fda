"""The ladder: step time and memory as one switch after another goes on."""

from typing import Any

from ..compile.config.settings import FUSION_NAMES
from .lane import Lane

PLAIN = "plain"
RUNGS = (
    "nothing",
    "attention",
    "channels_last",
    *(name for name in FUSION_NAMES if name != "attention"),
    "cuda_graphs",
)
# Without a graph a step waits for Python, which hides what the kernels gain.
COLUMNS = {"at batch 1": (1, False), "at batch 1 in a graph": (1, True), "at batch 8 in a graph": (8, True)}
_FEWEST_STEPS = 4
_MILLISECONDS_OF_STEPS = 400


def figure_name(column: str, rung: str, unit: str) -> str:
    return f"ladder {column}: {'' if rung == PLAIN else '+ '}{rung}, {unit}"


def ablation(lane: Lane) -> None:
    for column, (batch, graph) in COLUMNS.items():
        lane.unload()
        if lane.job.contestant.node is None and (batch > 1 or not graph):
            _measure(lane, column, PLAIN, _FEWEST_STEPS, batch=batch)
        if lane.job.contestant.node != "quickstep":
            continue
        steps = _FEWEST_STEPS
        for count, rung in enumerate(RUNGS[: -1 if graph else None], 1):
            on = RUNGS[:count]
            settings = {
                "channels_last": "channels_last" in on,
                "cuda_graphs": graph or "cuda_graphs" in on,
                "config": {"fusions": {name: name in on for name in FUSION_NAMES}},
            }
            step = _measure(lane, column, rung, steps, batch=batch, settings=settings)
            steps = max(_FEWEST_STEPS, round(_MILLISECONDS_OF_STEPS / step))


def _measure(lane: Lane, column: str, rung: str, steps: int, **changes: Any) -> float:
    def step() -> None:
        lane.figures[figure_name(column, rung, "ms")] = lane.clocked_step_ms(steps, **changes)

    lane.run(steps=1, **changes)
    lane.empty_cache()
    lane.figures[figure_name(column, rung, "GiB")] = lane.peak_gib(step)
    if lane.path.startswith("Plain ComfyUI"):
        lane.figures[f"failed: {rung} {column}"] = lane.path
    return float(lane.figures[figure_name(column, rung, "ms")])
